"""The input gradient of a convolution with few input channels, optionally followed by the Linf step.

With one column per channel, a matrix product would be mostly padding. Here a row is a square cell of pixels, and a
column is (pixel in the cell, channel), so neighbouring pixels share each load of the gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.grad import conv2d_input

from fastadv_kernels.dispatch import LAUNCH_OPTIONS, Kernel, count_blocks, jit, round_up_to_power_of_two, tl
from fastadv_kernels.implicit_gemm import Tile, load_patches, multiply_accumulate, split_reduction_index
from fastadv_kernels.layout import allocate_like, allocate_nhwc, get_sample_stride, match_strides, to_nhwc
from fastadv_kernels.linf_step import apply_linf_step
from fastadv_kernels.linf_step import compute_reference as compute_linf_step

MAX_CHANNELS = 4
MAX_STRIDE = 4


def list_stem_tiles(element_size: int) -> list[Tile]:
    """`block_columns` is a minimum: one block holds all the columns."""
    if element_size == 4:
        return [Tile(64, 16, 16, 4, 2)]
    return [Tile(64, 16, 128, 4, 3), Tile(128, 16, 64, 4, 3)]


def compute_reference(
    gradient: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    input_shape: list[int],
    tile: list[int],
    divisor: Tensor | None,
    step_operands: list[Tensor],
) -> list[Tensor]:
    """`divisor` has one value, or one per channel. `step_operands` is empty, or (current, origin, step, radius)."""
    values = conv2d_input(input_shape, weight.float(), gradient.float(), stride, padding)
    if divisor is not None:
        values = values / divisor.reshape(-1, 1, 1)
    if not step_operands:
        return [to_nhwc(values.to(gradient.dtype))]
    current, *operands = step_operands
    return [compute_linf_step(current, values, *operands)]


@jit
def stem_gradient_kernel(
    out: tl.tensor,
    gradient: tl.tensor,
    weight: tl.tensor,
    divisor: tl.tensor,
    current: tl.tensor,
    origin: tl.tensor,
    step: tl.tensor,
    radius: tl.tensor,
    step_stride: tl.constexpr,
    radius_stride: tl.constexpr,
    row_count: int,
    in_channels: tl.constexpr,
    in_height: tl.constexpr,
    in_width: tl.constexpr,
    channel_stride: tl.constexpr,
    y_stride: tl.constexpr,
    x_stride: tl.constexpr,
    out_channels: tl.constexpr,
    out_height: tl.constexpr,
    out_width: tl.constexpr,
    kernel_height: tl.constexpr,
    kernel_width: tl.constexpr,
    stride: tl.constexpr,
    padding_y: tl.constexpr,
    padding_x: tl.constexpr,
    divisor_stride: tl.constexpr,
    cell: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_reduction: tl.constexpr,
) -> None:
    cell_rows: tl.constexpr = (in_height + cell - 1) // cell
    cell_columns: tl.constexpr = (in_width + cell - 1) // cell
    # The window of gradient pixels that a cell depends on starts `halo` pixels before the cell.
    halo_y: tl.constexpr = (kernel_height - 1 - padding_y) // stride
    halo_x: tl.constexpr = (kernel_width - 1 - padding_x) // stride
    window_height: tl.constexpr = (cell - 1 + padding_y) // stride + halo_y + 1
    window_width: tl.constexpr = (cell - 1 + padding_x) // stride + halo_x + 1
    rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    samples = rows // (cell_rows * cell_columns)
    cell_ys = rows // cell_columns % cell_rows
    cell_xs = rows % cell_columns
    columns = tl.arange(0, block_columns)[None, :]
    local_ys = columns // (cell * in_channels)
    local_xs = columns // in_channels % cell
    colors = columns % in_channels

    accumulator = tl.zeros([block_rows, block_columns], tl.float32)
    for start in range(0, window_height * window_width * out_channels, block_reduction):
        taps, channels = split_reduction_index(start, out_channels, block_reduction)
        y_offsets = taps // window_width - halo_y
        x_offsets = taps % window_width - halo_x
        in_reduction = taps < window_height * window_width
        patches = load_patches(
            gradient, samples, cell_ys * (cell // stride), cell_xs * (cell // stride), y_offsets, x_offsets, channels,
            (rows < row_count)[:, None] & in_reduction[None, :], out_height, out_width, out_channels,
        )  # fmt: skip
        taps_y = local_ys + padding_y - stride * y_offsets[:, None]
        taps_x = local_xs + padding_x - stride * x_offsets[:, None]
        in_kernel = (taps_y >= 0) & (taps_y < kernel_height) & (taps_x >= 0) & (taps_x < kernel_width)
        weight_offsets = ((channels[:, None] * kernel_height + taps_y) * kernel_width + taps_x) * in_channels + colors
        weights = tl.load(weight + weight_offsets, mask=in_kernel & in_reduction[:, None], other=0.0)
        accumulator = multiply_accumulate(patches, weights, accumulator)

    ys = cell_ys[:, None] * cell + local_ys
    xs = cell_xs[:, None] * cell + local_xs
    in_batch = (rows < row_count)[:, None]
    in_bounds = in_batch & (local_ys < cell) & (ys < in_height) & (xs < in_width)
    offsets = samples[:, None] * (in_channels * in_height * in_width)
    offsets += colors * channel_stride + ys * y_stride + xs * x_stride
    if divisor is not None:
        accumulator /= tl.load(divisor + colors * divisor_stride)
    if current is not None:
        accumulator = apply_linf_step(
            tl.load(current + offsets, mask=in_bounds),
            accumulator,
            tl.load(origin + offsets, mask=in_bounds),
            tl.load(step + samples[:, None] * step_stride, mask=in_batch),
            tl.load(radius + samples[:, None] * radius_stride, mask=in_batch),
        )
    tl.store(out + offsets, accumulator, mask=in_bounds)


def _allocate(
    gradient: Tensor, weight: Tensor, stride: int, padding: list[int], input_shape: list[int], *rest: Any
) -> list[Tensor]:
    if step_operands := rest[-1]:
        return [allocate_like(step_operands[0])]
    return [allocate_nhwc(gradient, input_shape)]


def launch_kernel(
    gradient: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    input_shape: list[int],
    tile: list[int],
    divisor: Tensor | None,
    step_operands: list[Tensor],
) -> list[Tensor]:
    (out,) = _allocate(gradient, weight, stride, padding, input_shape, step_operands)
    sample_count, channel_count, height, width = input_shape
    cell = stride * count_blocks(4 if channel_count == 1 else 2, stride)
    config = Tile(*tile)
    column_count = round_up_to_power_of_two(cell * cell * channel_count)
    config = config._replace(block_columns=max(config.block_columns, column_count))
    step_arguments: list[Any] = [None, None, None, None, 0, 0]
    if step_operands:
        current, origin, step, radius = step_operands
        images = match_strides(out, current), match_strides(out, origin)
        step_arguments = [*images, step, radius, get_sample_stride(step), get_sample_stride(radius)]
    row_count = sample_count * count_blocks(height, cell) * count_blocks(width, cell)
    stem_gradient_kernel[(count_blocks(row_count, config.block_rows),)](
        out,
        to_nhwc(gradient),
        to_nhwc(weight),
        None if divisor is None else divisor.contiguous(),
        *step_arguments,
        row_count,
        *input_shape[1:],
        *out.stride()[1:],
        *gradient.shape[1:],
        *weight.shape[2:],
        stride,
        *padding,
        int(divisor is not None and divisor.numel() > 1),
        cell,
        **config._asdict(),
        **LAUNCH_OPTIONS,
    )
    return [out]


stem_gradient = Kernel("stem_gradient", compute_reference, launch_kernel, _allocate)
