"""Samples a point uniformly from the Linf ball, clipped to [0, 1]."""

from __future__ import annotations

from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, count_blocks, jit, tl
from fastadv_kernels.layout import allocate_like, compute_nchw_index, count_interleaved_channels, match_strides
from fastadv_kernels.rng import compute_row_state, draw_uniform, sample_uniform


def compute_reference(origin: Tensor, radius: Tensor, key: Tensor, stream: int) -> Tensor:
    noise = draw_uniform(key, stream, len(origin), origin.shape[1:].numel()).view(origin.shape)
    return (origin + radius * (2 * noise - 1)).clamp(0, 1)


@jit
def linf_random_init_kernel(
    out: tl.tensor,
    origin: tl.tensor,
    radius: tl.tensor,
    key: tl.tensor,
    stream: int,
    size: int,
    channels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    offset = tl.program_id(1) * block + tl.arange(0, block)
    noise = sample_uniform(compute_row_state(key, stream, image), compute_nchw_index(offset, size, channels))
    index = image * size + offset
    perturbed = tl.load(origin + index, mask=offset < size) + tl.load(radius) * (2 * noise - 1)
    tl.store(out + index, tl.minimum(tl.maximum(perturbed, 0.0), 1.0), mask=offset < size)


def launch_kernel(origin: Tensor, radius: Tensor, key: Tensor, stream: int) -> Tensor:
    out = allocate_like(origin)
    size = origin.shape[1:].numel()
    linf_random_init_kernel[len(out), count_blocks(size)](
        out,
        match_strides(out, origin),
        radius,
        key,
        stream,
        size,
        count_interleaved_channels(out),
        BLOCK_SIZE,
        **LAUNCH_OPTIONS,
    )
    return out


linf_random_init = Kernel("linf_random_init", compute_reference, launch_kernel, allocate_like)
