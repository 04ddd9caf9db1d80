import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.compiler.tracing import trace_function
from fastadv.models.factory import build_model
from fastadv.rewrites.cpu import hwcn_ops
from fastadv.rewrites.cpu.attention import compute_attention
from fastadv.rewrites.cpu.conv_backward import (
    compute_depthwise_input_gradient,
    compute_stem_input_gradient,
)
from fastadv.rewrites.cpu.fft_conv import convolve_with_fft
from fastadv.runtime.parity_check import ParityChecker
from tests.helpers import TRACED, make_classifier

REWRITTEN = ExecutionConfig(rewrites=Rewrite.ALL)


def assert_same_to_second_order(actual, reference, *inputs):
    inputs = [item.requires_grad_() for item in inputs]
    results = []
    for function in (actual, reference):
        value = function(*inputs)
        first = torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)
        results.append([value, *first, *torch.autograd.grad(first[0].square().sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


def wrap_in_hwcn(function):
    return lambda images, *remaining: hwcn_ops.from_hwcn(function(hwcn_ops.to_hwcn(images), *remaining))


@pytest.mark.parametrize("seed", range(25))
def test_convolutions_match_torch_for_any_geometry(seed):
    draw_integer = random.Random(seed).randint
    kernel, padding, stride = (
        (draw_integer(low, high), draw_integer(low, high)) for low, high in ((1, 5), (0, 5), (1, 3))
    )
    images = torch.randn(draw_integer(1, 3), 2, draw_integer(5, 11), draw_integer(5, 11))
    weight = torch.randn(3, 2, *kernel) / 5
    fft_convolution = wrap_in_hwcn(lambda x, w: convolve_with_fft(x, w, padding))
    assert_same_to_second_order(fft_convolution, lambda x, w: functional.conv2d(x, w, None, 1, padding), images, weight)
    im2col_convolution = wrap_in_hwcn(lambda x, w: hwcn_ops.convolve_with_im2col(x, w, stride, padding))
    assert_same_to_second_order(
        im2col_convolution, lambda x, w: functional.conv2d(x, w, None, stride, padding), images, weight
    )


@pytest.mark.parametrize("seed", range(40))
def test_depthwise_input_gradients_match_torch_for_any_geometry(seed):
    draw_integer = random.Random(seed).randint
    stride = draw_integer(1, 3)
    padding = (draw_integer(0, 5), draw_integer(0, 5))
    images = torch.randn(2, draw_integer(1, 3), draw_integer(5, 12), draw_integer(5, 12), requires_grad=True)
    weight = torch.randn(images.shape[1], 1, draw_integer(1, 5), draw_integer(1, 5))
    features = functional.conv2d(images, weight, None, stride, padding, groups=len(weight))
    gradient = torch.randn_like(features)
    actual = compute_depthwise_input_gradient(gradient, images.shape[2:], weight, stride, padding)
    torch.testing.assert_close(actual, torch.autograd.grad(features, images, gradient)[0])


@pytest.mark.parametrize("seed", range(40))
def test_stem_input_gradients_match_torch_for_any_geometry(seed):
    draw_integer = random.Random(seed).randint
    stride = (draw_integer(1, 4), draw_integer(1, 4))
    padding = (draw_integer(0, 5), draw_integer(0, 5))
    images = torch.randn(2, draw_integer(1, 4), draw_integer(5, 12), draw_integer(5, 12), requires_grad=True)
    weight = torch.randn(draw_integer(1, 5), images.shape[1], draw_integer(1, 5), draw_integer(1, 5))
    features = functional.conv2d(images, weight, None, stride, padding)
    gradient = torch.randn_like(features).to(memory_format=torch.channels_last)
    actual = compute_stem_input_gradient(gradient, images.shape[2:], weight, stride, padding)
    torch.testing.assert_close(actual, torch.autograd.grad(features, images, gradient)[0])


@pytest.mark.parametrize(("size", "window", "fusible"), [(6, 2, True), (6, 2, False), (7, 2, True), (7, 3, True)])
def test_pooling_breaks_ties_as_torch_does(size, window, fusible):
    actual = wrap_in_hwcn(lambda x: hwcn_ops.apply_max_pool(x, (window, window), (2, 2), fusible=fusible))
    images = torch.randint(3, (3, 2, size, size)).float()
    assert_same_to_second_order(actual, lambda x: functional.max_pool2d(x, window, 2), images)


@pytest.mark.parametrize("options", [{}, {"scale": 0.9}, {"is_causal": True}, {"attn_mask": torch.eye(5, 7) == 0}])
def test_attention_matches_torch(options):
    inputs = [torch.randn(2, 3, tokens, 4) for tokens in (5, 7, 7)]
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_to_second_order(
            partial(compute_attention, **options), partial(functional.scaled_dot_product_attention, **options), *inputs
        )


class CustomForward(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)
        self.function = forward

    def forward(self, images):
        return self.function(self.conv(images))


def reuse_activation(features):
    active = features.relu()
    return functional.max_pool2d(active, 2).mean((2, 3)) + active.mean((2, 3))


def reuse_argument(features):
    pooled = functional.max_pool2d(functional.relu(features, inplace=True), 2)
    return pooled.mean((2, 3)) + features.mean((2, 3))


def pooled(activation, **options):
    return lambda features: functional.max_pool2d(activation(features), 2, **options).flatten(1)


FORWARDS = {
    "relu": pooled(torch.relu),
    "not monotone": pooled(functional.gelu),
    "negative slope": pooled(lambda features: functional.leaky_relu(features, -0.5)),
    "padded pooling": pooled(torch.tanh, padding=1, ceil_mode=True),
    "activation reused": reuse_activation,
    "argument reused": reuse_argument,
    "view": lambda features: functional.max_pool2d(features, 2).relu().view(-1, 36),
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_rewritten_model_matches_the_original(forward):
    model = CustomForward(forward)
    assert_same_to_second_order(make_classifier(model, REWRITTEN), model, torch.rand(32, 1, 6, 6))


class ConvBatchNorm(nn.Module):
    def __init__(self, bias, affine, reuses, pools):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1, bias=bias)
        self.norm = nn.BatchNorm2d(4, 0.1, affine=affine)
        self.reuses = reuses
        self.pools = pools
        for tensor in (*self.norm.parameters(), self.norm.running_mean):
            nn.init.normal_(tensor)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        features = self.conv(images)
        result = self.norm(features).tanh() + (features if self.reuses else 0)
        return (functional.max_pool2d(result, 2) if self.pools else result).flatten(1)


@pytest.mark.parametrize("case", [(True, True, False, True), (False, False, False, False), (True, True, True, False)])
def test_batch_norm_is_folded_only_as_the_sole_consumer(case):
    model = ConvBatchNorm(*case).eval()
    images = torch.rand(32, 1, 6, 6)
    runner = make_classifier(model, TRACED)
    assert_same_to_second_order(
        lambda x, *_: runner(x, training=False), lambda x, *_: model(x), images, model.conv.weight
    )
    graph, _ = trace_function(lambda: [runner.predict(images)])
    assert any("batch_norm" in str(node.target) for node in graph.nodes) == model.reuses


def test_a_traced_strided_network_gives_eager_gradients():
    images = torch.rand(8, 3, 13, 10)
    labels = torch.arange(8)
    check = ParityChecker(build_model("compact", (3, 13, 10), 10), images, labels, training=True)
    assert check.check_execution(TRACED).error < 1e-5


def test_lenet_needs_about_half_of_the_multiplications():
    model = build_model("lenet-plus", (1, 28, 28), 10)
    images = torch.rand(128, 1, 28, 28)
    counts = []
    for path in (REWRITTEN, ExecutionConfig()):
        runner = make_classifier(model, path)
        runner.predict(images)
        with FlopCounterMode(display=False) as counter:
            runner.predict(images)
        counts.append(counter.get_total_flops())
    assert counts[0] < 0.51 * counts[1]


def trace_attack_pass(model, execution):
    classifier = make_classifier(model, execution)
    images = torch.rand(32, 1, 28, 28)
    labels = torch.zeros(32, dtype=torch.long)
    classifier.input_gradient(images, labels)
    graph, _ = trace_function(lambda: [classifier.input_gradient(images, labels)])
    return str(graph)


@pytest.mark.parametrize(
    ("rewrite", "model_name", "dtype"),
    [
        (Rewrite.CHANNELS_LAST, "compact", torch.float32),
        (Rewrite.FP32_HEAD, "compact", torch.bfloat16),
        (Rewrite.POOL_FIRST, "lenet-plus", torch.float32),
        (Rewrite.FOLD_BATCH_NORM, "slim-resnet", torch.float32),
        (Rewrite.REORDER_DENSE, "compact", torch.float32),
        (Rewrite.HWCN_STEM, "lenet-plus", torch.float32),
        (Rewrite.FFT_CONV, "lenet-plus", torch.float32),
    ],
)
def test_each_switch_changes_the_traced_graph(rewrite, model_name, dtype):
    model = build_model(model_name, (1, 28, 28), 10)
    enabled = ExecutionConfig(dtype, Rewrite.ALL, trace=True)
    disabled = ExecutionConfig(dtype, Rewrite.ALL & ~rewrite, trace=True)
    graph = trace_attack_pass(model, enabled)
    assert graph == trace_attack_pass(model, enabled)
    assert graph != trace_attack_pass(model, disabled)
