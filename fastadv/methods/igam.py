from dataclasses import dataclass
from typing import Any

from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context
from fastadv.methods.saliency import (
    build_discriminator,
    compute_discriminator_loss,
    compute_squared_distance,
    make_true_class_objective,
    update_model_and_discriminators,
)
from fastadv.methods.teacher_base import TeacherMethod


@dataclass(frozen=True, kw_only=True)
class Igam(TeacherMethod):
    """IGAM (Chan et al., 2020): input gradients that match a robust teacher's."""

    beta: float = bounded_field(0.1, 0)
    """The weight of fooling the discriminator."""
    gamma: float = bounded_field(10.0, 0)
    """The weight of the squared distance between the maps, for pixels in [0, 1] and a mean over the batch."""
    align_from: float = bounded_field(0.0, 0, 1)
    """The fraction of the run before which there is no alignment."""

    @property
    def passes(self) -> float:
        return 3 + 8 * (1 - self.align_from)

    def setup(self, example: Batch) -> dict[str, Any]:
        return {"critic": build_discriminator(example.images, 16)}

    def phase(self, progress: float, state: dict[str, Any]) -> bool:
        return progress >= self.align_from

    def step(self, context: Context) -> None:
        images = context.threat.random_start(context.batch.images)
        labels = context.batch.labels
        loss = self.cross_entropy(context.model(images), labels)
        if not context.phase:
            context.update(loss)
            return
        score = make_true_class_objective("probability", labels)
        teacher_maps = context.frozen[0].compute_input_gradient(images, score).gradient
        student_maps = context.model.saliency(images, score)
        discriminator_losses = {
            "critic": compute_discriminator_loss(context.state["critic"], teacher_maps, student_maps)
        }
        update_model_and_discriminators(
            context,
            loss + self.gamma * compute_squared_distance(student_maps, teacher_maps),
            self.beta,
            discriminator_losses,
            interval=5,
        )
