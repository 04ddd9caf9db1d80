from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Method
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class Fgsm(Method):
    """FGSM training (Kurakin et al., 2017): one step on part of each batch. It collapses."""

    accepts_soft_labels = True

    adversarial_share: float = bounded_field(0.5, 0.001, 1)
    """The fraction of each batch that is replaced."""

    @property
    def passes(self) -> float:
        return 3 + 2 * self.adversarial_share

    def select_adversarial_rows(self, batch: Batch) -> Tensor:
        """Rows spread evenly, so that the same images are chosen however many ranks share the batch."""
        size = len(batch.labels)
        count = max(1, round(self.adversarial_share * size))
        return torch.arange(count, device=batch.labels.device) * size // count

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        rows = self.select_adversarial_rows(batch)
        images = batch.images[rows]
        adversarial = threat.step(images, model.input_gradient(images, batch.labels[rows]))
        return self.cross_entropy(model(batch.images.index_copy(0, rows, adversarial)), batch.labels)
