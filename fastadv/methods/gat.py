from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.losses import cross_entropy
from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context, Method


@dataclass(frozen=True, kw_only=True)
class Gat(Method):
    """Guided adversarial training (Sriramanan et al., 2020): one step against, and a penalty on, changed outputs."""

    accepts_soft_labels = True

    beta: float = bounded_field(10.0, 0)
    """The weight of the change (the paper's lambda). It is four times this from 0.85 of the run."""
    noise: float = bounded_field(0.5, 0, 1)
    """The size of the random signs that the attack starts from, in epsilons."""

    @property
    def passes(self) -> float:
        return 9

    def compute_penalty(self, adversarial_logits: Tensor, clean: Tensor) -> Tensor:
        """Return each sample's term of the penalty."""
        return (adversarial_logits.softmax(1) - clean.softmax(1)).square().sum(1)

    def compute_penalty_weight(self, progress: Tensor) -> Tensor:
        return self.beta * torch.where(progress < 0.85, 1.0, 4.0)

    def step(self, context: Context) -> None:
        model = context.model
        threat = context.threat
        (images, labels) = context.batch
        weight = self.compute_penalty_weight(context.progress)
        clean_logits = model.predict(images)
        guidance = weight * (context.step_index % 2 == 0)
        start = threat.step(images, threat.rng.sample_uniform(images) - 0.5, self.noise * threat.eps)
        gradient = model.compute_input_gradient(
            start, lambda logits: cross_entropy(logits, labels) + guidance * self.compute_penalty(logits, clean_logits)
        ).gradient
        adversarial = threat.step(start, gradient, around=images)
        clean = model(images)
        context.update(
            self.cross_entropy(clean, labels) + weight * self.compute_penalty(model(adversarial), clean).mean()
        )
