"""L1, pixel masks and 8-bit rounding, against SciPy's solvers and closed forms."""

import itertools

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from fastadv import attacks
from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.algorithms.pgd import Pgd, make_fgsm
from fastadv.attacks.algorithms.square import Square
from fastadv.attacks.constraints import Constraints
from fastadv.attacks.l1_ball import project_l1
from fastadv.attacks.pixel_mask import PixelMask
from fastadv.attacks.quantization import quantize_images
from fastadv.attacks.runner import AttackRunner
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.data.dataset import Batch
from fastadv.rng import CounterRng
from fastadv_kernels.rng import make_key
from tests.helpers import CPU, TRACED

SHAPE = (2, 4, 5)
ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}
EPS_BY_NORM = {"linf": 0.1, "l2": 0.2, "l1": 1.71}


def make_mask(device=CPU):
    is_selected = torch.zeros(SHAPE[1:], dtype=torch.bool, device=device)
    is_selected[:2, 3:] = True
    is_selected[3, 0] = True
    return PixelMask.from_tensor(is_selected)


def make_images(count, shape=SHAPE, low=-60, high=315):
    """8-bit images. By default, a third of the values are 0 or 1."""
    return torch.randint(low, high, (count, *shape)).clamp(0, 255) / 255


def build_linear_model(bias):
    """The margin of class 1 over class 0 is `(weight * image).sum() - bias`."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(40, 2)).requires_grad_(False)
    model[1].weight[0] = 0
    model[1].weight[1] = 0.3 * torch.randn(40)
    model[1].bias.copy_(torch.tensor([bias, 0]))
    return model, model[1].weight[1].view(SHAPE)


def run_attack(model, images, attack, constraints, eps, execution=EAGER_FP32, keep="last"):
    batch = Batch(images, torch.zeros(len(images), dtype=torch.long, device=images.device))
    return AttackRunner(model, execution, constraints, images.device, len(images)).run(attack, batch, eps, keep=keep)


def compute_max_gains(weight, images, constraints, eps):
    """The largest increase of the margin. For L2, no value may reach 0 or 1."""
    if constraints.mask:
        weight = weight * constraints.mask.is_selected
    if constraints.norm == "l2":
        return (eps * weight.norm()).expand(len(images))
    if constraints.quantize:
        eps = int(eps * 255) / 255
    headroom = torch.where(weight > 0, 1 - images, images).flatten(1)
    if constraints.norm == "linf":
        return headroom.clamp(max=eps) @ weight.abs().flatten()
    costs = -weight.abs().flatten().numpy()
    solutions = [
        optimize.linprog(costs, np.ones((1, 40)), [eps], bounds=[(0, limit) for limit in limits])
        for limits in headroom.tolist()
    ]
    return torch.tensor([-solution.fun for solution in solutions])


@pytest.mark.parametrize("radius", [0.0, 0.01, 0.7, 3.0, 50.0])
def test_l1_projection_matches_quadratic_program(radius):
    origins = make_images(4, (1, 3, 4))
    points = origins + torch.randn_like(origins) * torch.tensor([0.05, 0.5, 3, 1]).view(-1, 1, 1, 1)
    points[3] = origins[3] + 0.4 * (points[3] - origins[3]).sign()
    projected = project_l1(points, origins, torch.tensor(radius))
    for origin, point, actual in zip(
        *(x.flatten(1).double().numpy() for x in (origins, points, projected)), strict=True
    ):
        # The variables are the positive and negative parts of the perturbation.
        signs = np.hstack([np.eye(12), -np.eye(12)])
        solution = optimize.minimize(
            lambda parts, offset=origin - point, signs=signs: np.sum((offset + signs @ parts) ** 2) / 2,
            np.zeros(24),
            method="SLSQP",
            bounds=[(0, limit) for limit in (*(1 - origin), *origin)],
            constraints=optimize.LinearConstraint(np.ones(24), ub=radius),
            tol=1e-13,
        )
        np.testing.assert_allclose(actual, origin + signs @ solution.x, atol=2e-5)


@pytest.mark.parametrize(
    ("norm", "has_mask", "quantize"),
    [
        ("linf", True, False),
        ("linf", False, True),
        ("l2", True, False),
        ("l2", False, True),
        ("l1", False, False),
        ("l1", True, True),
    ],
)
def test_attacks_reach_linear_optimum(norm, has_mask, quantize):
    model, weight = build_linear_model(bias=5)
    images = make_images(4, low=80, high=175) if norm == "l2" else make_images(4)
    constraints = Constraints(norm, make_mask() if has_mask else None, quantize)
    eps = EPS_BY_NORM[norm]
    max_gains = compute_max_gains(weight, images, constraints, eps)
    # In L2, the bound is the continuous optimum, which 8-bit images cannot reach.
    optimal_ratio = 0.99 if norm == "l2" else 0.9999
    min_ratios = {
        make_fgsm(): optimal_ratio,
        Apgd(steps=10 if norm == "l1" else 30): optimal_ratio,
        Pgd(steps=40): 0.96,
        Square(steps=100): 0.5,
        Square(steps=40, proposal_count=8): 0.5,
    }
    for attack, min_ratio in min_ratios.items():
        adversarial = run_attack(model, images, attack, constraints, eps).images
        ratios = ((adversarial - images) * weight).sum((1, 2, 3)) / max_gains
        assert min_ratio <= ratios.min() <= ratios.max() <= 1.0001, attack.name
        if has_mask:
            assert (adversarial == images)[..., ~constraints.mask.is_selected].all()
        if quantize:
            assert torch.equal(adversarial, (adversarial * 255).round().byte() / 255)


@pytest.mark.parametrize("attack", [Apgd(steps=10), Square(steps=100)], ids=["apgd", "square"])
def test_patch_attack_is_optimal_in_a_large_image(attack):
    """Square could not solve this in 100 queries unless they fell inside the mask."""
    is_selected = torch.zeros(40, 40, dtype=torch.bool)
    is_selected[38:, :3] = True
    model = nn.Sequential(nn.Flatten(), nn.Linear(1600, 2)).requires_grad_(False)
    model[1].bias[0] = 3
    images = make_images(4, (1, 40, 40))
    is_increasing = (model[1].weight[1] > model[1].weight[0]).view(40, 40)
    adversarial = run_attack(model, images, attack, Constraints("linf", PixelMask.from_tensor(is_selected)), 1.0).images
    torch.testing.assert_close(adversarial, torch.where(is_selected, is_increasing.float(), images))


def test_l1_apgd_succeeds_exactly_within_eps_of_boundary():
    model, weight = build_linear_model(bias=0)
    images = make_images(16)
    max_margins = (images * weight).sum((1, 2, 3)) + compute_max_gains(weight, images, Constraints("l1"), 1.0)
    bias = max_margins.sort().values[7:9].mean()
    model[1].bias[0] = bias
    adversarial = attacks.apgd_t(model, images, torch.zeros(16, dtype=torch.long), eps=1.0, norm="l1", steps=20)
    assert torch.equal(model(adversarial).argmax(1) == 1, max_margins > bias)


def test_success_that_rounding_undoes_does_not_count():
    model, weight = build_linear_model(bias=0)
    images = make_images(1, low=80, high=175)
    model[1].bias[0] = (images * weight).sum() + 25.2 / 255 * weight.abs().sum()
    for eps, quantize, expected in ((0.1, False, True), (0.1, True, False), (26 / 255, True, True)):
        result = run_attack(model, images, Pgd(steps=30), Constraints("linf", quantize=quantize), eps, keep="first")
        assert result.success.item() == expected


@pytest.mark.parametrize("norm", ORDERS)
def test_rounding_stays_in_ball_and_is_idempotent(norm):
    for shape, eps in itertools.product([(1, 3, 3), (3, 32, 32)], [0.001, 1 / 255, 8 / 255, 0.1, 0.9, 12]):
        clean = make_images(4, shape)
        threat = Constraints(norm).build_threat(torch.tensor(eps), CounterRng(make_key(0, CPU)))
        images = threat.step(threat.random_start(clean), torch.randn_like(clean), around=clean)
        rounded = quantize_images(images, clean, threat.eps, norm)
        level_changes = (rounded * 255).round().double() - (clean * 255).round()
        assert (level_changes.flatten(1).norm(ORDERS[norm], dim=1) <= eps * 255 * (1 + 1e-6)).all()
        assert 0 <= rounded.min() <= rounded.max() <= 1
        assert (rounded - images).abs().max() < 1.001 / 255
        assert torch.equal(quantize_images(rounded, clean, threat.eps, norm), rounded)


def test_l2_rounding_is_optimal_below_one_level():
    """Every value of the continuous optimum rounds to zero. The integer optimum moves the 25 largest by one level."""
    weight = 1 + 0.2 * torch.rand(1, 1, 20, 20)
    clean = torch.full_like(weight, 128) / 255
    eps = torch.tensor(5 / 255)
    rounded = quantize_images(clean + eps * weight / weight.norm(), clean, eps, "l2")
    assert torch.equal(((rounded - clean) * 255).round(), (weight >= weight.flatten().topk(25).values[-1]).float())


def test_l1_iterates_of_a_large_image_pass_verification():
    clean = torch.full((2, 3, 224, 224), 0.7)
    threat = Constraints("l1").build_threat(torch.tensor(60.0), CounterRng(make_key(0, CPU)))
    adversarial = threat.project(clean + torch.tensor([0.01, 0.3]).view(2, 1, 1, 1), clean)
    assert not any(mask.any() for mask in threat.find_violations(adversarial, clean).values())
    assert threat.find_violations(clean + 1.001 * (adversarial - clean), clean)["an L1 distance above eps"].all()


def test_verification_rejects_a_change_outside_the_mask():
    class LeakingAttack(Pgd):
        def step(self, model, state, threat):
            return {"adversarial": state["clean"] + 1e-6}

    model, _ = build_linear_model(bias=5)
    with pytest.raises(RuntimeError, match="violated its linf threat model"):
        run_attack(model, make_images(2, low=80, high=175), LeakingAttack(steps=1), Constraints("linf", make_mask()), 1)


@pytest.mark.parametrize("attack", [Apgd(steps=10), Square(steps=10)], ids=["apgd", "square"])
def test_restricted_l1_attack_is_traceable(attack, device):
    model, _ = build_linear_model(bias=5)
    images = make_images(4).to(device)
    constraints = Constraints("l1", make_mask(device), quantize=True)
    expected, actual = (
        run_attack(model.to(device), images, attack, constraints, 1.71, path).images for path in (EAGER_FP32, TRACED)
    )
    torch.testing.assert_close(actual, expected)
