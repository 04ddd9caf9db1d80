import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastadv.attacks.algorithms.margin_pgd import MarginPgd, SmoothedMarginPgd
from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.smooth_relu import SmoothReluInterceptor
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.data.dataset import Batch
from fastadv.models.factory import build_model
from tests.helpers import CPU

RELU_FORMS = {
    "function": torch.relu,
    "module": nn.ReLU(),
    "in place": lambda inputs: nn.ReLU(inplace=True)(inputs.clone()),
    "batch last": lambda inputs: inputs.T.relu().T,
    "checkpointed": lambda inputs: checkpoint(torch.relu, inputs, use_reentrant=False),
}


@pytest.mark.parametrize("form", RELU_FORMS)
def test_outputs_are_exact_and_derivatives_follow_the_closed_form(form):
    # The rows differ in scale, and the first has a root mean square of 2.
    inputs = (torch.tensor([[1.0], [100.0], [1.0]]) * torch.tensor([-1.0, 1.0, -(7**0.5), 7**0.5])).requires_grad_()
    with SmoothReluInterceptor(torch.tensor([0.25, 0.25, 0.0])):
        outputs = RELU_FORMS[form](inputs)
        (derivatives,) = torch.autograd.grad(outputs.sum(), inputs)
    assert torch.equal(outputs, inputs.relu())
    torch.testing.assert_close(derivatives, torch.tensor([[1 / 6, 5 / 6, 0, 1], [1 / 6, 5 / 6, 0, 1], [0, 1, 0, 1]]))


def test_smoothing_finds_a_perturbation_behind_an_inactive_unit():
    """The unit activates only near one corner of the ball, and the exact gradient leads to the opposite corner."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    model[1].weight.copy_(torch.tensor([[1.0], [-0.01]]))
    model[1].bias.copy_(torch.tensor([-9.4, 20.0]))
    model[3].weight.copy_(torch.tensor([[0.0, 0.0], [10.0, 1.0]]))
    model[3].bias.copy_(torch.tensor([21.0, 0.0]))
    batch = Batch(torch.full((8, 1, 4, 4), 0.5), torch.zeros(8, dtype=torch.int64))
    runner = AttackRunner(model, EAGER_FP32, "linf", CPU)
    assert not runner.run(MarginPgd(steps=20), batch, 0.1).success.any()
    assert runner.run(SmoothedMarginPgd(steps=20), batch, 0.1).success.all()


@pytest.mark.parametrize("model_name", ["lenet-plus", "slim-resnet"])
def test_traced_rewrites_keep_the_smoothed_gradient(model_name, device):
    model = build_model(model_name, (1, 12, 12), 10).eval().to(device)
    images = torch.rand(32, 1, 12, 12, device=device)
    batch = Batch(images, model(images).argmax(1))

    def run_attack(execution, temperature):
        runner = AttackRunner(model, execution, "linf", device, batch_size=32)
        return runner.run(SmoothedMarginPgd(steps=2, temperature=temperature), batch, 0.05, keep="last").images

    # Pooling first changes the ReLU's inputs, and so the smoothed gradient.
    reference = ExecutionConfig(rewrites=Rewrite.POOL_FIRST)
    expected = run_attack(reference, 0.5)
    optimized = run_attack(ExecutionConfig(rewrites=Rewrite.ALL, trace=True), 0.5)
    assert (optimized - expected).abs().mean() < 0.1 * (run_attack(reference, 0.0) - expected).abs().mean()
