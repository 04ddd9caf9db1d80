"""Compares images attack with another library's implementation of the same algorithm, on a trained network."""

import foolbox
import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.square import SquareAttack

from fastadv import attacks
from fastadv.attacks.losses import cross_entropy

pytestmark = pytest.mark.thorough
EPS = 0.1


@pytest.fixture
def run_foolbox(robust_model, test_batch):
    foolbox_model = foolbox.PyTorchModel(robust_model, (0, 1), device="cpu")
    return lambda attack, eps: attack(foolbox_model, *test_batch, epsilons=eps)[1]


def find_misclassified(model, images, labels):
    return model(images).argmax(1) != labels


def compute_match_fraction(actual, expected):
    return ((actual - expected).abs() < 1e-4).float().mean()


def test_fgsm_and_ifgsm_match_foolbox(robust_model, test_batch, run_foolbox):
    assert (
        compute_match_fraction(
            attacks.fgsm(robust_model, *test_batch, eps=EPS), run_foolbox(foolbox.attacks.FGSM(), EPS)
        )
        > 0.999
    )
    expected = run_foolbox(foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=0.1, steps=10), EPS)
    assert compute_match_fraction(attacks.ifgsm(robust_model, *test_batch, eps=EPS), expected) > 0.95


def test_mi_fgsm_matches_torchattacks(robust_model, test_batch):
    torchattacks = pytest.importorskip("torchattacks", reason="pip install --no-deps torchattacks")
    expected = torchattacks.MIFGSM(robust_model, EPS, EPS / 10, steps=10)(*test_batch)
    assert compute_match_fraction(attacks.mi_fgsm(robust_model, *test_batch, eps=EPS), expected) > 0.95


@pytest.mark.parametrize(
    ("norm", "eps", "reference_attack"), [("linf", EPS, foolbox.attacks.LinfPGD), ("l2", 0.7, foolbox.attacks.L2PGD)]
)
def test_pgd_loss_matches_foolbox(robust_model, test_batch, run_foolbox, norm, eps, reference_attack):
    actual = attacks.pgd(robust_model, *test_batch, eps=eps, norm=norm)
    losses = [
        cross_entropy(robust_model(images), test_batch.labels).mean()
        for images in (actual, run_foolbox(reference_attack(rel_stepsize=0.1, steps=40), eps))
    ]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.01)


@pytest.mark.parametrize(
    ("attack", "reference_attack"),
    [
        (attacks.deepfool, foolbox.attacks.L2DeepFoolAttack()),
        (
            lambda *arguments: attacks.cw(*arguments, steps=200, step_size=0.05),
            foolbox.attacks.L2CarliniWagnerAttack(steps=200, stepsize=0.05),
        ),
    ],
    ids=["deepfool", "cw"],
)
def test_minimum_norm_distances_match_foolbox(robust_model, test_batch, run_foolbox, attack, reference_attack):
    adversarial = attack(robust_model, *test_batch), run_foolbox(reference_attack, None)
    success_masks = [find_misclassified(robust_model, images, test_batch.labels) for images in adversarial]
    distances = [
        (images - test_batch.images).flatten(1).norm(dim=1)[success_masks[0] & success_masks[1]].mean().item()
        for images in adversarial
    ]
    assert success_masks[0].sum() >= success_masks[1].sum() - 1 >= 60
    assert distances[0] == pytest.approx(distances[1], rel=0.05)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.7)])
@pytest.mark.parametrize(
    ("attack", "reference_attack"), [(attacks.apgd_ce, APGDAttack), (attacks.apgd_t, APGDAttack_targeted)]
)
def test_apgd_successes_match_autoattack(robust_model, test_batch, norm, eps, attack, reference_attack):
    reference = reference_attack(robust_model, norm=norm.capitalize(), eps=eps, seed=0).perturb(*test_batch)
    adversarial = attack(robust_model, *test_batch, eps=eps, norm=norm)
    success_masks = [find_misclassified(robust_model, images, test_batch.labels) for images in (adversarial, reference)]
    assert (success_masks[0] != success_masks[1]).sum() <= 1 and 10 < success_masks[0].sum() < 54


def test_square_success_count_matches_autoattack(robust_model, test_batch):
    reference = SquareAttack(robust_model, eps=EPS, n_queries=1000, seed=0, device=torch.device("cpu")).perturb(
        *test_batch
    )
    adversarial = attacks.square(robust_model, *test_batch, eps=EPS, steps=1000)
    actual_count, expected_count = (
        find_misclassified(robust_model, images, test_batch.labels).sum() for images in (adversarial, reference)
    )
    assert actual_count >= expected_count - 1 > find_misclassified(robust_model, *test_batch).sum()
