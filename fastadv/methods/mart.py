from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.inner_maximization import add_gaussian_init
from fastadv.attacks.losses import gather_class_logits, kl_divergence, mask_class_logits
from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.pgd import Pgd10Training
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class Mart(Pgd10Training):
    """MART (Wang et al., 2020): a boosted loss, and a divergence that weighs misclassified images most."""

    accepts_soft_labels = False

    beta: float = bounded_field(5.0, 0)
    """The weight of the divergence (the paper's lambda)."""

    @property
    def passes(self) -> float:
        return 6 + 2 * self.steps

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        images, labels = batch
        adversarial = self.generate_adversarial(model, batch, threat, start=add_gaussian_init(images, threat)).images
        clean = model(images)
        adversarial_logits = model(adversarial)
        margin_term = -(1.0001 - mask_class_logits(adversarial_logits.softmax(1), labels).amax(1)).log()
        error_probability = 1 - gather_class_logits(clean.softmax(1), labels)
        return (
            self.cross_entropy(adversarial_logits, labels)
            + (margin_term + self.beta * error_probability * kl_divergence(clean, adversarial_logits)).mean()
        )
