"""Threat models. Each norm has a random initialization and a projected step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fastadv.attacks.l1_ball import l1_step, project_l1
from fastadv.attacks.pixel_mask import PixelMask
from fastadv.errors import require
from fastadv.rng import CounterRng
from fastadv_kernels import l2_random_init, l2_step, linf_random_init, linf_step

Norm = Literal["linf", "l2"]
"""The norms that training supports."""
AttackNorm = Literal["linf", "l2", "l1"]
NORM_ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}
_INIT_KERNELS = {"linf": linf_random_init, "l2": l2_random_init}
_STEP_KERNELS: dict[str, Callable[..., Tensor]] = {"linf": linf_step, "l2": l2_step, "l1": l1_step}
_PIXEL_ROUNDING_ERROR = 2.0**-24


def require_valid_eps(eps: float, norm: str, *, has_mask: bool = False) -> None:
    require(norm in NORM_ORDERS, f"Unknown norm {norm!r}. Use linf, l2 or l1.")
    require(0 <= eps < float("inf"), f"eps is {eps}, but must be zero or more.")
    if norm != "linf":
        return
    hint = f"Did you mean {eps:g}/255?"
    if has_mask:
        require(eps <= 1, f"eps is {eps:g}, but pixels lie in [0, 1], so 1 already allows any patch. {hint}")
    else:
        require(eps < 1, f"eps is {eps:g}, but pixels lie in [0, 1], so that would allow any image. {hint}")


def describe_threat(eps: float, norm: str) -> str:
    if norm != "linf":
        return f"{norm.upper()} eps {eps:.4g}"
    level_count = round(eps * 255)
    is_multiple_of_level = level_count > 0 and abs(eps * 255 - level_count) < 1e-6
    if is_multiple_of_level and round(eps, 2) != eps:
        return f"Linf eps {level_count}/255"
    return f"Linf eps {eps:.4g}"


@dataclass(frozen=True)
class ThreatModel:
    norm: AttackNorm
    eps: Tensor
    rng: CounterRng
    mask: PixelMask | None = None
    """The pixels that may change. None selects all."""

    def random_start(self, images: Tensor, scale: float = 1.0) -> Tensor:
        """Sample from the ball of radius `scale * eps` around each image: uniformly, in Linf and unmasked L2."""
        radius = self.eps * scale
        if self.norm == "l1":
            return replace(self, eps=radius).project(images + self.rng.sample_normal(images), images)
        if self.norm == "l2" and self.mask:
            # Masking a sample of the whole ball would leave only a fraction of its radius.
            return self.step(images, self.rng.sample_normal(images), radius)
        return self._reset_unselected(_INIT_KERNELS[self.norm](images, radius, *self.rng.next_stream()), images)

    def project(self, point: Tensor, around: Tensor) -> Tensor:
        if self.norm == "l1":
            return project_l1(self._reset_unselected(point, around), around, self.eps)
        return self.step(point, point, torch.zeros_like(self.eps), around)

    def step(
        self, current: Tensor, gradient: Tensor, size: Tensor | None = None, around: Tensor | None = None
    ) -> Tensor:
        """Take the steepest ascent step of length `size` (default: eps), projected onto the eps-ball at `around`."""
        if size is None:
            size = self.eps
        gradient = self.mask_gradient(gradient)
        if around is None:
            return _STEP_KERNELS[self.norm](current, gradient, current, size, size)
        return _STEP_KERNELS[self.norm](self._reset_unselected(current, around), gradient, around, size, self.eps)

    def mask_gradient(self, gradient: Tensor) -> Tensor:
        return self._reset_unselected(gradient, 0.0)

    def _reset_unselected(self, values: Tensor, default: Tensor | float) -> Tensor:
        return self.mask.select(values, default) if self.mask else values

    def find_violations(self, adversarial: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Return, by the description of each constraint's violation, the mask of samples beyond rounding error."""
        perturbation = (adversarial - clean).flatten(1)
        distance = torch.linalg.vector_norm(perturbation, NORM_ORDERS[self.norm], dim=1)
        max_distance = self.eps * (1 + 1e-5) + (2e-7 if self.norm == "linf" else 1e-5)
        if self.norm == "l1":
            # The fp32 norm kernel accumulates a larger error than the tolerance on a large image.
            distance = perturbation.abs().sum(1)
            max_distance = max_distance + _PIXEL_ROUNDING_ERROR * (perturbation != 0).sum(1)
        violations = {
            "values outside [0, 1]": ~((adversarial >= 0) & (adversarial <= 1)).flatten(1).all(1),
            f"an {self.norm.capitalize()} distance above eps": distance > max_distance,
        }
        if self.mask:
            violations["changes outside the mask"] = self.mask.select(clean, adversarial).ne(clean).flatten(1).any(1)
        return violations

    def step_unclipped(self, perturbation: Tensor, gradient: Tensor) -> Tensor:
        """Step `perturbation` by `eps` and project it onto the eps-ball, without clipping to [0, 1]."""
        # Rescale to a ball centered on 0.5 that lies within [0, 1], so that the kernel's clipping has no effect.
        scale = 0.5 / self.eps.clamp(min=0.5)
        center = torch.full_like(perturbation, 0.5)
        radius = self.eps * scale
        updated = _STEP_KERNELS[self.norm](center + perturbation * scale, gradient, center, radius, radius)
        return (updated - center) / scale
