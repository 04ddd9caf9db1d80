"""Whole training steps with fused kernels, in Triton's interpreter or on a GPU, against eager fp32."""

import copy
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fastadv.attacks.smooth_relu import SmoothReluInterceptor
from fastadv.benchmarking.estimate import GPU_REWRITES
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.compiler.fusion.api import use_selector
from fastadv.compiler.fusion.region import UNFUSED
from fastadv.device import disable_tf32
from fastadv.instrumentation.dropout import DropoutPlan
from fastadv.methods import find_method
from fastadv.models.factory import BUILT_IN_MODELS, build_model
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.resnet import build_residual_network
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier
from fastadv.runtime.parity_check import ParityChecker
from fastadv.runtime.program import build_program
from fastadv_kernels.dispatch import use_triton
from fastadv_kernels.rng import make_key
from tests.helpers import flatten_weights, make_engine, make_random_dataset

pytestmark = pytest.mark.usefixtures("large_tiles")
FUSED = ExecutionConfig(rewrites=GPU_REWRITES, trace=True)
CLASS_COUNT = 4


class RecordingSelector:
    """Takes the candidate at `index` in each region, or for a mixture, every other region unfused."""

    def __init__(self, index=0, mixed=False):
        self.kinds = Counter()
        self._index = index
        self._mixed = mixed

    def __call__(self, regions):
        self.kinds.update(region.kind for region in regions)
        names = [list(region.candidates)[self._index] for region in regions]
        if self._mixed:
            names[::2] = [UNFUSED] * len(names[::2])
        return names


def make_method(name):
    return find_method(name)[1](**({"steps": 2} if name in ("pgd", "trades") else {}))


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def prepare_model(network, size):
    model = NormalizedModel(network, (3, size, size), list("abcd"), [0.4, 0.5, 0.6], [0.3, 0.2, 0.25])
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # Its masks depend on the memory layout.
        elif isinstance(module, nn.BatchNorm2d):
            # Equal values would hide a wrong channel index, and timm's zero weights would hide whole branches.
            module.weight.data.uniform_(0.3, 0.8)
            module.bias.data.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.2)
    return model


def assert_step_matches_eager(network, method_name, device, size, selector, fused=FUSED):
    """Compares the weight update, which depends on every pass of the step, and the buffers."""
    model = prepare_model(network, size).to(device)
    data = make_random_dataset(4, size, 3, CLASS_COUNT)
    results = []
    for execution in (EAGER_FP32, fused):
        module = copy.deepcopy(model)
        options = {"batch_size": 4, "eps": 0.01, "lr": 1.0, "weight_decay": 0.0}
        engine = make_engine(make_method(method_name), module, execution, device, data, **options)
        with disable_tf32(), use_triton(execution is fused), use_selector(selector):
            engine.step()
        assert engine.execution == execution
        buffers = torch.cat([buffer.flatten().float() for buffer in module.buffers()])
        results.append((flatten_weights(module) - flatten_weights(model), buffers))
    (expected_update, expected_buffers), (update, buffers) = results
    assert compute_relative_error(update, expected_update) < 1e-3
    assert compute_relative_error(buffers, expected_buffers) < 1e-4


def build_small_resnet(preactivation=False):
    return build_residual_network(
        (3, 8, 8), CLASS_COUNT, preactivation=preactivation, stem=8, widths=(8, 16), depths=(1, 1)
    )


def build_mixed_network():
    """Smooth activations, overlapping and plain pooling, a bias before BatchNorm, and a grouped convolution."""
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 6, 3, padding=1), nn.SiLU(inplace=True)),
        *(nn.Conv2d(6, 12, 1), nn.BatchNorm2d(12), nn.GELU()),
        *(nn.Conv2d(12, 12, 3, padding=1, groups=3), nn.GELU("tanh")),
        *(nn.Conv2d(12, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, CLASS_COUNT)),
    )


@pytest.mark.parametrize("options", [{}, {"index": -1}, {"mixed": True}], ids=["triton", "library", "mixed"])
@pytest.mark.parametrize("method_name", ["pgd", "sads"])
@pytest.mark.parametrize("build_network", [build_small_resnet, build_mixed_network])
def test_every_candidate_gives_the_eager_update(triton_device, build_network, method_name, options):
    selector = RecordingSelector(**options)
    assert_step_matches_eager(build_network(), method_name, triton_device, 8, selector)
    assert {"stem gradient", "input gradient", "classifier head", "casts"} <= set(selector.kinds)
    if triton_device.type == "cpu":  # On a GPU, fp32 BatchNorm is a cuDNN operator.
        assert {"batch norm", "batch norm backward"} <= set(selector.kinds)


@pytest.mark.parametrize("method_name", ["trades", "grad-align", "awp", "free"])
def test_methods_with_double_backward_or_several_updates(triton_device, method_name):
    selector = RecordingSelector()
    assert_step_matches_eager(build_small_resnet(preactivation=True), method_name, triton_device, 8, selector)
    assert selector.kinds["casts"]
    if (
        method_name == "awp" and triton_device.type == "cpu"
    ):  # Two layers follow a residual sum, each in two directions.
        assert selector.kinds["fixed batch norm"] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BUILT_IN_MODELS, "timm:resnet50"])
def test_every_network_gives_the_eager_gradients(triton_device, name, record_property):
    """An attack pass and a training pass with dropout masks, compared before the sign step.

    In a deep untrained network that step amplifies rounding: channels_last alone changes ResNet-50's update by 80%.
    """
    if name.startswith("timm"):
        pytest.importorskip("timm")
    size = {"wrn": 8, "res": 16, "pre": 16, "tim": 64, "vgg": 32}.get(name[:3], 20)
    model = prepare_model(build_model(name, (3, size, size), CLASS_COUNT), size).to(triton_device)
    images, labels = make_random_dataset(4, size, 3, CLASS_COUNT)[:].to_batch(triton_device)
    checker = ParityChecker(model, images, labels, training=True, dropout=DropoutPlan(model, images, "branches"))
    selector = RecordingSelector()
    with disable_tf32(), use_triton(True), use_selector(selector):
        result = checker.check_execution(FUSED)
    record_property("relative_error", result.error)
    # In the deep networks, one ReLU or pooling tie that rounds the other way changes the gradient by up to 2%.
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    assert result.error < (0.05 if has_batch_norm else 1e-3), result
    assert selector.kinds


@pytest.mark.compiles
def test_fused_kernels_survive_compilation(triton_device):
    """Inductor must keep the kernels' layouts and BatchNorm's updates of its running statistics."""
    execution = replace(FUSED, compile=True)
    assert_step_matches_eager(build_small_resnet(), "sads", triton_device, 8, RecordingSelector(), execution)


def test_an_evaluation_attack_gives_the_eager_gradient_and_losses(triton_device):
    network = build_mixed_network().to(triton_device)
    images, labels = make_random_dataset(4)[:].to_batch(triton_device)
    selector = RecordingSelector()

    def run_attack_pass(execution):
        model = Classifier(network, execution, CounterRng(make_key(0, triton_device)))
        function = partial(
            model.compute_input_gradient, images, partial(cross_entropy, target=labels, reduction="none")
        )
        with disable_tf32(), use_selector(selector):
            return list(build_program(function, execution, [], triton_device)())

    torch.testing.assert_close(run_attack_pass(FUSED), run_attack_pass(EAGER_FP32), atol=1e-6, rtol=1e-4)
    assert selector.kinds["classifier head"] == 1


@pytest.mark.parametrize("build_network", [build_small_resnet, build_mixed_network])
def test_fusion_keeps_a_smoothed_relu_gradient(triton_device, build_network):
    network = build_network().to(triton_device)
    images, labels = make_random_dataset(4)[:].to_batch(triton_device)
    temperature = images.new_full((4,), 0.5)

    def compute_gradient(execution):
        model = Classifier(network, execution, CounterRng(make_key(0, triton_device)))

        def run_attack_pass():
            with SmoothReluInterceptor(temperature):
                return [model.input_gradient(images, labels)]

        with disable_tf32(), use_selector(RecordingSelector()):
            return build_program(run_attack_pass, execution, [], triton_device)()[0]

    reference = ExecutionConfig(rewrites=FUSED.rewrites & Rewrite.POOL_FIRST)
    torch.testing.assert_close(compute_gradient(FUSED), compute_gradient(reference), atol=1e-6, rtol=1e-4)
