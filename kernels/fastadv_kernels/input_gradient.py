"""The input gradient of an NHWC convolution, with its epilogue. It reads the weights of the forward pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.grad import conv2d_input

from fastadv_kernels.dispatch import Kernel, count_blocks, jit, tl
from fastadv_kernels.epilogue import allocate_outputs, compute_epilogue, pack_epilogue, store_epilogue
from fastadv_kernels.implicit_gemm import Tile, load_patches, multiply_accumulate, split_reduction_index
from fastadv_kernels.layout import to_nhwc
from fastadv_kernels.quantize import round_to_fp8


def compute_reference(
    gradient: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    input_shape: list[int],
    tile: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    values = conv2d_input(input_shape, weight.float(), gradient.float(), stride, padding)
    outputs = compute_epilogue(values, bias, addend, mask, saved, activation, keep_sum)
    return [tensor.to(gradient.dtype) for tensor in outputs]


@jit
def _accumulate_phase(
    accumulator: tl.tensor,
    gradient: tl.tensor,
    weight: tl.tensor,
    samples: tl.tensor,
    ys: tl.tensor,
    xs: tl.tensor,
    in_rows: tl.tensor,
    columns: tl.tensor,
    padded_phase_y: tl.constexpr,
    padded_phase_x: tl.constexpr,
    stride: tl.constexpr,
    kernel_height: tl.constexpr,
    kernel_width: tl.constexpr,
    in_channels: tl.constexpr,
    out_channels: tl.constexpr,
    out_height: tl.constexpr,
    out_width: tl.constexpr,
    block_reduction: tl.constexpr,
    is_weight_transposed: tl.constexpr,
) -> tl.tensor:
    first_tap_y: tl.constexpr = padded_phase_y % stride
    first_tap_x: tl.constexpr = padded_phase_x % stride
    tap_count_x: tl.constexpr = (kernel_width - first_tap_x + stride - 1) // stride
    tap_count: tl.constexpr = (kernel_height - first_tap_y + stride - 1) // stride * tap_count_x
    if tap_count > 0:
        for start in range(0, tap_count * out_channels, block_reduction):
            taps, channels = split_reduction_index(start, out_channels, block_reduction)
            taps_y = taps // tap_count_x
            taps_x = taps % tap_count_x
            in_reduction = taps < tap_count
            patches = load_patches(
                gradient, samples, ys, xs, padded_phase_y // stride - taps_y, padded_phase_x // stride - taps_x,
                channels, in_rows[:, None] & in_reduction[None, :], out_height, out_width, out_channels,
            )  # fmt: skip
            weight_taps = (first_tap_y + taps_y * stride) * kernel_width + first_tap_x + taps_x * stride
            if is_weight_transposed:  # FP8 tensor cores need the reduction axis innermost in both operands.
                weight_rows = weight_taps * out_channels + channels
                weight_columns = columns * (kernel_height * kernel_width * out_channels)
            else:
                weight_rows = (channels * (kernel_height * kernel_width) + weight_taps) * in_channels
                weight_columns = columns
            weights = tl.load(
                weight + weight_rows[:, None] + weight_columns[None, :],
                mask=in_reduction[:, None] & (columns < in_channels)[None, :],
                other=0.0,
            )
            accumulator = multiply_accumulate(patches, weights, accumulator)
    return accumulator


@jit
def input_gradient_kernel(
    gradient: tl.tensor,
    weight: tl.tensor,
    row_count: int,
    in_channels: tl.constexpr,
    in_height: tl.constexpr,
    in_width: tl.constexpr,
    out_channels: tl.constexpr,
    out_height: tl.constexpr,
    out_width: tl.constexpr,
    kernel_height: tl.constexpr,
    kernel_width: tl.constexpr,
    stride: tl.constexpr,
    padding_y: tl.constexpr,
    padding_x: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_reduction: tl.constexpr,
    out: tl.tensor,
    sum_out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    mask: tl.tensor,
    saved: tl.tensor,
    activation: tl.constexpr,
    sample_scales: tl.tensor = None,
    column_scales: tl.tensor = None,
    fp8_out: tl.tensor = None,
) -> None:
    """A program computes pixels of one phase (coordinates modulo `stride`), which all use the same subset of taps.

    The last three arguments are for FP8 operands: see `fp8_convolution`.
    """
    phase_height: tl.constexpr = (in_height + stride - 1) // stride
    phase_width: tl.constexpr = (in_width + stride - 1) // stride
    column_blocks: tl.constexpr = (in_channels + block_columns - 1) // block_columns
    phase_y = tl.program_id(0) // stride % stride
    phase_x = tl.program_id(0) % stride
    tile_index = tl.program_id(0) // (stride * stride)
    rows = tile_index // column_blocks * block_rows + tl.arange(0, block_rows)
    columns = tile_index % column_blocks * block_columns + tl.arange(0, block_columns)
    samples = rows // (phase_height * phase_width)
    ys = rows // phase_width % phase_height
    xs = rows % phase_width

    accumulator = tl.zeros([block_rows, block_columns], tl.float32)
    # One loop for each phase makes its tap count a constant.
    for phase in tl.static_range(stride * stride):
        if phase_y * stride + phase_x == phase:
            accumulator = _accumulate_phase(
                accumulator, gradient, weight, samples, ys, xs, rows < row_count, columns,
                phase // stride + padding_y, phase % stride + padding_x, stride, kernel_height, kernel_width,
                in_channels, out_channels, out_height, out_width, block_reduction, fp8_out is not None,
            )  # fmt: skip

    ys = ys * stride + phase_y
    xs = xs * stride + phase_x
    offsets = (((samples * in_height + ys) * in_width + xs) * in_channels)[:, None] + columns[None, :]
    in_bounds = ((rows < row_count) & (ys < in_height) & (xs < in_width))[:, None] & (columns < in_channels)[None, :]
    if fp8_out is not None:
        scales = tl.load(sample_scales + samples, mask=rows < row_count, other=1.0)[:, None]
        accumulator *= tl.load(column_scales + columns, mask=columns < in_channels, other=0.0)[None, :]
        accumulator *= scales
    values = store_epilogue(
        accumulator, offsets, in_bounds, samples[:, None], columns[None, :], in_channels,
        out, sum_out, bias, addend, mask, saved, activation,
    )  # fmt: skip
    if fp8_out is not None:
        tl.store(fp8_out + offsets, round_to_fp8(values * (1 / scales)), mask=in_bounds)


def run_input_gradient_kernel(
    gradient: Tensor, weight: Tensor, stride: int, padding: list[int], tile: Tile, operands: dict[str, Any]
) -> None:
    """`operands` are the kernel's arguments from `out` on."""
    sample_count, channel_count, height, width = operands["out"].shape
    row_count = sample_count * count_blocks(height, stride) * count_blocks(width, stride)
    tile_count = count_blocks(row_count, tile.block_rows) * count_blocks(channel_count, tile.block_columns)
    input_gradient_kernel[(tile_count * stride**2,)](
        to_nhwc(gradient),
        to_nhwc(weight),
        row_count,
        channel_count,
        height,
        width,
        *gradient.shape[1:],
        *weight.shape[2:],
        stride,
        *padding,
        **tile._asdict(),
        **operands,
    )


def launch_kernel(
    gradient: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    input_shape: list[int],
    tile: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    outputs = allocate_outputs(gradient, input_shape, keep_sum)
    operands = pack_epilogue(outputs, bias, addend, mask, saved, activation)
    run_input_gradient_kernel(gradient, weight, stride, padding, Tile(*tile), operands)
    return outputs


def _allocate(
    gradient: Tensor, weight: Tensor, stride: int, padding: list[int], input_shape: list[int], *rest: Any
) -> list[Tensor]:
    return allocate_outputs(gradient, input_shape, keep_sum=rest[-1])


input_gradient = Kernel("input_gradient", compute_reference, launch_kernel, _allocate)
