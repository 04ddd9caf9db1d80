from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastadv.attacks.inner_maximization import PgdResult, run_pgd
from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Method
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class PgdTraining(Method):
    """PGD training (Madry et al., 2018): a multi-step attack on the whole batch."""

    accepts_soft_labels = True

    steps: int = bounded_field(7, 1)
    """Attack steps for each update."""
    step_size: float | None = bounded_field(None, 1e-9)
    """In pixel units, like eps. Unset: 2.5 eps / steps, but no more than eps and no less than eps / 10."""

    @property
    def passes(self) -> float:
        return 3 + 2 * self.steps

    def generate_adversarial(self, model: Classifier, batch: Batch, threat: ThreatModel, **kwargs: Any) -> PgdResult:
        return run_pgd(model, batch, threat, self.steps, self.step_size, **kwargs)

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        return self.cross_entropy(model(self.generate_adversarial(model, batch, threat).images), batch.labels)


@dataclass(frozen=True, kw_only=True)
class Pgd10Training(PgdTraining):
    """The later multi-step methods were all published with ten steps."""

    steps: int = bounded_field(10, 1)
    """Attack steps for each update."""
