from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fastadv.attacks.losses import cross_entropy
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context
from fastadv.methods.saliency import (
    Score,
    build_discriminator,
    compute_discriminator_loss,
    compute_squared_distance,
    make_true_class_objective,
    update_model_and_discriminators,
)
from fastadv.methods.teacher_base import TeacherMethod
from fastadv.runtime.classifier import Classifier

_STAGE_COUNT = 5


def keep_top_fraction(maps: Tensor, fraction: Tensor) -> Tensor:
    """Return each map with all but the largest `fraction` of its entries, by magnitude, set to zero."""
    sizes = maps.abs().flatten(1)
    threshold_index = ((fraction * sizes.shape[1]).round().long() - 1).clamp(min=0).view(1)
    return maps * (sizes >= sizes.sort(1, descending=True).values.index_select(1, threshold_index)).view_as(maps)


@dataclass(frozen=True, kw_only=True)
class TeacherGuided(TeacherMethod):
    """The teacher-guided curriculum (Sarkar et al., 2021): match a robust teacher's saliency, then only its core."""

    beta: float = bounded_field(0.1, 0)
    """The weight of fooling each discriminator."""
    gamma: float = bounded_field(10.0, 0)
    """The weight of the squared distances between maps, for pixels in [0, 1] and a mean over the batch."""
    refine_from: float = bounded_field(2 / 3, 0, 1)
    """The fraction of the run at which phase 2 begins."""
    final_share: float = bounded_field(0.5, 0.01, 0.9)
    """Phase 2 keeps the top 90% of the teacher's map, and comes down to this in five stages."""
    score: Score = "probability"
    """What of the true class a saliency map is the gradient of."""
    loss_map: Literal["negated", "literal"] = "negated"
    """The loss's gradient points against the teacher's map, so by default phase 2 compares its negative."""

    @property
    def passes(self) -> float:
        return 11 + 6 * (1 - self.refine_from)

    def setup(self, example: Batch) -> dict[str, Any]:
        return {name: build_discriminator(example.images, 16) for name in ("critic", "curriculum_critic")}

    def phase(self, progress: float, state: dict[str, Any]) -> bool:
        return progress >= self.refine_from

    def compute_kept_fraction(self, progress: Tensor) -> Tensor:
        stage = (
            (_STAGE_COUNT * (progress - self.refine_from) / max(1 - self.refine_from, 1e-9))
            .floor()
            .clamp(0, _STAGE_COUNT - 1)
        )
        return 0.9 - (0.9 - self.final_share) * stage / (_STAGE_COUNT - 1)

    def step(self, context: Context) -> None:
        model = context.model
        state = context.state
        labels = context.batch.labels
        images = context.threat.random_start(context.batch.images)
        score = make_true_class_objective(self.score, labels)
        loss = self.cross_entropy(model(images), labels)
        teacher_maps = context.frozen[0].compute_input_gradient(images, score).gradient
        pairs = {"critic": (teacher_maps, model.saliency(images, score))}
        if context.phase:
            sign = -1 if self.loss_map == "negated" else 1
            loss_maps = model.saliency(images, lambda logits: sign * cross_entropy(logits, labels))
            pairs["curriculum_critic"] = (
                keep_top_fraction(teacher_maps, self.compute_kept_fraction(context.progress)),
                loss_maps,
            )
        discriminator_losses = {name: compute_discriminator_loss(state[name], *pair) for name, pair in pairs.items()}
        distance = sum(compute_squared_distance(*pair) for pair in pairs.values())
        update_model_and_discriminators(
            context, loss + self.gamma * distance, self.beta, discriminator_losses, interval=5
        )

    def stage(self, progress: float) -> str:
        if progress < self.refine_from:
            return "Phase 1"
        return f"Phase 2, top {self.compute_kept_fraction(torch.tensor(progress)).item():.0%}"

    def pictures(
        self, model: Classifier, frozen: Sequence[Classifier], batch: Batch, progress: Tensor
    ) -> dict[str, Tensor]:
        teacher_maps, student_maps = (
            classifier.compute_input_gradient(
                batch.images, make_true_class_objective(self.score, batch.labels)
            ).gradient
            for classifier in (frozen[0], model)
        )
        return {
            "teacher": keep_top_fraction(teacher_maps, self.compute_kept_fraction(progress))
            if progress >= self.refine_from
            else teacher_maps,
            "student": student_maps,
        }
