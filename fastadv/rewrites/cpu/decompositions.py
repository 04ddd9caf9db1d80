"""Selects replacements for oneDNN's convolutions. They apply below autograd, so they need no derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fastadv.compiler.execution_config import Rewrite
from fastadv.rewrites.cpu import conv_backward, winograd
from fastadv.rewrites.geometry import MAX_STEM_CHANNELS, Pair, to_pair

aten = torch.ops.aten
_MAX_PATCH_ELEMENTS = 2**22
"""Over the batch. Beyond the cache, the matrix product is no faster than oneDNN."""
_MAX_IM2COL_OUTPUT_WIDTH = 4
"""oneDNN blocks its loops over a row's pixels, so it is slow on short rows."""


def _is_regular_cpu_convolution(images: Tensor, dilation: Sequence[int], transposed: bool) -> bool:
    return images.is_cpu and images.dim() == 4 and images.numel() > 0 and not transposed and set(dilation) == {1}


def _is_channels_last(images: Tensor) -> bool:
    return images.is_contiguous(memory_format=torch.channels_last)


def _is_dense_fp32(images: Tensor, groups: int) -> bool:
    return groups == 1 and images.dtype == torch.float32 and _is_channels_last(images)


def _decompose_convolution(
    rewrites: Rewrite, images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if Rewrite.WINOGRAD not in rewrites or not _is_regular_cpu_convolution(images, dilation, transposed):
        return NotImplemented
    if _is_dense_fp32(images, groups) and set(stride) == {1} and winograd.is_faster(images, weight, padding):
        return winograd.convolve(images, winograd.transform_weight(weight), bias, list(to_pair(padding)))
    return NotImplemented


def _patches_fit_cache(gradient: Tensor, weight: Tensor) -> bool:
    return gradient.numel() // len(weight) * weight.shape[1:].numel() <= _MAX_PATCH_ELEMENTS


def _replace_both_gradients(
    rewrites: Rewrite, gradient: Tensor, images: Tensor, weight: Tensor, stride: Pair, padding: Pair, mask: list[bool]
) -> tuple[Tensor | None, Tensor | None] | None:
    """Return the input's and the weight's gradient of a dense fp32 convolution, or None to leave them to oneDNN."""
    suits_winograd = stride == (1, 1) and winograd.is_faster(images, weight, padding, needs_weight_gradient=mask[1])
    if Rewrite.WINOGRAD in rewrites and suits_winograd:
        transformed_weight = winograd.transform_weight(weight)
        gradients = winograd.compute_gradients(gradient, images, transformed_weight, list(padding), mask)
        return gradients[0] if mask[0] else None, gradients[1] if mask[1] else None
    has_short_rows = stride[1] > 1 and gradient.shape[3] <= _MAX_IM2COL_OUTPUT_WIDTH
    if Rewrite.IM2COL_BACKWARD not in rewrites or not (has_short_rows and _patches_fit_cache(gradient, weight)):
        return None
    input_gradient = None
    weight_gradient = None
    if mask[0]:
        size = list(images.shape[2:])
        input_gradient = conv_backward.compute_im2col_input_gradient(gradient, size, weight, stride, padding)
    if mask[1]:
        weight_gradient = conv_backward.compute_im2col_weight_gradient(gradient, images, weight, stride, padding)
    return input_gradient, weight_gradient


def _replace_input_gradient(
    rewrites: Rewrite, gradient: Tensor, images: Tensor, weight: Tensor, stride: Pair, padding: Pair, groups: int
) -> Tensor | None:
    size = images.shape[2:]
    is_stem = groups == 1 and images.shape[1] <= MAX_STEM_CHANNELS and weight.dtype == torch.float32
    if Rewrite.IM2COL_BACKWARD in rewrites and is_stem and _patches_fit_cache(gradient, weight):
        return conv_backward.compute_stem_input_gradient(gradient, size, weight, stride, padding)
    is_strided_depthwise = groups == images.shape[1] == len(weight) and stride[0] == stride[1] > 1
    is_slow_depthwise = is_strided_depthwise and _is_channels_last(images) and weight.dtype == torch.bfloat16
    if Rewrite.DEPTHWISE_BACKWARD in rewrites and is_slow_depthwise:
        return conv_backward.compute_depthwise_input_gradient(gradient, size, weight, stride[0], padding)
    return None


def _decompose_convolution_backward(
    rewrites: Rewrite, gradient: Tensor, images: Tensor, weight: Tensor, *options: Any
) -> Any:
    _, stride, padding, dilation, transposed, _, groups, output_mask = options
    if not _is_regular_cpu_convolution(images, dilation, transposed):
        return NotImplemented
    operands = gradient, images, weight, to_pair(stride), to_pair(padding)
    is_dense = _is_dense_fp32(images, groups) and images.shape[1] > MAX_STEM_CHANNELS
    if is_dense and (gradients := _replace_both_gradients(rewrites, *operands, output_mask[:2])):
        return *gradients, gradient.sum((0, 2, 3)) if output_mask[2] else None
    input_gradient = _replace_input_gradient(rewrites, *operands, groups) if output_mask[0] else None
    if input_gradient is None:
        return NotImplemented
    if not any(output_mask[1:]):
        return input_gradient, None, None
    parameter_mask = [False, *output_mask[1:]]
    _, *parameter_gradients = aten.convolution_backward(gradient, images, weight, *options[:-1], parameter_mask)
    return input_gradient, *parameter_gradients


def get_decompositions(rewrites: Rewrite) -> dict[Any, Callable[..., Any]]:
    """Return a table for `make_fx`. A decomposition that returns NotImplemented keeps its operator."""
    return {
        aten.convolution.default: partial(_decompose_convolution, rewrites),
        aten.convolution_backward.default: partial(_decompose_convolution_backward, rewrites),
    }


class DecompositionMode(TorchDispatchMode):
    """Applies the decompositions to an untraced pass."""

    def __init__(self, rewrites: Rewrite) -> None:
        super().__init__()
        self._decompositions = get_decompositions(rewrites)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._decompositions:
            result = self._decompositions[func](*args)
            if result is not NotImplemented:
                return result
        return func(*args, **(kwargs or {}))
