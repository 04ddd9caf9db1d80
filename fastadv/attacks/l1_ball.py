"""Steps and the exact projection for the intersection of an L1 ball with [0, 1] (Croce and Hein, 2021).

Each solves for one threshold per sample by bisection, which has fixed shapes and needs no sort.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastadv_kernels.layout import broadcast_per_sample

_BISECTION_STEPS = 22
"""The last interval is two ulps of its initial upper end, in fp32."""


def _sum_per_sample(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def _solve_threshold(compute_amounts: Callable[[Tensor], Tensor], magnitudes: Tensor, total: Tensor) -> Tensor:
    """Return `compute_amounts(threshold)` at the smallest threshold >= 0 where it sums to at most `total`.

    The amounts must not increase with the threshold, and must be zero at the maximum of `magnitudes`.
    """
    total = broadcast_per_sample(total)
    upper = magnitudes.amax((1, 2, 3), keepdim=True)
    lower = torch.zeros_like(upper)
    for _ in range(_BISECTION_STEPS):
        middle = (lower + upper) / 2
        exceeds_total = _sum_per_sample(compute_amounts(middle)) > total
        lower = torch.where(exceeds_total, middle, lower)
        upper = torch.where(exceeds_total, upper, middle)
    # Interpolating between the interval's ends makes the sum exact, and splits the remainder among ties.
    amounts = compute_amounts(upper)
    increments = compute_amounts(lower) - amounts
    fraction = (total - _sum_per_sample(amounts)) / _sum_per_sample(increments).clamp(min=1e-30)
    return amounts + fraction.clamp(0, 1) * increments


def compute_headroom(images: Tensor, direction: Tensor) -> Tensor:
    """Return how far each value can move along the sign of `direction` within [0, 1]."""
    return torch.where(direction > 0, 1 - images, images)


def allocate_greedily(priorities: Tensor, capacities: Tensor, total: Tensor) -> Tensor:
    """Distribute `total` over the entries with a positive priority, highest first, each up to its capacity."""
    return _solve_threshold(lambda threshold: capacities * (priorities > threshold), priorities, total)


def project_l1(point: Tensor, origin: Tensor, radius: Tensor) -> Tensor:
    """Return the nearest point in Euclidean distance that is in [0, 1] and within L1 distance `radius` of `origin`."""
    perturbation = point - origin
    magnitudes = perturbation.abs()
    headroom = compute_headroom(origin, perturbation)
    shrunk = _solve_threshold(lambda threshold: (magnitudes - threshold).relu().minimum(headroom), magnitudes, radius)
    return (origin + perturbation.sign() * shrunk).clamp(0, 1)


def compute_steepest_ascent(images: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
    """Return the change of L1 norm up to `length` that maximizes the product with `gradient` within [0, 1]."""
    headroom = compute_headroom(images, gradient)
    return gradient.sign() * allocate_greedily(gradient.abs() * (headroom > 0), headroom, length)


def l1_step(current: Tensor, gradient: Tensor, origin: Tensor, step: Tensor, radius: Tensor) -> Tensor:
    """`step` and `radius` are scalars or hold one value per sample. Non-finite gradient entries count as zero."""
    ascent = compute_steepest_ascent(current, gradient.float().nan_to_num(0, 0, 0), step)
    return project_l1(current + ascent, origin, radius)
