"""A sign-gradient step, projection onto the Linf ball and pixel clipping, in one pass."""

from __future__ import annotations

from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, count_blocks, jit, tl
from fastadv_kernels.layout import allocate_like, broadcast_per_sample, get_sample_stride, match_strides


def compute_reference(current: Tensor, gradient: Tensor, origin: Tensor, step: Tensor, radius: Tensor) -> Tensor:
    """`step` and `radius` are scalars or hold one value per sample. A NaN gradient leaves its pixel unchanged."""
    stepped = current + broadcast_per_sample(step) * gradient.float().sign()
    projected = stepped.clamp(origin - broadcast_per_sample(radius), origin + broadcast_per_sample(radius))
    return projected.clamp(0, 1)


@jit
def apply_linf_step(
    current: tl.tensor, gradient: tl.tensor, origin: tl.tensor, step: tl.tensor, radius: tl.tensor
) -> tl.tensor:
    stepped = current + tl.where(gradient > 0, step, tl.where(gradient < 0, -step, 0.0))
    projected = tl.minimum(tl.maximum(stepped, origin - radius), origin + radius)
    return tl.minimum(tl.maximum(projected, 0.0), 1.0)


@jit
def linf_step_kernel(
    out: tl.tensor,
    current: tl.tensor,
    gradient: tl.tensor,
    origin: tl.tensor,
    step: tl.tensor,
    radius: tl.tensor,
    step_stride: int,
    radius_stride: int,
    size: int,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    offset = tl.program_id(1) * block + tl.arange(0, block)
    in_bounds = offset < size
    index = image * size + offset
    result = apply_linf_step(
        tl.load(current + index, mask=in_bounds),
        tl.load(gradient + index, mask=in_bounds).to(tl.float32),
        tl.load(origin + index, mask=in_bounds),
        tl.load(step + image * step_stride),
        tl.load(radius + image * radius_stride),
    )
    tl.store(out + index, result, mask=in_bounds)


def launch_kernel(current: Tensor, gradient: Tensor, origin: Tensor, step: Tensor, radius: Tensor) -> Tensor:
    out = allocate_like(current)
    size = current.shape[1:].numel()
    batches = [match_strides(out, batch) for batch in (current, gradient, origin)]
    linf_step_kernel[len(out), count_blocks(size)](
        out,
        *batches,
        step,
        radius,
        get_sample_stride(step),
        get_sample_stride(radius),
        size,
        BLOCK_SIZE,
        **LAUNCH_OPTIONS,
    )
    return out


linf_step = Kernel("linf_step", compute_reference, launch_kernel, allocate_like)
