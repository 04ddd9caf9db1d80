"""PGD on the logit margin, with a step size that decays to zero. It converges in few steps, and records its margin."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.base import Attack, AttackState, record_success
from fastadv.attacks.losses import gather_class_logits, margin_loss
from fastadv.attacks.smooth_relu import SmoothReluInterceptor
from fastadv.attacks.threat_model import ThreatModel
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.rng import draw_uniform

UNTARGETED = -1
"""In the state's `targets`: whichever incorrect class has the largest logit at each iterate."""
_INITIAL_STEP_SIZE = 2.0
"""In units of eps: the diameter of the ball, as in APGD."""
_MIN_TEMPERATURE = 0.04
_MAX_TEMPERATURE = 0.5
"""The best temperature is about 0.05 on CIFAR-10 models, and 0.3 or more on small grayscale ones."""
_SMOOTHED_STEP_FRACTION = 2 / 3


@dataclass(frozen=True, kw_only=True)
class MarginPgd(Attack):
    """Untargeted, unless the state overrides give `targets`."""

    @property
    def name(self) -> str:
        return f"margin-pgd-{self.steps}"

    @property
    def cache_key(self) -> Hashable:
        return type(self).__qualname__

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        eps = state["eps"]
        return {
            "adversarial": threat.random_start(state["clean"]),
            "targets": torch.full_like(state["labels"], UNTARGETED),
            "best_margin": torch.full_like(eps, -torch.inf),
            # In the state, so that one program serves every number of steps.
            "step_count": torch.full_like(eps, self.steps),
            "iteration": torch.zeros_like(eps),
        }

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        labels = state["labels"]
        targets = state["targets"]

        def compute_margin(logits: Tensor) -> Tensor:
            targeted_margin = gather_class_logits(logits, targets.clamp(min=0)) - gather_class_logits(logits, labels)
            return torch.where(targets == UNTARGETED, margin_loss(logits, labels), targeted_margin)

        logits, margin, gradient = model.compute_input_gradient(state["adversarial"], compute_margin)
        remaining_fraction = 1 - state["iteration"] / state["step_count"]
        step_size = _INITIAL_STEP_SIZE * threat.eps * remaining_fraction**2
        return record_success(state, logits, gradient) | {
            "adversarial": threat.step(state["adversarial"], gradient, step_size, around=state["clean"]),
            "best_margin": torch.fmax(state["best_margin"], margin),
            "iteration": state["iteration"] + 1,
        }


@dataclass(frozen=True, kw_only=True)
class SmoothedMarginPgd(MarginPgd):
    """Smooths the gradient of ReLUs. The temperature decays to zero, so that the last steps are exact."""

    temperature: float | None = None
    """The initial value. None draws a log-uniform one for each sample."""

    @property
    def name(self) -> str:
        return f"smoothed-{super().name}"

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        if self.temperature is None:
            uniform = draw_uniform(*threat.rng.next_stream(), len(state["eps"]), 1)[:, 0]
            temperature = _MIN_TEMPERATURE * (_MAX_TEMPERATURE / _MIN_TEMPERATURE) ** uniform
        else:
            temperature = torch.full_like(state["eps"], self.temperature)
        return super().init_state(state, threat) | {"initial_temperature": temperature}

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        decay = (1 - state["iteration"] / (_SMOOTHED_STEP_FRACTION * state["step_count"])).clamp(min=0)
        with SmoothReluInterceptor(state["initial_temperature"] * decay):
            return super().step(model, state, threat)
