from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.inner_maximization import PgdIterate
from fastadv.attacks.losses import is_misclassified
from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context
from fastadv.methods.pgd import Pgd10Training


@dataclass(frozen=True, kw_only=True)
class Gairat(Pgd10Training):
    """GAIRAT (Zhang et al., 2021): samples that are misclassified after fewer PGD steps get larger weights."""

    accepts_soft_labels = False

    bias: float = bounded_field(-1.0, -10, 10)
    """Shifts the weights' curve (the paper's lambda). Higher is more even."""
    reweight_from: float = bounded_field(0.5, 0, 1)
    """The fraction of the run before which all images weigh the same."""

    def step(self, context: Context) -> None:
        labels = context.batch.labels

        def count_survivals(iterate: PgdIterate) -> tuple[Tensor, Tensor]:
            return torch.ones_like(labels, dtype=torch.bool), iterate.counter + ~is_misclassified(
                iterate.logits, labels
            )

        adversarial, survival_counts = self.generate_adversarial(
            context.model, context.batch, context.threat, stopping_rule=count_survivals
        )
        # This is (1 + tanh(x)) / 2, in a form that never rounds to zero.
        weights = (2 * (self.bias + 5 * (1 - 2 * survival_counts / self.steps))).sigmoid()
        weights = torch.where(context.progress < self.reweight_from, 1.0, weights)
        context.update((weights * self.cross_entropy(context.model(adversarial), labels, "none")).sum() / weights.sum())
