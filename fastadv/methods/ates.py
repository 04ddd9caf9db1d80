from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.inner_maximization import PgdIterate
from fastadv.attacks.losses import margin_loss
from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context
from fastadv.methods.pgd import Pgd10Training


@dataclass(frozen=True, kw_only=True)
class Ates(Pgd10Training):
    """ATES (Sitawarin et al., 2020): PGD that stops once a wrong class leads by a growing margin."""

    accepts_soft_labels = False

    gap: float = bounded_field(0.4, 0, 1)
    """The probability margin at which an attack stops. It rises from zero between 0.3 and 0.7 of the run."""

    def step(self, context: Context) -> None:
        model = context.model
        batch = context.batch
        threshold = self.gap * ((context.progress - 0.3) / 0.4).clamp(0, 1)

        def stop_at_margin(iterate: PgdIterate) -> tuple[Tensor, Tensor]:
            return margin_loss(iterate.logits.softmax(1), batch.labels) <= threshold, iterate.counter

        images = self.generate_adversarial(model, batch, context.threat, stopping_rule=stop_at_margin).images
        context.update(self.cross_entropy(model(images), batch.labels))
