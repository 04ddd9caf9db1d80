"""A normalised-gradient step, projection onto the L2 ball and pixel clipping, in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, jit, tl
from fastadv_kernels.layout import allocate_like, broadcast_per_sample, get_sample_stride, match_strides

_IMAGE_DIMS = (1, 2, 3)


def compute_reference(current: Tensor, gradient: Tensor, origin: Tensor, step: Tensor, radius: Tensor) -> Tensor:
    """`step` and `radius` are scalars or hold one value per sample. Non-finite gradient entries count as zero."""
    finite = gradient.float().nan_to_num(0, 0, 0)
    # Dividing by the largest entry first keeps the squares of a tiny gradient from underflowing.
    direction = finite / finite.abs().amax(_IMAGE_DIMS, keepdim=True).clamp(min=1e-37)
    gradient_norm = torch.linalg.vector_norm(direction, dim=_IMAGE_DIMS, keepdim=True).clamp(min=1e-12)
    step_scale = broadcast_per_sample(step) / gradient_norm
    perturbation = current - origin + step_scale * direction
    distance = torch.linalg.vector_norm(perturbation, dim=_IMAGE_DIMS, keepdim=True).clamp(min=1e-12)
    projection_scale = (broadcast_per_sample(radius) / distance).clamp(max=1)
    return (origin + perturbation * projection_scale).clamp(0, 1)


@jit
def _load_finite_gradient(gradient: tl.tensor, offset: tl.tensor, size: int) -> tl.tensor:
    values = tl.load(gradient + offset, mask=offset < size, other=0.0).to(tl.float32)
    return tl.where(tl.abs(values) < float("inf"), values, 0.0)


@jit
def _load_perturbation(current: tl.tensor, origin: tl.tensor, offset: tl.tensor, size: int) -> tl.tensor:
    in_bounds = offset < size
    return tl.load(current + offset, mask=in_bounds, other=0.0) - tl.load(origin + offset, mask=in_bounds, other=0.0)


@jit
def l2_step_kernel(
    out: tl.tensor,
    current: tl.tensor,
    gradient: tl.tensor,
    origin: tl.tensor,
    step: tl.tensor,
    radius: tl.tensor,
    step_stride: int,
    radius_stride: int,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    out += image * size
    current += image * size
    gradient += image * size
    origin += image * size
    lane = tl.arange(0, block)

    accumulator = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        accumulator = tl.maximum(accumulator, tl.abs(_load_finite_gradient(gradient, start + lane, size)))
    max_magnitude = tl.maximum(tl.max(accumulator), 1e-37)

    accumulator = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        direction = _load_finite_gradient(gradient, start + lane, size) / max_magnitude
        accumulator += direction * direction
    step_scale = tl.load(step + image * step_stride) / tl.maximum(tl.sqrt(tl.sum(accumulator)), 1e-12)

    accumulator = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        direction = _load_finite_gradient(gradient, start + lane, size) / max_magnitude
        perturbation = _load_perturbation(current, origin, start + lane, size) + step_scale * direction
        accumulator += perturbation * perturbation
    distance = tl.maximum(tl.sqrt(tl.sum(accumulator)), 1e-12)
    projection_scale = tl.minimum(tl.load(radius + image * radius_stride) / distance, 1.0)

    for start in range(0, size, block):
        offset = start + lane
        direction = _load_finite_gradient(gradient, offset, size) / max_magnitude
        perturbation = _load_perturbation(current, origin, offset, size) + step_scale * direction
        projected = tl.load(origin + offset, mask=offset < size) + perturbation * projection_scale
        tl.store(out + offset, tl.minimum(tl.maximum(projected, 0.0), 1.0), mask=offset < size)


def launch_kernel(current: Tensor, gradient: Tensor, origin: Tensor, step: Tensor, radius: Tensor) -> Tensor:
    out = allocate_like(current)
    batches = [match_strides(out, batch) for batch in (current, gradient, origin)]
    l2_step_kernel[(len(out),)](
        out,
        *batches,
        step,
        radius,
        get_sample_stride(step),
        get_sample_stride(radius),
        current.shape[1:].numel(),
        BLOCK_SIZE,
        **LAUNCH_OPTIONS,
    )
    return out


l2_step = Kernel("l2_step", compute_reference, launch_kernel, allocate_like)
