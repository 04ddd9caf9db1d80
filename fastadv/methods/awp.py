from dataclasses import dataclass
from typing import Any

import torch

from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context
from fastadv.methods.pgd import Pgd10Training


@dataclass(frozen=True, kw_only=True)
class Awp(Pgd10Training):
    """Adversarial weight perturbation (Wu et al., 2020): PGD training at the worst nearby weights."""

    gamma: float = bounded_field(0.01, 0)
    """The size of each layer's perturbation, relative to its norm."""

    perturb_from: float = bounded_field(0.3, 0, 1)
    """The fraction of the run before which weights are not perturbed, since that keeps a new network at chance."""

    @property
    def passes(self) -> float:
        return 3 + 2 * self.steps + 3 * (1 - self.perturb_from)

    def phase(self, progress: float, state: dict[str, Any]) -> bool:
        return progress >= self.perturb_from

    def step(self, context: Context) -> None:
        model = context.model
        labels = context.batch.labels
        adversarial = self.generate_adversarial(model, context.batch, context.threat).images
        if not context.phase:
            context.update(self.cross_entropy(model(adversarial), labels))
            return
        weights = [weight for weight in model.module.parameters() if weight.dim() > 1 and weight.requires_grad]
        with model.freeze_batch_norm_stats():
            gradients = context.compute_gradients(self.cross_entropy(model(adversarial), labels), weights)
        with torch.no_grad():
            perturbations = [
                gradient * (self.gamma * weight.norm() / (gradient.norm() + 1e-20))
                for weight, gradient in zip(weights, gradients, strict=True)
            ]
            for weight, perturbation in zip(weights, perturbations, strict=True):
                weight.add_(perturbation)
        context.update(self.cross_entropy(model(adversarial), labels))
        with torch.no_grad():
            for weight, perturbation in zip(weights, perturbations, strict=True):
                weight.sub_(perturbation)
