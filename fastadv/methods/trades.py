from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.inner_maximization import add_gaussian_init
from fastadv.attacks.losses import kl_divergence
from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.pgd import Pgd10Training
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class Trades(Pgd10Training):
    """TRADES (Zhang et al., 2019): clean accuracy, plus agreement between the image and its worst neighbour."""

    beta: float = bounded_field(6.0, 0)
    """The weight of the divergence."""

    @property
    def passes(self) -> float:
        return 7 + 2 * self.steps

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        clean_logits = model.predict(batch.images)
        start = add_gaussian_init(batch.images, threat)
        adversarial = self.generate_adversarial(
            model, batch, threat, start=start, objective=lambda logits: kl_divergence(clean_logits, logits)
        ).images
        clean = model(batch.images)
        return self.cross_entropy(clean, batch.labels) + self.beta * kl_divergence(clean, model(adversarial)).mean()
