"""An NHWC convolution with its epilogue, and optionally with 2 x 2 max pooling before that epilogue."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastadv_kernels.dispatch import Kernel, count_blocks, jit, tl
from fastadv_kernels.epilogue import allocate_outputs, compute_epilogue, pack_epilogue, store_epilogue
from fastadv_kernels.implicit_gemm import Tile, load_patches, multiply_accumulate, split_reduction_index
from fastadv_kernels.layout import allocate_nhwc, to_nhwc
from fastadv_kernels.max_pool import max_pool
from fastadv_kernels.quantize import round_to_fp8


def compute_reference(
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    pool: bool,
    tile: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    """The outputs of the epilogue and, with `pool`, the uint8 index of each maximum in its window."""
    values = torch.conv2d(images.float(), weight.float(), None, stride, padding)
    operands = bias, addend, mask, saved, activation, keep_sum
    if not pool:
        return [tensor.to(images.dtype) for tensor in compute_epilogue(values, *operands)]
    *outputs, indices = max_pool.reference(values, 2, 2, 0, [size // 2 for size in values.shape[2:]], *operands)
    return [*(tensor.to(images.dtype) for tensor in outputs), indices]


@jit
def convolution_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    indices_out: tl.tensor,
    pixel_count: int,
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
    pool_size: tl.constexpr,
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
    """The last three arguments are for FP8 operands: see `fp8_convolution`."""
    window: tl.constexpr = pool_size * pool_size
    reduction_size: tl.constexpr = kernel_height * kernel_width * in_channels
    column_blocks: tl.constexpr = (out_channels + block_columns - 1) // block_columns
    row_block = tl.program_id(0) // column_blocks
    columns = tl.program_id(0) % column_blocks * block_columns + tl.arange(0, block_columns)
    # The rows of one pooling window are consecutive.
    rows = row_block * block_rows + tl.arange(0, block_rows)
    pixels = rows // window
    samples = pixels // (out_height * out_width)
    ys = (pixels // out_width % out_height * pool_size + rows % window // pool_size) * stride - padding_y
    xs = (pixels % out_width * pool_size + rows % pool_size) * stride - padding_x

    accumulator = tl.zeros([block_rows, block_columns], tl.float32)
    for start in range(0, reduction_size, block_reduction):
        taps, channels = split_reduction_index(start, in_channels, block_reduction)
        indices = start + tl.arange(0, block_reduction)
        in_reduction = indices < reduction_size
        patches = load_patches(
            source, samples, ys, xs, taps // kernel_width, taps % kernel_width, channels,
            (pixels < pixel_count)[:, None] & in_reduction[None, :], in_height, in_width, in_channels,
        )  # fmt: skip
        weights = tl.load(
            weight + columns[None, :] * reduction_size + indices[:, None],
            mask=in_reduction[:, None] & (columns < out_channels)[None, :],
            other=0.0,
        )
        accumulator = multiply_accumulate(patches, weights, accumulator)

    out_pixels = (row_block * (block_rows // window) + tl.arange(0, block_rows // window))[:, None]
    offsets = out_pixels * out_channels + columns[None, :]
    in_bounds = (out_pixels < pixel_count) & (columns < out_channels)[None, :]
    if pool_size > 1:
        windows = tl.reshape(accumulator, [block_rows // window, window, block_columns])
        # NaN is the maximum of its window, as in PyTorch.
        argmax = tl.argmax(tl.where(windows != windows, float("inf"), windows), 1)
        is_maximum = tl.arange(0, window)[None, :, None] == argmax[:, None, :]
        values = tl.sum(tl.where(is_maximum, windows, 0.0), 1)
        tl.store(indices_out + offsets, argmax.to(tl.uint8), mask=in_bounds)
    else:
        values = accumulator
    out_samples = out_pixels // (out_height * out_width)
    if fp8_out is not None:
        scales = tl.load(sample_scales + out_samples, mask=out_pixels < pixel_count, other=1.0)
        values = values * tl.load(column_scales + columns, mask=columns < out_channels, other=0.0)[None, :] * scales
    values = store_epilogue(
        values, offsets, in_bounds, out_samples, columns[None, :], out_channels,
        out, sum_out, bias, addend, mask, saved, activation,
    )  # fmt: skip
    if fp8_out is not None:
        tl.store(fp8_out + offsets, round_to_fp8(values * (1 / scales)), mask=in_bounds)


def run_convolution_kernel(
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    tile: Tile,
    operands: dict[str, Any],
    indices_out: Tensor | None = None,
) -> None:
    """`operands` are the kernel's arguments from `out` on. `indices_out` enables the pooling."""
    pool_size = 1 if indices_out is None else 2
    pixel_count = operands["out"].numel() // len(weight)
    row_blocks = count_blocks(pixel_count * pool_size**2, tile.block_rows)
    convolution_kernel[(row_blocks * count_blocks(len(weight), tile.block_columns),)](
        to_nhwc(images),
        to_nhwc(weight),
        indices_out,
        pixel_count,
        *images.shape[1:],
        *operands["out"].shape[1:],
        *weight.shape[2:],
        stride,
        *padding,
        pool_size,
        **tile._asdict(),
        **operands,
    )


def _allocate(images: Tensor, weight: Tensor, stride: int, padding: list[int], pool: bool, *rest: Any) -> list[Tensor]:
    sizes = [(images.shape[2 + axis] + 2 * padding[axis] - weight.shape[2 + axis]) // stride + 1 for axis in (0, 1)]
    shape = [len(images), len(weight), *(size // 2 if pool else size for size in sizes)]
    outputs = allocate_outputs(images, shape, keep_sum=rest[-1])
    if pool:
        outputs.append(allocate_nhwc(images, shape, torch.uint8))
    return outputs


def launch_kernel(
    images: Tensor,
    weight: Tensor,
    stride: int,
    padding: list[int],
    pool: bool,
    tile: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    outputs = _allocate(images, weight, stride, padding, pool, keep_sum)
    operands = pack_epilogue(outputs[: 1 + keep_sum], bias, addend, mask, saved, activation)
    run_convolution_kernel(images, weight, stride, padding, Tile(*tile), operands, outputs[-1] if pool else None)
    return outputs


convolution = Kernel("convolution", compute_reference, launch_kernel, _allocate)
