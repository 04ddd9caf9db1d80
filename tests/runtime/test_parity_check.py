"""Every fast path against eager fp32, and planted faults to show that these checks can fail."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.diagnostics.graph_parity import measure_replay_error
from fastadv.instrumentation.dropout import DropoutPlan
from fastadv.models.factory import build_model
from fastadv.models.resnet import build_residual_network
from fastadv.rewrites.cpu import hwcn_ops
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.parity_check import ParityChecker
from fastadv.training import engine as engine_module
from fastadv_kernels.dispatch import use_triton
from tests.helpers import COMPILED, CPU, TRACED, build_tiny_cnn, make_classifier, make_random_dataset

MNIST = (1, 28, 28)
CAPTURED = replace(TRACED, cuda_graph=True)


def build_small_resnet():
    return build_residual_network(MNIST, 10, preactivation=False, stem=8, widths=(8, 16), depths=(1, 1))


def make_checker(model, device=CPU):
    images, labels = make_random_dataset(32, 28, 1).to_batch(device)
    model.to(device)
    return ParityChecker(model, images, labels, training=True, dropout=DropoutPlan(model, images, "all"))


@pytest.mark.parametrize("name", ["lenet-plus", "mnist-a", "mnist-c", "mnist-d", "resnet"])
def test_traced_fp32_gradients_match_eager(name):
    assert (
        make_checker(build_small_resnet() if name == "resnet" else build_model(name, MNIST, 10))
        .check_execution(TRACED)
        .error
        < 5e-3
    )


def test_every_single_weight_gets_its_gradient():
    model = build_model("lenet-plus", MNIST, 10)
    (images, labels) = make_random_dataset(32, 28, 1).to_batch()
    fast, eager = (
        torch.autograd.grad(cross_entropy(runner(images), labels), list(model.parameters()))
        for runner in (make_classifier(model, TRACED), model)
    )
    assert max((a - b).norm() / b.norm() for a, b in zip(fast, eager, strict=True)) < 5e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gradients_pass_the_parity_check(dtype, device):
    worst = make_checker(build_tiny_cnn(1, 28, 10), device).check_execution(replace(TRACED, dtype=dtype))
    assert worst.passed and 0.95 < worst.cosine < 1 - 1e-9


def test_fp16_attack_gradients_do_not_underflow():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model[1].bias.data = torch.tensor([25.0, 0.0])
    images = torch.rand(3, 1, 2, 2)
    labels = torch.zeros(3, dtype=torch.long)
    half, single = (
        make_classifier(model, path).input_gradient(images, labels)
        for path in (ExecutionConfig(torch.float16), EAGER_FP32)
    )
    assert single.abs().max() < 1e-9
    torch.testing.assert_close(half, single, rtol=0.05, atol=0)


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["lenet-plus", pytest.param("resnet", marks=pytest.mark.slow)])
def test_compiled_gradients_and_statistics_match_eager(name):
    assert (
        make_checker(build_small_resnet() if name == "resnet" else build_model(name, MNIST, 10))
        .check_execution(COMPILED)
        .error
        < 5e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("path", [CAPTURED, replace(CAPTURED, dtype=torch.bfloat16, compile=True)], ids=str)
def test_cuda_graph_gradients_match_eager(path):
    assert make_checker(build_small_resnet(), torch.device("cuda", 0)).check_execution(path).passed


@pytest.mark.parametrize("path", [TRACED, pytest.param(COMPILED, marks=pytest.mark.compiles)], ids=str)
@pytest.mark.parametrize("triton", [False, True])
def test_a_replay_follows_schedules_and_draws_fresh_noise(path, triton):
    if triton and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    with use_triton(triton):
        inputs, updates = measure_replay_error(build_tiny_cnn(), make_random_dataset(16), path, CPU)
    assert inputs < 1e-6 and updates < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("path", [CAPTURED, replace(CAPTURED, compile=True)], ids=str)
def test_a_cuda_graph_follows_schedules_and_draws_fresh_noise(path):
    device = torch.device("cuda", 0)
    inputs, updates = measure_replay_error(build_tiny_cnn().to(device), make_random_dataset(16), path, device)
    assert inputs < 1e-6 and updates < 1e-2


@pytest.mark.parametrize("frozen_index", [0, 1, 2], ids=["noise", "learning rate", "dropout"])
def test_graph_parity_detects_a_frozen_python_number(monkeypatch, frozen_index):
    original = engine_module.Engine.compute_schedules

    def compute_from_host_step(self, step):
        if frozen_index == 0:
            monkeypatch.setattr(engine_module, "offset_key", lambda key, _field, _step: key + self.completed_steps)
        values = list(original(self, step))
        values[frozen_index] = original(self, torch.tensor(self.completed_steps))[frozen_index]
        return engine_module.ScheduleValues(*values)

    monkeypatch.setattr(engine_module.Engine, "compute_schedules", compute_from_host_step)
    inputs, updates = measure_replay_error(build_tiny_cnn(), make_random_dataset(16), TRACED, CPU)
    assert (inputs if frozen_index == 0 else updates) > 0.1


def select_with_fallback(model, requested=TRACED):
    messages = []
    return select_execution_config(requested, make_checker(model).find_error, messages.append), messages


def test_only_the_incorrect_rewrite_is_disabled(monkeypatch):
    backward = hwcn_ops._ExtractPatches.backward
    monkeypatch.setattr(hwcn_ops._ExtractPatches, "backward", lambda ctx, gradient: backward(ctx, gradient.flip(2)))
    path, (record,) = select_with_fallback(build_model("lenet-plus", MNIST, 10))
    assert path == replace(TRACED, rewrites=Rewrite.ALL & ~Rewrite.HWCN_STEM)
    assert "hwcn_stem" in record
    assert "departs from eager fp32" in record


def test_data_dependent_model_falls_back_to_eager():
    class Branching(nn.Sequential):
        def forward(self, images):
            return super().forward(images if images.mean() > 0 else -images)

    path, (record,) = select_with_fallback(Branching(*build_tiny_cnn(1, 28, 10)), COMPILED)
    assert path == ExecutionConfig(rewrites=Rewrite.ALL)
    assert "reads a tensor's value" in record


def test_parity_check_restores_model_state():
    model = nn.Sequential(nn.Dropout(), *build_tiny_cnn(1, 28, 10))
    model[2].eval()
    before = copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    assert select_with_fallback(model) == (TRACED, [])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training and not model[2].training and all(weight.grad is None for weight in model.parameters())


def test_an_untrained_chaotic_network_keeps_half_precision():
    torch.manual_seed(0)
    layers = [layer for _ in range(40) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), *layers, nn.Linear(32, 10))
    images, labels = make_random_dataset(32, 28, 1).to_batch()
    worst = ParityChecker(model, images, labels, training=True).check_execution(ExecutionConfig(torch.bfloat16))
    assert worst.passed and worst.cosine < 0.5


class DivergesInHalfPrecision(nn.Linear):
    def forward(self, images):
        logits = super().forward(images.flatten(1))
        if self.training and torch.is_autocast_enabled("cpu"):
            return 2 * logits.detach() - logits
        return logits


def test_a_training_gradient_that_half_precision_alone_loses_is_refused():
    images, labels = make_random_dataset(32, 28, 1).to_batch()
    checker = ParityChecker(DivergesInHalfPrecision(784, 10), images, labels, training=True)
    assert "departs from eager fp32" in checker.find_error(ExecutionConfig(torch.bfloat16))
