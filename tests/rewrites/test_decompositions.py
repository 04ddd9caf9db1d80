import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.compiler.tracing import trace_function
from fastadv.models.factory import build_model
from fastadv.rewrites.cpu import conv_backward, winograd
from fastadv.rewrites.cpu.decompositions import DecompositionMode, get_decompositions
from fastadv.runtime.program import build_program
from tests.helpers import TRACED, make_classifier


def compute_convolution_and_gradients(images, weight, bias, gradient, stride, padding):
    inputs = [tensor.detach().requires_grad_() for tensor in (images, weight, bias)]
    features = functional.conv2d(*inputs, stride, padding)
    return [features.detach(), *torch.autograd.grad(features, inputs, gradient)]


def draw_operands(images_shape, weight_shape, stride, padding):
    images = torch.randn(images_shape).to(memory_format=torch.channels_last)
    weight = torch.randn(weight_shape)
    gradient = torch.randn_like(functional.conv2d(images, weight, None, stride, padding))
    operands = images, weight, torch.randn(len(weight)), gradient
    expected = compute_convolution_and_gradients(*(tensor.double() for tensor in operands), stride, padding)
    return operands, expected


def assert_equal_to_rounding(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 5e-6 * expected.norm()


@pytest.mark.parametrize("seed", range(30))
def test_winograd_matches_float64_for_any_geometry(seed, monkeypatch):
    draw_integer = random.Random(seed).randint
    monkeypatch.setattr(winograd, "_CHUNK_TILES_PER_THREAD", draw_integer(1, 20))
    padding = [draw_integer(0, 5), draw_integer(0, 5)]
    images_shape = (draw_integer(1, 7), draw_integer(1, 5), draw_integer(3, 14), draw_integer(3, 14))
    weight_shape = (draw_integer(1, 5), images_shape[1], 3, 3)
    (images, weight, bias, gradient), expected = draw_operands(images_shape, weight_shape, 1, padding)
    transformed_weight = winograd.transform_weight(weight)
    features = winograd.convolve(images, transformed_weight, bias, padding)
    gradients = winograd.compute_gradients(gradient, images, transformed_weight, padding, [True, True])
    assert_equal_to_rounding([features, *gradients], expected[:3])


@pytest.mark.parametrize("seed", range(30))
def test_im2col_gradients_match_float64_for_any_geometry(seed):
    draw_integer = random.Random(seed).randint
    stride = (draw_integer(1, 4), draw_integer(1, 4))
    padding = (draw_integer(0, 4), draw_integer(0, 4))
    images_shape = (draw_integer(1, 3), draw_integer(1, 5), draw_integer(5, 12), draw_integer(5, 12))
    weight_shape = (draw_integer(1, 5), images_shape[1], draw_integer(1, 5), draw_integer(1, 5))
    (images, weight, _, gradient), expected = draw_operands(images_shape, weight_shape, stride, padding)
    input_gradient = conv_backward.compute_im2col_input_gradient(gradient, images_shape[2:], weight, stride, padding)
    weight_gradient = conv_backward.compute_im2col_weight_gradient(gradient, images, weight, stride, padding)
    assert_equal_to_rounding([input_gradient, weight_gradient], expected[1:3])


@pytest.mark.parametrize(
    ("rewrite", "stride", "operator_name"),
    [(Rewrite.WINOGRAD, 1, "winograd_convolution"), (Rewrite.IM2COL_BACKWARD, 2, "im2col_input_gradient")],
)
def test_a_switch_replaces_its_convolution_and_keeps_every_gradient(rewrite, stride, operator_name):
    operands, expected = draw_operands((8, 96, 8, 7), (100, 96, 3, 3), stride, 1)

    def compute_results():
        return compute_convolution_and_gradients(*operands, stride, 1)

    enabled_graph, _ = trace_function(compute_results, get_decompositions(rewrite))
    disabled_graph, _ = trace_function(compute_results, get_decompositions(Rewrite.ALL & ~rewrite))
    assert operator_name in str(enabled_graph)
    assert "fastadv" not in str(disabled_graph)
    with DecompositionMode(rewrite):
        actual = compute_results()
    assert_equal_to_rounding(actual, expected)


@pytest.mark.parametrize("output_mask", [[True, True], [True, False], [False, True]])
def test_fake_results_have_the_real_shapes_and_strides(output_mask):
    (images, weight, bias, gradient), _ = draw_operands((2, 3, 7, 6), (4, 3, 3, 3), 1, 1)
    transformed_weight = winograd.transform_weight(weight)
    calls = {
        winograd.convolve: (images, transformed_weight, bias, [1, 1]),
        winograd.compute_gradients: (gradient, images, transformed_weight, [1, 1], output_mask),
        conv_backward.compute_im2col_input_gradient: (gradient, [7, 6], weight, [1, 1], [1, 1]),
    }
    for operator, arguments in calls.items():
        results = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


def test_an_untraced_attack_pass_of_a_resnet_returns_the_bits_of_its_trace():
    model = build_model("slim-resnet", (3, 32, 32), 10)
    images = torch.rand(8, 3, 32, 32)
    labels = torch.arange(8)
    traced_classifier = make_classifier(model, TRACED)
    program = build_program(lambda: [traced_classifier.input_gradient(images, labels)], TRACED, [], images.device)
    emulating_classifier = make_classifier(model, replace(TRACED, trace=False, emulates_trace=True))
    (actual,) = program()
    assert torch.equal(actual, emulating_classifier.input_gradient(images, labels))
    expected = make_classifier(model, ExecutionConfig()).input_gradient(images, labels)
    assert functional.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.9999
