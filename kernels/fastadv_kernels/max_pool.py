"""NHWC max pooling with an epilogue, and its gradient. An index is one byte: the maximum's offset in its window."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, count_blocks, jit, tl
from fastadv_kernels.epilogue import allocate_outputs, compute_epilogue, pack_epilogue, store_epilogue
from fastadv_kernels.layout import allocate_nhwc, to_nhwc


def _compute_window_origins(indices: Tensor, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    ys, xs = (torch.arange(size, device=indices.device) * stride - padding for size in indices.shape[2:])
    return ys[:, None], xs


def compute_reference(
    images: Tensor,
    window: int,
    stride: int,
    padding: int,
    output_size: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    """The outputs of the epilogue, and the indices. `output_size` distinguishes ceil mode from floor mode."""
    pooled = functional.max_pool2d_with_indices(images, [window], [stride], [padding], ceil_mode=True)
    values, indices = (tensor[..., : output_size[0], : output_size[1]] for tensor in pooled)
    ys, xs = _compute_window_origins(indices, stride, padding)
    indices = (indices // images.shape[3] - ys) * window + indices % images.shape[3] - xs
    return [*compute_epilogue(values, bias, addend, mask, saved, activation, keep_sum), to_nhwc(indices.byte())]


def compute_backward_reference(
    gradient: Tensor, indices: Tensor, window: int, stride: int, padding: int, input_shape: list[int]
) -> list[Tensor]:
    ys, xs = _compute_window_origins(indices, stride, padding)
    flat_indices = (ys + indices // window) * input_shape[3] + xs + indices % window
    result = torch.zeros(input_shape, device=gradient.device)
    result.flatten(2).scatter_add_(2, flat_indices.flatten(2), gradient.float().flatten(2))
    return [to_nhwc(result.to(gradient.dtype))]


@jit
def max_pool_kernel(
    source: tl.tensor,
    indices_out: tl.tensor,
    size: int,
    channel_count: tl.constexpr,
    in_height: tl.constexpr,
    in_width: tl.constexpr,
    out_height: tl.constexpr,
    out_width: tl.constexpr,
    window: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    block: tl.constexpr,
    out: tl.tensor,
    sum_out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    mask: tl.tensor,
    saved: tl.tensor,
    activation: tl.constexpr,
) -> None:
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    in_bounds = offsets < size
    channels = offsets % channel_count
    pixels = offsets // channel_count
    samples = pixels // (out_height * out_width)
    maximum = tl.zeros([block], tl.float32)
    argmax = tl.full([block], -1, tl.int32)
    for index in tl.static_range(window * window):
        ys = pixels // out_width % out_height * stride - padding + index // window
        xs = pixels % out_width * stride - padding + index % window
        in_image = in_bounds & (ys >= 0) & (ys < in_height) & (xs >= 0) & (xs < in_width)
        pointers = source + ((samples * in_height + ys) * in_width + xs) * channel_count + channels
        values = tl.load(pointers, mask=in_image, other=0.0).to(tl.float32)
        is_larger = in_image & ((values > maximum) | (values != values) | (argmax < 0))
        maximum = tl.where(is_larger, values, maximum)
        argmax = tl.where(is_larger, index, argmax)
    tl.store(indices_out + offsets, argmax.to(tl.uint8), mask=in_bounds)
    store_epilogue(
        maximum, offsets, in_bounds, samples, channels, channel_count,
        out, sum_out, bias, addend, mask, saved, activation,
    )  # fmt: skip


@jit
def max_pool_backward_kernel(
    out: tl.tensor,
    gradient: tl.tensor,
    indices: tl.tensor,
    size: int,
    channel_count: tl.constexpr,
    in_height: tl.constexpr,
    in_width: tl.constexpr,
    out_height: tl.constexpr,
    out_width: tl.constexpr,
    window: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each input pixel gathers from the windows that contain it, so there are no atomics and no zero fill."""
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    pixels = offsets // channel_count
    samples = pixels // (in_height * in_width)
    ys = pixels // in_width % in_height + padding
    xs = pixels % in_width + padding
    overlap: tl.constexpr = (window + stride - 1) // stride
    total = tl.zeros([block], tl.float32)
    for index in tl.static_range(overlap * overlap):
        out_ys = ys // stride - index // overlap
        out_xs = xs // stride - index % overlap
        local_ys = ys - out_ys * stride
        local_xs = xs - out_xs * stride
        in_output = (out_ys >= 0) & (out_ys < out_height) & (out_xs >= 0) & (out_xs < out_width)
        in_window = (offsets < size) & in_output & (local_ys < window) & (local_xs < window)
        source = ((samples * out_height + out_ys) * out_width + out_xs) * channel_count + offsets % channel_count
        argmax = tl.load(indices + source, mask=in_window, other=0).to(tl.int32)
        values = tl.load(gradient + source, mask=in_window, other=0.0).to(tl.float32)
        total += tl.where(argmax == local_ys * window + local_xs, values, 0.0)
    tl.store(out + offsets, total, mask=offsets < size)


def _allocate(
    images: Tensor, window: int, stride: int, padding: int, output_size: list[int], *rest: Any
) -> list[Tensor]:
    shape = [*images.shape[:2], *output_size]
    return [*allocate_outputs(images, shape, keep_sum=rest[-1]), allocate_nhwc(images, shape, torch.uint8)]


def launch_kernel(
    images: Tensor,
    window: int,
    stride: int,
    padding: int,
    output_size: list[int],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    *outputs, indices = _allocate(images, window, stride, padding, output_size, keep_sum)
    geometry = *images.shape[1:], *output_size, window, stride, padding
    operands = pack_epilogue(outputs, bias, addend, mask, saved, activation)
    size = indices.numel()
    max_pool_kernel[(count_blocks(size),)](to_nhwc(images), indices, size, *geometry, BLOCK_SIZE, **operands)
    return [*outputs, indices]


def _allocate_backward(gradient: Tensor, *arguments: Any) -> list[Tensor]:
    return [allocate_nhwc(gradient, arguments[-1])]


def launch_backward_kernel(
    gradient: Tensor, indices: Tensor, window: int, stride: int, padding: int, input_shape: list[int]
) -> list[Tensor]:
    out = allocate_nhwc(gradient, input_shape)
    geometry = *input_shape[1:], *gradient.shape[2:], window, stride, padding
    max_pool_backward_kernel[(count_blocks(out.numel()),)](
        out, to_nhwc(gradient), to_nhwc(indices), out.numel(), *geometry, BLOCK_SIZE, **LAUNCH_OPTIONS
    )
    return [out]


max_pool = Kernel("max_pool", compute_reference, launch_kernel, _allocate)
max_pool_backward = Kernel("max_pool_backward", compute_backward_reference, launch_backward_kernel, _allocate_backward)
