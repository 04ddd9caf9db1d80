"""Graphs in which a careless fusion would change the result."""

import pytest
import torch

from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.compiler.fusion.api import select_most_fused, use_selector
from fastadv.device import disable_tf32
from fastadv.runtime.program import build_program


def convolve(images, weight):
    return torch.conv2d(images, weight, weight[:, 0, 0, 0], padding=1)


def overwrite_input_before_activation(images, weight):
    features = convolve(images, weight)
    images.mul_(2)
    return [features.relu()]


def read_before_in_place_activation(images, weight):
    features = convolve(images, weight)
    view = features[:, :2]
    features.relu_()
    return [view + 1, features]


def use_sum_before_activation(images, weight):
    total = convolve(images, weight) + images
    mean = total.mean()
    return [total.relu(), mean]


def use_sum_after_activation(images, weight):
    total = convolve(images, weight) + images
    return [total.relu(), total]


def add_function_of_itself(images, weight):
    features = convolve(images, weight)
    return [(features + features.tanh()).relu(), (features + features).relu()]


def add_with_factor(images, weight):
    return [torch.add(convolve(images, weight), images, alpha=3).relu()]


def add_broadcast_operand(images, weight):
    return [(convolve(images, weight) + images[:1]).relu()]


def multiply_by_negative_mask_before_activation(images, weight):
    return [(convolve(images, weight) * (images[:, :, :1, :1] - 3)).relu()]


def round_through_half_precision(images, weight):
    return [weight.half().float(), (weight * 2).half().float()]


def cast_before_and_after_update(images, weight):
    before = weight.half()
    weight.add_(1)
    return [before, weight.half()]


def return_pooling_indices(images, weight):
    return list(torch.nn.functional.max_pool2d(convolve(images, weight), 2, return_indices=True))


def pool_in_ceil_mode(images, weight):
    return [torch.max_pool2d(convolve(images, weight), 2, ceil_mode=True).relu()]


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize(
    "function",
    [
        overwrite_input_before_activation,
        read_before_in_place_activation,
        use_sum_before_activation,
        use_sum_after_activation,
        add_function_of_itself,
        add_with_factor,
        add_broadcast_operand,
        multiply_by_negative_mask_before_activation,
        round_through_half_precision,
        cast_before_and_after_update,
        return_pooling_indices,
        pool_in_ceil_mode,
    ],
)
def test_fusion_preserves_results_and_side_effects(triton_device, function):
    tensors = [torch.randn(2, 5, 5, 7, device=triton_device), torch.randn(5, 5, 3, 3, device=triton_device)]
    tensors = [tensor.to(memory_format=torch.channels_last) for tensor in tensors]
    eager_tensors = [tensor.clone() for tensor in tensors]
    execution = ExecutionConfig(rewrites=Rewrite.FUSE_KERNELS, trace=True)
    with disable_tf32(), use_selector(select_most_fused):
        results = build_program(lambda: function(*tensors), execution, tensors, triton_device)()
        expected = function(*eager_tensors)
    torch.testing.assert_close([*results, *tensors], [*expected, *eager_tensors], atol=2e-5, rtol=1e-5)
