from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fastadv.attacks.base import select_per_sample
from fastadv.attacks.inner_maximization import run_pgd
from fastadv.attacks.losses import gather_class_logits
from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.errors import require
from fastadv.methods.base import Context, Method, PerSample
from fastadv.metrics import ValidationMetrics

_MAX_LOSS_RATIO_EXCESS = 0.15
"""The fraction by which PGD's loss may exceed FGSM's under a one-step attack. It grows steeply with the
steps: two were enough on MNIST, where that loss was twice FGSM's.
"""
_MIN_BATCH_SIZE = 8
_MIN_EXPONENT_FRACTION = 0.02


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """The recommended recipe: a short attack that grows when validation calls for it, and a rollback on collapse."""

    recovers = True
    accepts_soft_labels = True

    steps: int = bounded_field(2, 1)
    """Attack steps at the start."""
    most_steps: int = bounded_field(16, 1)
    """The maximum attack steps. The attack doubles its steps up to this."""
    reach: float = bounded_field(2.0, 0.1)
    """The total step size of the attack, in units of eps."""
    overshoot: float = bounded_field(1.0, 0.1, 3)
    """The eps multiplier: train against this many times eps."""
    even_cost: bool = False
    """Give a longer attack a smaller part of each batch, so that a step's cost stays. A --budget turns it on."""
    reuse_perturbation: bool = False
    """Start the attack from the image's perturbation of the previous epoch, in place of a random one."""
    loss_exponent: float = bounded_field(0.0, 0, 1)
    """q of the generalized cross-entropy (1 - p^q) / q, reached halfway through the run. 0 is cross-entropy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps <= self.most_steps, f"--steps is above --most-steps ({self.most_steps}). Raise that.")

    @property
    def passes(self) -> float:
        return 3 + 2 * self.steps

    def setup(self, example: Batch) -> dict[str, Any]:
        state: dict[str, Any] = {"steps": self.steps}
        if self.reuse_perturbation:
            state["perturbation"] = PerSample(torch.zeros_like(example.images, dtype=torch.bfloat16))
        return state

    def phase(self, progress: float, state: dict[str, Any]) -> int:
        return state["steps"]

    def _double_steps(self, state: dict[str, Any]) -> bool:
        previous_steps = state["steps"]
        state["steps"] = min(2 * state["steps"], self.most_steps)
        return state["steps"] > previous_steps

    def on_probe(self, result: ValidationMetrics, state: dict[str, Any]) -> None:
        # A reused perturbation carries at least one earlier step.
        effective_steps = state["steps"] + self.reuse_perturbation
        # Where the loss is nearly linear in the ball, FGSM finds as much as PGD does, and a short attack is enough.
        if result.r_eps_pgd > result.r_eps * (1 + _MAX_LOSS_RATIO_EXCESS * effective_steps**4):
            self._double_steps(state)

    def on_collapse(self, state: dict[str, Any]) -> bool:
        return self._double_steps(state)

    def _attack_batch(self, context: Context, batch: Batch, threat: ThreatModel, steps: int) -> Tensor:
        start = threat.random_start(batch.images)
        step_size = threat.eps * self.reach / steps
        if not self.reuse_perturbation:
            return run_pgd(context.model, batch, threat, steps, step_size, start=start).images
        perturbation = context.state["perturbation"][: len(batch.images)]
        is_stored = perturbation.flatten(1).ne(0).any(1)
        start = select_per_sample(is_stored, threat.project(batch.images + perturbation, batch.images), start)
        images = run_pgd(context.model, batch, threat, steps, step_size, start=start).images
        perturbation.copy_(images - batch.images)
        return images

    def compute_loss(self, logits: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
        """The generalized cross-entropy is bounded, so it spends less capacity on images that cannot become robust."""
        if not self.loss_exponent:
            return self.cross_entropy(logits, labels)
        exponent = self.loss_exponent * (2 * progress).clamp(_MIN_EXPONENT_FRACTION, 1)
        log_probabilities = logits.log_softmax(1)
        class_losses = -(exponent * log_probabilities).expm1() / exponent
        losses = (class_losses * labels).sum(1) if labels.dim() == 2 else gather_class_logits(class_losses, labels)
        return losses.mean().lerp(-log_probabilities.mean(), self.label_smoothing)

    def step(self, context: Context) -> None:
        steps = cast(int, context.phase)
        batch_size = len(context.batch.labels)
        base_threat = context.threat
        sample_count = (
            max(_MIN_BATCH_SIZE, round(batch_size * self.passes / (3 + 2 * steps))) if self.even_cost else batch_size
        )
        batch = Batch(*(tensor[:sample_count] for tensor in context.batch))
        threat = ThreatModel(base_threat.norm, base_threat.eps * self.overshoot, base_threat.rng)
        images = self._attack_batch(context, batch, threat, steps)
        context.update(self.compute_loss(context.model(images), batch.labels, context.progress))
