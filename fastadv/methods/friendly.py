from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.inner_maximization import PgdIterate, add_gaussian_init
from fastadv.attacks.losses import is_misclassified
from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context
from fastadv.methods.pgd import Pgd10Training


@dataclass(frozen=True, kw_only=True)
class Friendly(Pgd10Training):
    """Friendly adversarial training (Zhang et al., 2020): PGD that stops soon after it succeeds."""

    accepts_soft_labels = False

    tau: int = bounded_field(0, 0)
    """Steps allowed after a success, at the start. It rises by one at 5/12 and at 3/4 of the run."""

    def step(self, context: Context) -> None:
        model = context.model
        batch = context.batch
        threat = context.threat
        progress = context.progress
        threshold = self.tau + (progress >= 5 / 12).float() + (progress >= 3 / 4).float()

        def stop_after_success(iterate: PgdIterate) -> tuple[Tensor, Tensor]:
            misclassified = is_misclassified(iterate.logits, batch.labels)
            return ~(misclassified & (iterate.counter >= threshold)), iterate.counter + misclassified

        result = self.generate_adversarial(
            model,
            batch,
            threat,
            start=add_gaussian_init(batch.images, threat),
            stopping_rule=stop_after_success,
            noise_std=0.001,
        )
        context.update(self.cross_entropy(model(result.images), batch.labels))
