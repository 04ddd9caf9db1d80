"""Compares a model's input gradient with central finite differences of its outputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastadv.attacks.losses import gather_class_logits
from fastadv.data.dataset import Batch
from fastadv.instrumentation.module_state import fork_rng

Forward = Callable[[Tensor], Tensor]
_JITTER_RADIUS = 0.03
"""Moves the points off the pixel bounds and off the ties of flat regions, where no unique derivative exists."""
_ROUNDING_ERROR = 1e-6
"""Of the largest logit. A smaller change of the objective is not measurable in fp32."""


def compute_rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()


class FiniteDifferenceProbe:
    """Measures the label's logit, less the mean logit, around `point_count` points near the images of `batch`.

    Every pass starts from the same RNG state, so a stochastic model draws the same noise in each.
    """

    def __init__(self, forward: Forward, batch: Batch, point_count: int) -> None:
        device = batch.images.device
        rows = torch.arange(point_count, device=device) % len(batch.labels)
        generator = torch.Generator().manual_seed(0)
        jitter, direction = torch.rand((2, point_count, *batch.images.shape[1:]), generator=generator).to(device)
        self._forward = forward
        self._labels = batch.labels[rows]
        self.points = ((1 - 2 * _JITTER_RADIUS) * batch.images[rows] + 2 * _JITTER_RADIUS * jitter).contiguous()
        self.random_direction = (direction - 0.5).sign()
        self.noise_floor = 0.0

    def compute_objective(self, images: Tensor, forward: Forward | None = None) -> Tensor:
        with fork_rng(images.device):
            logits = (forward or self._forward)(images.clone()).float()
        # A class that the model masks has a logit of -inf.
        logits = torch.where(logits.isfinite(), logits, 0)
        self.noise_floor = _ROUNDING_ERROR * logits.detach().abs().max().item()
        return gather_class_logits(logits, self._labels) - logits.mean(1)

    @torch.enable_grad()
    def compute_gradient(self, forward: Forward | None = None) -> Tensor:
        points = self.points.detach().requires_grad_()
        objective = self.compute_objective(points, forward)
        if not objective.requires_grad:
            return torch.zeros_like(self.points)
        try:
            return torch.autograd.grad(objective.sum(), points, materialize_grads=True)[0]
        except RuntimeError as error:
            # An operator such as floor_divide has no derivative.
            if "not implemented" not in str(error):
                raise
            return torch.zeros_like(self.points)

    def _get_endpoints(self, direction: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
        return (self.points - step_size * direction).clamp(0, 1), (self.points + step_size * direction).clamp(0, 1)

    def measure_change(self, direction: Tensor, step_size: float) -> Tensor:
        """Return each point's change of the objective from `-step_size` to `step_size` along `direction`."""
        start, end = self._get_endpoints(direction, step_size)
        return self.compute_objective(end) - self.compute_objective(start)

    def measure_error(self, gradient: Tensor, step_size: float) -> float:
        """Return the fraction of the change along a random direction that `gradient` does not predict."""
        start, end = self._get_endpoints(self.random_direction, step_size)
        actual = self.measure_change(self.random_direction, step_size)
        residual = compute_rms(actual - (gradient * (end - start)).flatten(1).sum(1))
        if residual <= self.noise_floor:
            return 0.0
        return residual / max(compute_rms(actual), residual / 10)
