from dataclasses import dataclass
from typing import Any

import torch

from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context, Method


@dataclass(frozen=True, kw_only=True)
class Free(Method):
    """Free adversarial training (Shafahi et al., 2019): one backward pass moves both weights and perturbation."""

    accepts_soft_labels = True

    replays: int = bounded_field(8, 1)
    """Updates on each batch. Each counts towards --epochs, so the data is seen that many times less often."""

    @property
    def passes(self) -> float:
        return 3

    @property
    def steps_per_batch(self) -> int:
        return self.replays

    def setup(self, example: Batch) -> dict[str, Any]:
        return {"perturbation": torch.zeros_like(example.images)}

    def step(self, context: Context) -> None:
        (clean, labels) = context.batch
        perturbation = context.state["perturbation"]
        images = (clean + perturbation).clamp(0, 1).requires_grad_()
        gradient = context.update(self.cross_entropy(context.model(images), labels), gradient_input=images)
        perturbation.copy_(context.threat.step_unclipped(perturbation, gradient))
