from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.losses import cross_entropy
from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.fgsm_rs import FgsmRandomStart
from fastadv.runtime.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class GradAlign(FgsmRandomStart):
    """GradAlign (Andriushchenko and Flammarion, 2020): FGSM, with gradients that agree across the ball."""

    beta: float = bounded_field(0.2, 0)
    """The weight of the misalignment (the paper's lambda). A larger eps needs more: 2 at 16/255."""

    @property
    def passes(self) -> float:
        return 11

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        images, labels = batch
        clean_gradient = model.input_gradient(images, labels, training=True)
        noisy_gradient = model.saliency(
            threat.random_start(images), lambda logits: cross_entropy(logits, labels), training=True
        )
        first = clean_gradient.flatten(1)
        second = noisy_gradient.flatten(1)
        squared_norms = [gradient.square().sum(1) for gradient in (first, second)]
        is_nonzero = (squared_norms[0] > 1e-20) & (squared_norms[1] > 1e-20)
        cosine = (
            (first * second).sum(1)
            * squared_norms[0].clamp(min=1e-20).rsqrt()
            * squared_norms[1].clamp(min=1e-20).rsqrt()
        )
        misalignment = torch.where(is_nonzero, 1 - cosine, 0).sum() / is_nonzero.sum().clamp(min=1)
        return (
            self.cross_entropy(model(self.take_step(images, clean_gradient, batch, threat)), labels)
            + self.beta * misalignment
        )
