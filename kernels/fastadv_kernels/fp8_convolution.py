"""Runs the convolution kernel or the input gradient kernel on FP8 operands. Sums and epilogues stay in fp32."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from fastadv_kernels.convolution import run_convolution_kernel
from fastadv_kernels.dispatch import Kernel
from fastadv_kernels.epilogue import allocate_outputs, compute_epilogue, pack_epilogue
from fastadv_kernels.implicit_gemm import Tile, list_tiles
from fastadv_kernels.input_gradient import run_input_gradient_kernel
from fastadv_kernels.layout import allocate_nhwc, broadcast_per_sample
from fastadv_kernels.quantize import FP8, convert_to_fp8

_MIN_BLOCK_REDUCTION = 32
"""The reduction size of one FP8 tensor core instruction."""


def list_fp8_tiles(column_count: int, channel_count: int) -> list[Tile]:
    """Empty unless the `channel_count` channels of the input and the `column_count` of the output are aligned."""
    if channel_count % _MIN_BLOCK_REDUCTION or column_count % 16:
        return []
    block_reduction = math.gcd(channel_count, 128)
    return [tile._replace(block_reduction=block_reduction) for tile in list_tiles(column_count, channel_count, 1)]


def compute_reference(
    source: Tensor,
    sample_scales: Tensor,
    weight: Tensor,
    column_scales: Tensor,
    stride: int,
    padding: list[int],
    transposed: bool,
    shape: list[int],
    dtype: torch.dtype,
    tile: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    """The epilogue's outputs, of `shape` and `dtype`, and then its result in FP8 with the same `sample_scales`.

    The first four arguments come from `quantize`. `transposed` selects the input gradient, there and here.
    """
    if transposed:
        values = conv2d_input(shape, weight.float().transpose(0, 1), source.float(), stride, padding)
    else:
        values = torch.conv2d(source.float(), weight.float(), None, stride, padding)
    sample_scales = broadcast_per_sample(sample_scales)
    values = values * column_scales.view(-1, 1, 1) * sample_scales
    outputs = compute_epilogue(values, bias, addend, mask, saved, activation, keep_sum)
    return [*(tensor.to(dtype) for tensor in outputs), convert_to_fp8(outputs[0] / sample_scales)]


def _allocate(source: Tensor, *arguments: Any) -> list[Tensor]:
    shape, dtype = arguments[6:8]
    return [*allocate_outputs(source, shape, arguments[-1], dtype), allocate_nhwc(source, shape, FP8)]


def launch_kernel(
    source: Tensor,
    sample_scales: Tensor,
    weight: Tensor,
    column_scales: Tensor,
    stride: int,
    padding: list[int],
    transposed: bool,
    shape: list[int],
    dtype: torch.dtype,
    tile: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    outputs = allocate_outputs(source, shape, keep_sum, dtype)
    fp8_out = allocate_nhwc(source, shape, FP8)
    operands = pack_epilogue(outputs, bias, addend, mask, saved, activation)
    operands |= {"sample_scales": sample_scales, "column_scales": column_scales, "fp8_out": fp8_out}
    operands["maxnreg"] = 255  # Without an explicit limit, ptxas spills on sm_100 to raise occupancy.
    run_kernel = run_input_gradient_kernel if transposed else run_convolution_kernel
    run_kernel(source, weight, stride, padding, Tile(*tile), operands)
    return [*outputs, fp8_out]


fp8_convolution = Kernel("fp8_convolution", compute_reference, launch_kernel, _allocate, register_reference=True)
