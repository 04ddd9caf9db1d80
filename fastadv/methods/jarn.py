from dataclasses import dataclass
from typing import Any

from torch import nn

from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context, Method
from fastadv.methods.saliency import (
    build_discriminator,
    compute_discriminator_loss,
    make_true_class_objective,
    standardize_maps,
)

_DISCRIMINATOR_INTERVAL = 20


@dataclass(frozen=True, kw_only=True)
class Jarn(Method):
    """JARN (Chan et al., 2020): saliency maps that a discriminator cannot tell from images."""

    beta: float = bounded_field(1.0, 0)
    """The weight of fooling the discriminator."""
    align_from: float = bounded_field(0.875, 0, 1)
    """The fraction of the run before which there is no discriminator."""
    at1: bool = False
    """JARN-AT1: train on one-step adversarial images."""

    @property
    def passes(self) -> float:
        return 3 + 2 * self.at1 + 6 * (1 - self.align_from)

    def setup(self, example: Batch) -> dict[str, Any]:
        channels = example.images.shape[1]
        adaptor = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.Tanh())
        return {"critic": build_discriminator(example.images, 32), "adaptor": adaptor}

    def phase(self, progress: float, state: dict[str, Any]) -> bool:
        return progress >= self.align_from

    def step(self, context: Context) -> None:
        model = context.model
        threat = context.threat
        (clean, labels) = context.batch
        images = threat.random_start(clean)
        if self.at1:
            images = threat.step(images, model.input_gradient(images, labels), around=clean)
        loss = self.cross_entropy(model(images), labels)
        if not context.phase:
            context.update(loss)
            return
        maps = model.saliency(images, make_true_class_objective("probability", labels))
        discriminator_loss = compute_discriminator_loss(
            context.state["critic"], images, context.state["adaptor"](standardize_maps(maps))
        )
        context.update(loss - self.beta * discriminator_loss / 2, keep_graph=True)
        context.update(-discriminator_loss / 2, "adaptor", keep_graph=True)
        context.update(discriminator_loss / 2, "critic", condition=context.step_index % _DISCRIMINATOR_INTERVAL == 0)
