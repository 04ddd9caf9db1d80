from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Method
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class FgsmRandomStart(Method):
    """Fast adversarial training (Wong et al., 2020): one long step from a random start."""

    accepts_soft_labels = True

    step_size: float | None = bounded_field(None, 1e-9)
    """In pixel units, like eps. Unset: 1.25 eps."""

    def take_step(self, start: Tensor, gradient: Tensor, batch: Batch, threat: ThreatModel) -> Tensor:
        size = 1.25 * threat.eps if self.step_size is None else threat.eps.new_full((), self.step_size)
        return threat.step(start, gradient, size, around=batch.images)

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        start = threat.random_start(batch.images)
        gradient = model.input_gradient(start, batch.labels, training=True)
        return self.cross_entropy(model(self.take_step(start, gradient, batch, threat)), batch.labels)
