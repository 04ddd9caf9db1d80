"""Converts feature maps and weights to FP8 (E4M3), with one scale for each sample or each output channel."""

from __future__ import annotations

import torch
from torch import Tensor

from fastadv_kernels.dispatch import LAUNCH_OPTIONS, Kernel, jit, tl
from fastadv_kernels.layout import allocate_nhwc, to_nhwc

FP8 = torch.float8_e4m3fn
_BLOCK_SIZE = 8192
"""Large, because a single program reads a whole sample."""
_STRIDED_BLOCK_SIZE = 2048


def supports_fp8(compute_capability: tuple[int, int]) -> bool:
    return compute_capability >= (8, 9)


def convert_to_fp8(values: Tensor) -> Tensor:
    return to_nhwc(values.clamp(-448, 448).to(FP8))


def compute_reference(values: Tensor, transposed: bool) -> list[Tensor]:
    """The NHWC FP8 tensor, and the scale of each index of its first axis. `transposed` first swaps axes 0 and 1.

    A scale is the power of two that maps the largest magnitude into [8, 16). That leaves a factor of 28 below FP8's
    maximum, for the later layers that inherit the scale.
    """
    values = (values.transpose(0, 1) if transposed else values).float()
    _, exponents = torch.frexp(values.abs().amax((1, 2, 3)).clamp(min=2.0**-100))
    scales = torch.exp2(exponents - 4.0)
    return [convert_to_fp8(values / scales.view(-1, 1, 1, 1)), scales]


@jit
def _round_down_to_power_of_two(magnitudes: tl.tensor) -> tl.tensor:
    return (magnitudes.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@jit
def round_to_fp8(values: tl.tensor) -> tl.tensor:
    values = tl.clamp(values, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    # Triton's interpreter rounds this conversion wrongly. Adding `offset` in fp32 first leaves 3 mantissa bits.
    offset = _round_down_to_power_of_two(tl.maximum(tl.abs(values), 2.0**-6)) * (1.5 * 2**20)
    return (values + offset - offset).to(tl.float8e4nv)


@jit
def _load_row_block(
    row: tl.tensor, indices: tl.tensor, size: tl.constexpr, channel_count: tl.constexpr, row_count: tl.constexpr
) -> tl.tensor:
    """`row_count` is None unless the rows are the innermost axis in memory."""
    offsets = indices
    if row_count is not None:
        offsets = (indices % channel_count * (size // channel_count) + indices // channel_count) * row_count
    return tl.load(row + offsets, mask=indices < size, other=0.0).to(tl.float32)


@jit
def quantize_kernel(
    source: tl.tensor,
    out: tl.tensor,
    scales_out: tl.tensor,
    size: tl.constexpr,
    channel_count: tl.constexpr,
    transposed_row_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row_index = tl.program_id(0)
    row = source + row_index * (size if transposed_row_count is None else 1)
    magnitudes = tl.full([block], 2.0**-100, tl.float32)
    for start in range(0, size, block):
        values = _load_row_block(row, start + tl.arange(0, block), size, channel_count, transposed_row_count)
        magnitudes = tl.maximum(magnitudes, tl.abs(values))
    scale = _round_down_to_power_of_two(tl.max(magnitudes)) * 0.125
    tl.store(scales_out + row_index, scale)
    for start in range(0, size, block):
        indices = start + tl.arange(0, block)
        values = _load_row_block(row, indices, size, channel_count, transposed_row_count)
        tl.store(out + row_index * size + indices, round_to_fp8(values * (1 / scale)), mask=indices < size)


def _allocate(values: Tensor, transposed: bool) -> list[Tensor]:
    shape = values.transpose(0, 1).shape if transposed else values.shape
    return [allocate_nhwc(values, shape, FP8), values.new_empty(shape[0], dtype=torch.float32)]


def launch_kernel(values: Tensor, transposed: bool) -> list[Tensor]:
    out, scales = _allocate(values, transposed)
    quantize_kernel[(len(out),)](
        to_nhwc(values),
        out,
        scales,
        out.shape[1:].numel(),
        out.shape[1],
        len(out) if transposed else None,
        _STRIDED_BLOCK_SIZE if transposed else _BLOCK_SIZE,
        num_warps=8,
        **LAUNCH_OPTIONS,
    )
    return [out, scales]


quantize = Kernel("quantize", compute_reference, launch_kernel, _allocate, register_reference=True)
