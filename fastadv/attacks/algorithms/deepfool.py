"""DeepFool (Moosavi-Dezfooli et al., 2016): step to the nearest boundary of the linearised model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.base import Attack, AttackState, record_success, select_per_sample
from fastadv.attacks.losses import gather_class_logits, select_target_classes
from fastadv.attacks.threat_model import ThreatModel
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.layout import broadcast_per_sample


@dataclass(frozen=True, kw_only=True)
class DeepFool(Attack):
    overshoot: float
    is_minimum_norm = True
    max_compaction_interval = 1

    @property
    def name(self) -> str:
        return "deepfool"

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        return {"adversarial": state["clean"], "perturbation": torch.zeros_like(state["clean"])}

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        def compute_margins(logits: Tensor) -> Tensor:
            target_logits = logits.gather(1, select_target_classes(logits.detach(), state["labels"]))
            return target_logits - gather_class_logits(logits, state["labels"])[:, None]

        logits, margins, jacobian = model.compute_jacobian(state["adversarial"], compute_margins)
        gradient_norms = torch.linalg.vector_norm(jacobian.flatten(2), dim=2).clamp(min=1e-18)
        distance, nearest_index = ((margins.abs() + 1e-4) / gradient_norms).min(1)
        gradient = jacobian[torch.arange(len(nearest_index), device=nearest_index.device), nearest_index]
        unit_normal = gradient / broadcast_per_sample(gather_class_logits(gradient_norms, nearest_index))
        increment = broadcast_per_sample(distance) * unit_normal
        perturbation = state["perturbation"] + increment.nan_to_num(0, 0, 0)
        next_iterate = (state["clean"] + (1 + self.overshoot) * perturbation).clamp(0, 1)
        is_finite = increment.sum((1, 2, 3)).isfinite()
        return record_success(state, logits, gradient) | {
            "perturbation": perturbation,
            "adversarial": select_per_sample(is_finite, next_iterate, state["adversarial"]),
        }


def build_deepfool(eps: float, *, steps: int = 50, overshoot: float = 0.02) -> DeepFool:
    return DeepFool(steps=steps, overshoot=overshoot)
