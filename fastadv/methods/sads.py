from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.threat_model import ThreatModel
from fastadv.data.dataset import Batch
from fastadv.methods.base import Method
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class Sads(Method):
    """SADS (Vivek and Babu, 2020): one FGSM step, under dropout that fades out."""

    accepts_soft_labels = True

    dropout_p: float = 0.5
    """P_d: the dropout probability after each activation, at the start."""

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        # Each pass draws its own masks. Attacking without dropout loses most of the robustness, and sharing one mask
        # does not learn at all.
        gradient = model.input_gradient(batch.images, batch.labels, training=True)
        return self.cross_entropy(model(threat.step(batch.images, gradient)), batch.labels)
