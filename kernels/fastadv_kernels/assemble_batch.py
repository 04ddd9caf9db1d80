"""Builds a batch from NHWC images in device memory: gather, pad-crop, flip and scale, written as channels_last."""

from __future__ import annotations

import torch
from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, count_blocks, jit, tl
from fastadv_kernels.rng import compute_row_state, draw_uniform, sample_uniform


def _get_max_value(images: Tensor) -> float:
    return 255.0 if images.dtype == torch.uint8 else 1.0


def compute_reference(images: Tensor, indices: Tensor, key: Tensor, stream: int, padding: int, flip: bool) -> Tensor:
    """`images` is uint8, or floats in [0, 1]. Each image is shifted by up to `padding` pixels, with zero padding."""
    _, height, width, _ = images.shape
    if padding or flip:
        y_noise, x_noise, flip_noise = draw_uniform(key, stream, len(indices), 3).split(1, dim=1)
        ys = torch.arange(height, device=images.device) + (y_noise * (2 * padding + 1)).long() - padding
        xs = torch.arange(width, device=images.device)
        if flip:
            xs = torch.where(flip_noise < 0.5, width - 1 - xs, xs)
        xs = xs + (x_noise * (2 * padding + 1)).long() - padding
        ys = ys[:, :, None]
        xs = xs[:, None, :]
        in_bounds = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        batch = images[indices[:, None, None], ys.clamp(0, height - 1), xs.clamp(0, width - 1)] * in_bounds[..., None]
    else:
        batch = images.index_select(0, indices)
    return (batch.float() / _get_max_value(images)).permute(0, 3, 1, 2)


@jit
def assemble_batch_kernel(
    out: tl.tensor,
    images: tl.tensor,
    indices: tl.tensor,
    key: tl.tensor,
    stream: int,
    height: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    padding: tl.constexpr,
    flip: tl.constexpr,
    max_value: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offset = tl.program_id(1) * block + tl.arange(0, block)
    size = height * width * channels
    state = compute_row_state(key, stream, row)
    y = offset // (width * channels) + (sample_uniform(state, 0) * (2 * padding + 1)).to(tl.int32) - padding
    x = offset // channels % width
    if flip:
        x = tl.where(sample_uniform(state, 2) < 0.5, width - 1 - x, x)
    x += (sample_uniform(state, 1) * (2 * padding + 1)).to(tl.int32) - padding
    in_bounds = (offset < size) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    pointer = images + tl.load(indices + row) * size + (y * width + x) * channels + offset % channels
    pixel = tl.load(pointer, mask=in_bounds, other=0).to(tl.float32)
    # Triton's `/` is approximate, which could map `max_value` to slightly more than 1.
    tl.store(out + row * size + offset, tl.div_rn(pixel, tl.full([block], max_value, tl.float32)), mask=offset < size)


def allocate_output(images: Tensor, indices: Tensor, *_: object) -> Tensor:
    return images.new_empty(len(indices), *images.shape[1:], dtype=torch.float32).permute(0, 3, 1, 2)


def launch_kernel(images: Tensor, indices: Tensor, key: Tensor, stream: int, padding: int, flip: bool) -> Tensor:
    out = allocate_output(images, indices)
    shape = images.shape[1:]
    assemble_batch_kernel[len(out), count_blocks(shape.numel())](
        out,
        images.contiguous(),
        indices.contiguous(),
        key,
        stream,
        *shape,
        padding,
        flip,
        _get_max_value(images),
        BLOCK_SIZE,
        **LAUNCH_OPTIONS,
    )
    return out


assemble_batch = Kernel("assemble_batch", compute_reference, launch_kernel, allocate_output)
