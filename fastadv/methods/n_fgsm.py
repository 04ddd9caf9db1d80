from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Method
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class NoisyFgsm(Method):
    """N-FGSM (de Jorge et al., 2022): strong noise, one step, and no projection."""

    accepts_soft_labels = True

    noise: float = bounded_field(2.0, 0)
    """The radius of the random start, in epsilons."""

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        start = threat.random_start(batch.images, scale=self.noise)
        gradient = model.input_gradient(start, batch.labels, training=True)
        return self.cross_entropy(model(threat.step(start, gradient)), batch.labels)
