import pytest
import torch
from torch import nn

from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.screen import LEADING_CLASS_COUNT, run_screen
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.data.dataset import Batch
from tests.attacks.test_closed_forms import build_linear_problem, compute_boundary_distance
from tests.helpers import CPU


@pytest.mark.parametrize("class_count", [2, 3, 10])
@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
@torch.no_grad()
def test_margins_and_successes_match_linear_closed_form(class_count, norm, dual_order):
    model, images, labels = build_linear_problem(class_count)
    distances = compute_boundary_distance(model, images, labels, dual_order)
    eps = distances.sort().values[11:13].mean().item()
    runner = AttackRunner(model, EAGER_FP32, norm, CPU)
    worst_case, targets, margins, _ = run_screen(runner, Batch(images, labels), eps)
    assert torch.equal(worst_case.robust, distances > eps)
    logits = model(images)
    weight = model[1].weight
    clean_margins = logits.gather(1, targets) - logits.gather(1, labels[:, None])
    expected = clean_margins + eps * (weight[targets] - weight[labels, None]).norm(dual_order, dim=2)
    errors = (margins - expected)[worst_case.robust].abs()
    assert errors[:, :LEADING_CLASS_COUNT].max() < 1e-3
    assert errors.max() < 1e-2


def test_class_with_the_lowest_logit_and_a_large_gradient_is_found():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 10)).requires_grad_(False)
    model[1].weight.zero_()
    model[1].weight[9] = 10
    # The last class has a clean logit of -15, which eps raises by 16.
    model[1].bias.copy_(torch.tensor([0.0, *[-1.0] * 8, -95.0]))
    batch = Batch(torch.full((4, 1, 4, 4), 0.5), torch.zeros(4, dtype=torch.int64))
    assert run_screen(AttackRunner(model, EAGER_FP32, "linf", CPU), batch, 0.1).worst_case.success.all()
