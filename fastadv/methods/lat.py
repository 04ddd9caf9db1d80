from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastadv.attacks.losses import cross_entropy
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context, SecondOptimizer
from fastadv.methods.pgd import Pgd10Training
from fastadv.methods.teacher_base import TeacherMethod


@dataclass(frozen=True, kw_only=True)
class Lat(TeacherMethod, Pgd10Training):
    """Latent adversarial training (Singh et al., 2019): fine-tunes a robust run against attacks on a hidden layer."""

    fine_tunes = True

    depth: float = bounded_field(2 / 3, 0, 1)
    """Where the attacked layer lies, from the input (0) to the output (1)."""
    latent_steps: int = bounded_field(20, 1)
    """Steps of the attack on that layer."""
    latent_eps: float = bounded_field(8 / 255, 0, 1)
    """That attack's radius, as a fraction of each channel's range. A step is an eighth of this."""
    slowdown: float = bounded_field(0.01, 0, 1)
    """The learning rate scale of fine-tuning. The latent update uses a quarter of it."""

    @property
    def passes(self) -> float:
        # Each latent pass runs the whole network forward, and only the upper layers backward.
        return 5 + 2 * self.steps + self.latent_steps + (1 - self.depth) * (2 + self.latent_steps)

    def setup(self, example: Batch) -> dict[str, Any]:
        return {"top": SecondOptimizer()}

    def step(self, context: Context) -> None:
        model = context.model
        labels = context.batch.labels
        hidden, upper_layers = model.split_at_depth(context.batch.images, self.depth)
        reduced_axes = [axis for axis in range(hidden.dim()) if axis != (2 if hidden.dim() == 3 else 1)]
        low = hidden.amin(reduced_axes, keepdim=True)
        high = hidden.amax(reduced_axes, keepdim=True)
        radius = self.latent_eps * (high - low)
        lower = torch.maximum(hidden - radius, low)
        upper = torch.minimum(hidden + radius, high)

        def take_ascent_step(current: Tensor) -> tuple[Tensor]:
            current = current.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(cross_entropy(upper_layers(current), labels).sum(), current)
            return ((current + radius / 8 * gradient.sign()).clamp(lower, upper),)

        start = (hidden + radius * (2 * context.threat.rng.sample_uniform(hidden) - 1)).clamp(lower, upper)
        (adversarial,) = model.repeat(self.latent_steps, take_ascent_step, start)
        context.update(self.cross_entropy(upper_layers(adversarial), labels), "top", lr_scale=self.slowdown / 4)
        context.update(self.loss(model, context.batch, context.threat), lr_scale=self.slowdown)
