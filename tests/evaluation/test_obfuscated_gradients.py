"""A defense that leaves a linear model's predictions unchanged leaves its robust accuracy at the closed form."""

import pytest
import torch

import fastadv
from bench.masking_defenses import DefendedModel
from fastadv import attacks
from fastadv.errors import InputError
from tests.attacks.test_closed_forms import build_linear_problem, compute_boundary_distance
from tests.attacks.test_surrogate import ZeroBackward

DEFENSES = {
    "rounding": lambda model, x: model((x * 2**16).round() / 2**16),
    "partial": lambda model, x: 0.95 * model((x * 2**16).int() / 2**16) + 0.05 * model(x),
    "no_grad": lambda model, x: torch.no_grad()(model)(x),
    "numpy": lambda model, x: model(torch.from_numpy(x.detach().numpy().copy())),
    "saturated logits": lambda model, x: 1e4 * model(x),
    "saturated probabilities": lambda model, x: (1e4 * model(x)).softmax(1),
}


@pytest.fixture
def problem():
    """A binary problem, and the eps at which half of its samples are robust."""
    model, images, labels = build_linear_problem(2)
    eps = compute_boundary_distance(model, images, labels, 1).sort().values[11:13].mean().item()
    return model, images, labels, eps


@pytest.mark.parametrize("name", DEFENSES)
def test_robust_accuracy_matches_closed_form(problem, name):
    network, images, labels, eps = problem
    model = DefendedModel(network, DEFENSES[name])
    assert fastadv.evaluate(model, (images, labels), eps=eps, attack="pgd").robust_accuracy == 0.5
    assert (model(attacks.fgsm(model, images, labels, eps=eps)).argmax(1) == labels).sum() == 12


def test_partly_blocked_gradient_is_masked(problem):
    network, images, labels, _ = problem
    result = fastadv.evaluate(DefendedModel(network, DEFENSES["partial"]), (images, labels), eps=0.4)
    assert result.verdict == "masked"
    assert [check.name for check in result.checks if not check.passed] == ["Gradients match finite differences"]


def test_unrestorable_gradient_allows_only_black_box_attacks(problem):
    network, images, labels, eps = problem
    model = DefendedModel(network, lambda model, x: model(ZeroBackward.apply(x)))
    with pytest.raises(InputError, match="finite differences"):
        fastadv.evaluate(model, (images, labels), eps=eps)
    with pytest.raises(InputError, match="finite differences"):
        attacks.pgd(model, images, labels, eps=eps)
    for options in ({"attack": "square", "steps": 1000}, {"attack": "pgd", "source": network}):
        assert fastadv.evaluate(model, (images, labels), eps=eps, **options).robust_accuracy == 0.5


@pytest.mark.parametrize(("sample_count", "verdict"), [(9, "unchecked"), (10, "sound")])
def test_verdict_requires_ten_attacked_images(problem, sample_count, verdict):
    model, images, labels, _ = problem
    assert fastadv.evaluate(model, (images[:sample_count], labels[:sample_count]), eps=0.4).verdict == verdict
