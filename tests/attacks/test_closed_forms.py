"""On a linear model the optimal attack has a closed form."""

import pytest
import torch
from torch import nn

from fastadv import attacks, build_attack, evaluate
from fastadv.attacks.algorithms.apgd import Apgd, compute_window_lengths
from fastadv.attacks.losses import margin_loss
from fastadv.attacks.restarts import run_targets_together
from fastadv.attacks.runner import AttackRunner
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.data.dataset import Batch


def build_linear_problem(classes, sample_count=24):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2 * 3 * 3, classes))
    images = 0.4 + 0.2 * torch.rand(sample_count, 2, 3, 3)
    with torch.no_grad():
        model[1].weight.normal_()
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    return model, images, model(images).argmax(1)


@torch.no_grad()
def compute_boundary_distance(model, images, labels, dual_order):
    logits = model(images)
    weight = model[1].weight
    margins = logits.gather(1, labels[:, None]) - logits
    return (margins / (weight[labels, None] - weight).norm(dual_order, dim=2)).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("classes", [2, 10])
def test_targets_in_one_run_break_exactly_the_samples_within_eps(classes):
    model, images, labels = build_linear_problem(classes)
    distances = compute_boundary_distance(model, images, labels, 1)
    eps = distances.sort().values[11:13].mean().item()
    runner = AttackRunner(model, EAGER_FP32, "linf", images.device)
    result = run_targets_together(runner, Apgd(steps=20, targeted=True), Batch(images, labels), eps)
    assert torch.equal(result.success, distances < eps)
    assert torch.equal(model(result.images).argmax(1) != labels, result.success)


BOUNDED_ATTACKS = {
    "fgsm": attacks.fgsm,
    "ifgsm": attacks.ifgsm,
    "mi_fgsm": attacks.mi_fgsm,
    "pgd": lambda *arguments, **options: attacks.pgd(*arguments, steps=200, **options),
    "pgd margin": lambda *arguments, **options: attacks.pgd(*arguments, steps=200, loss="margin", **options),
    "pgd paper": lambda *arguments, **options: attacks.pgd(*arguments, step_size=0.01, start_radius=0.01, **options),
    "apgd_ce": attacks.apgd_ce,
    "apgd_t": attacks.apgd_t,
    "square": attacks.square,
}


@pytest.mark.parametrize("name", BOUNDED_ATTACKS)
@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
def test_binary_margin_changes_by_eps_times_dual_norm(name, norm, dual_order):
    model, images, _ = build_linear_problem(2)
    # The margin is too large for a success, so that no attack stops early.
    model[1].bias.data[0] += 6
    labels = torch.zeros(len(images), dtype=torch.long)
    eps = 0.05
    adversarial = BOUNDED_ATTACKS[name](model, images, labels, eps=eps, norm=norm)
    margin_increase = margin_loss(model(adversarial), labels) - margin_loss(model(images), labels)
    max_increase = eps * (model[1].weight[0] - model[1].weight[1]).norm(dual_order)
    assert 0.998 * max_increase <= margin_increase.min() <= margin_increase.max() <= 1.001 * max_increase


def build_confident_problem(margin, norm):
    """Only the label's logit depends on the image. Returns the distance to the boundary too."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)).eval()
    nn.init.zeros_(model[1].weight)
    model[1].weight.data[0] = 32
    model[1].bias.data.copy_(torch.tensor([margin - 256, 0, -1]))
    distance = margin / (512 if norm == "linf" else 128)
    return model, torch.full((8, 1, 4, 4), 0.5), torch.zeros(8, dtype=torch.long), distance


# In fp32, the label's probability rounds to 1 above a margin of 17. No temperature applies below 50.
@pytest.mark.parametrize("margin", [20, 49])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["fgsm", "ifgsm", "mi-fgsm", "pgd", "apgd-ce"])
def test_cross_entropy_attacks_cross_the_boundary_at_a_large_margin(name, norm, margin):
    model, images, labels, distance = build_confident_problem(margin, norm)
    options = {"eps": 1.2 * distance, "norm": norm}
    attack = getattr(attacks, name.replace("-", "_"))
    assert model(attack(model, images, labels, **options)).argmax(1).all()
    assert evaluate(model, (images, labels), attack=name, device="cpu", **options).robust_accuracy == 0


@pytest.mark.parametrize("is_soft", [False, True])
def test_built_attack_crosses_the_boundary_at_a_large_margin(is_soft):
    model, images, labels, distance = build_confident_problem(30, "linf")
    attack = build_attack(model, "pgd", eps=1.2 * distance)
    targets = torch.eye(3)[labels] if is_soft else labels
    assert model(attack(images, targets)).argmax(1).all()


@pytest.mark.parametrize("classes", [2, 3, 4, 10])
@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
def test_apgd_t_succeeds_exactly_within_eps_of_boundary(classes, norm, dual_order):
    model, images, labels = build_linear_problem(classes)
    distances = compute_boundary_distance(model, images, labels, dual_order)
    eps = distances.sort().values[11:13].mean().item()
    success = model(attacks.apgd_t(model, images, labels, eps=eps, norm=norm)).argmax(1) != labels
    assert torch.equal(success, distances < eps)


@pytest.mark.parametrize("classes", [2, 5])
def test_deepfool_overshoots_the_nearest_boundary_by_two_percent(classes):
    model, images, labels = build_linear_problem(classes)
    adversarial = attacks.deepfool(model, images, labels)
    assert (model(adversarial).argmax(1) != labels).all()
    expected = 1.02 * compute_boundary_distance(model, images, labels, 2)
    torch.testing.assert_close((adversarial - images).flatten(1).norm(dim=1), expected, atol=1e-4, rtol=0)


def test_cw_finds_the_nearest_boundary():
    model, images, labels = build_linear_problem(2)
    adversarial = attacks.cw(model, images, labels, step_size=0.002)
    assert (model(adversarial).argmax(1) != labels).all()
    expected = compute_boundary_distance(model, images, labels, 2)
    torch.testing.assert_close((adversarial - images).flatten(1).norm(dim=1), expected, atol=1e-3, rtol=0.01)


def test_apgd_checkpoints_match_published_iterations():
    assert compute_window_lengths(100, torch.device("cpu")).nonzero()[:, 0].tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
