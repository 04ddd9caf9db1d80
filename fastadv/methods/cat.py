import math
from dataclasses import dataclass
from typing import Any, cast

import torch

from fastadv.attacks.base import select_per_sample
from fastadv.attacks.inner_maximization import run_pgd
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context, Method
from fastadv.metrics import ValidationMetrics

_MAX_STAGE_COUNT = 7
"""Each stage is a separate program, so a long attack grows by several steps at a time."""
_LAST_STAGE_DEADLINE = 0.7


@dataclass(frozen=True, kw_only=True)
class Cat(Method):
    """Curriculum adversarial training (Cai et al., 2018): longer attacks in turn, mixed with all shorter ones."""

    accepts_soft_labels = True

    steps: int = bounded_field(7, 1)
    """Attack steps in the last curriculum stage."""
    patience: int = bounded_field(2, 1)
    """Validations without an improvement, after which the next stage begins early."""

    @property
    def passes(self) -> float:
        return 3 + 1.3 * self.steps

    def setup(self, example: Batch) -> dict[str, Any]:
        return {"lesson": 0, "best": -1.0, "stalls": 0}

    def phase(self, progress: float, state: dict[str, Any]) -> int:
        """Return the maximum attack steps. Each stage has a deadline, so that a short run reaches all of them."""
        stage_count = min(self.steps, _MAX_STAGE_COUNT)
        if (scheduled_stage := int(progress / _LAST_STAGE_DEADLINE * stage_count)) > state["lesson"]:
            state.update(lesson=scheduled_stage, best=-1.0, stalls=0)
        return math.ceil(self.steps * min(state["lesson"], stage_count) / stage_count)

    def on_probe(self, result: ValidationMetrics, state: dict[str, Any]) -> None:
        accuracy = result.robust_accuracy if state["lesson"] else result.clean_accuracy
        state.update(stalls=0 if accuracy > state["best"] else state["stalls"] + 1, best=max(accuracy, state["best"]))
        if state["stalls"] >= self.patience:
            state.update(lesson=state["lesson"] + 1, best=-1.0, stalls=0)

    def step(self, context: Context) -> None:
        model = context.model
        threat = context.threat
        images, labels = context.batch
        max_steps = cast(int, context.phase)
        if max_steps:
            step_counts = (torch.arange(len(labels), device=labels.device) % (max_steps + 1)).float()
            step_scales = 1 + (10 / step_counts.clamp(min=1) - 1) * threat.rng.sample_uniform(step_counts)
            images = run_pgd(
                *(model, context.batch, threat, max_steps, 2 * threat.eps / step_counts.clamp(min=1) * step_scales),
                start=select_per_sample(step_counts > 0, threat.random_start(images), images),
                stopping_rule=lambda iterate: (iterate.counter < step_counts, iterate.counter + 1),
            ).images
        context.update(self.cross_entropy(model(images), labels))
