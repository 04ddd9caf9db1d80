from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.threat_model import ThreatModel
from fastadv.data.dataset import Batch
from fastadv.methods.base import Method
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class Normal(Method):
    """Ordinary training on clean images. Not robust."""

    adversarial = False
    accepts_soft_labels = True

    @property
    def passes(self) -> float:
        return 3

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        return self.cross_entropy(model(batch.images), batch.labels)
