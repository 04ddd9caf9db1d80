"""Samples a point uniformly from the L2 ball, clipped to [0, 1]."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, jit, tl
from fastadv_kernels.layout import allocate_like, compute_nchw_index, count_interleaved_channels, match_strides
from fastadv_kernels.rng import compute_row_state, draw_uniform, sample_uniform


def compute_reference(origin: Tensor, radius: Tensor, key: Tensor, stream: int) -> Tensor:
    size = origin.shape[1:].numel()
    noise = draw_uniform(key, stream, len(origin), 2 * size + 1)
    magnitude, angle, radial_noise = noise.split(size, dim=1)
    normal = (-2 * (1 - magnitude).log()).sqrt() * (math.pi * (angle - 0.5)).sin()
    norm = radius * (1 - radial_noise) ** (1 / size)
    perturbation = normal * (norm / torch.linalg.vector_norm(normal, dim=1, keepdim=True).clamp(min=1e-12))
    return (origin + perturbation.view(origin.shape)).clamp(0, 1)


@jit
def _compute_sine(angle: tl.tensor) -> tl.tensor:
    """Taylor series, exact to fp32 for |angle| <= pi / 2. The range reduction in `tl.sin` spills registers."""
    square = angle * angle
    tail = 1 - square * (1 / 42) * (1 - square * (1 / 72) * (1 - square * (1 / 110)))
    return angle * (1 - square * (1 / 6) * (1 - square * (1 / 20) * tail))


@jit
def _sample_normal(state: tl.tensor, offset: tl.tensor, size: int, channels: int) -> tl.tensor:
    """Box-Muller transform. Recomputing a sample is cheaper than storing it."""
    column = compute_nchw_index(offset, size, channels)
    angle = 3.141592653589793 * (sample_uniform(state, size + column) - 0.5)
    normal = tl.sqrt(-2 * tl.log(1 - sample_uniform(state, column))) * _compute_sine(angle)
    return tl.where(offset < size, normal, 0.0)


@jit
def l2_random_init_kernel(
    out: tl.tensor,
    origin: tl.tensor,
    radius: tl.tensor,
    key: tl.tensor,
    stream: int,
    size: tl.constexpr,
    channels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    state = compute_row_state(key, stream, image)
    lane = tl.arange(0, block)

    squares = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        normal = _sample_normal(state, start + lane, size, channels)
        squares += normal * normal
    norm = tl.load(radius) * tl.exp(tl.log(1 - sample_uniform(state, 2 * size)) / size)
    scale = norm / tl.maximum(tl.sqrt(tl.sum(squares)), 1e-12)

    for start in range(0, size, block):
        offset = start + lane
        index = image * size + offset
        perturbed = tl.load(origin + index, mask=offset < size) + scale * _sample_normal(state, offset, size, channels)
        tl.store(out + index, tl.minimum(tl.maximum(perturbed, 0.0), 1.0), mask=offset < size)


def launch_kernel(origin: Tensor, radius: Tensor, key: Tensor, stream: int) -> Tensor:
    out = allocate_like(origin)
    size = origin.shape[1:].numel()
    l2_random_init_kernel[(len(out),)](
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


l2_random_init = Kernel("l2_random_init", compute_reference, launch_kernel, allocate_like)
