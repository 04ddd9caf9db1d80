"""Auto-PGD (Croce and Hein, 2020): PGD with momentum, and a step size that halves when the loss plateaus."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.algorithms.apgd_l1 import init_l1_state, run_l1_iteration
from fastadv.attacks.base import Attack, AttackState, record_success, select_per_sample
from fastadv.attacks.losses import shifted_cross_entropy, targeted_dlr_loss
from fastadv.attacks.threat_model import ThreatModel
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.layout import broadcast_per_sample

_DEFAULT_STEPS = 100


@functools.cache
def compute_window_lengths(steps: int, device: torch.device) -> Tensor:
    """Return, for each iteration, the number of iterations since the last checkpoint, or zero if it is not one."""
    window_lengths = torch.zeros(steps)
    window_length = max(int(0.22 * steps), 1)
    decrement = max(int(0.03 * steps), 1)
    min_length = max(int(0.06 * steps), 1)
    iteration = window_length
    while iteration < steps:
        window_lengths[iteration] = window_length
        window_length = max(window_length - decrement, min_length)
        iteration += window_length
    return window_lengths.to(device)


@dataclass(frozen=True, kw_only=True)
class Apgd(Attack):
    steps: int = _DEFAULT_STEPS
    targeted: bool = False
    """Maximize the targeted DLR loss instead of cross-entropy."""

    @property
    def name(self) -> str:
        base_name = "apgd-t" if self.targeted else "apgd-ce"
        if self.steps == _DEFAULT_STEPS:
            return base_name
        return f"{base_name}-{self.steps}"

    @property
    def needs_targets(self) -> bool:
        return self.targeted

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        if threat.norm == "l1":
            return init_l1_state(state, threat, self.steps)
        initial_iterate = threat.random_start(state["clean"])
        eps = state["eps"]
        return {
            **dict.fromkeys(("adversarial", "previous_iterate", "best_iterate"), initial_iterate),
            **dict.fromkeys(("best_loss", "checkpoint_loss"), torch.full_like(eps, -torch.inf)),
            "best_gradient": torch.zeros_like(initial_iterate),
            "previous_loss": torch.full_like(eps, torch.inf),
            "increase_count": torch.zeros_like(eps),
            "step_size": 2 * eps,
            "halved_at_checkpoint": torch.ones_like(state["success"]),
            "iteration": torch.zeros_like(state["sample_index"]),
        }

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        def compute_loss(logits: Tensor) -> Tensor:
            if self.targeted:
                return targeted_dlr_loss(logits, state["labels"], state["targets"])
            return shifted_cross_entropy(logits, state["labels"])

        clean = state["clean"]
        adversarial = state["adversarial"]
        iteration = state["iteration"]
        result = model.compute_input_gradient(adversarial, compute_loss)
        if threat.norm == "l1":
            return run_l1_iteration(state, result, threat, self.steps)
        logits, loss, gradient = result
        updates = record_success(state, logits, gradient)

        improved = loss > state["best_loss"]
        best_iterate = select_per_sample(improved, adversarial, state["best_iterate"])
        best_gradient = select_per_sample(improved, gradient, state["best_gradient"])
        best_loss = torch.where(improved, loss, state["best_loss"])

        window_length = compute_window_lengths(self.steps, clean.device)[iteration]
        is_checkpoint = window_length > 0
        increase_count = state["increase_count"] + (loss > state["previous_loss"])
        has_plateaued = ~state["halved_at_checkpoint"] & (best_loss <= state["checkpoint_loss"])
        should_halve = is_checkpoint & ((increase_count <= 0.75 * window_length) | has_plateaued)
        step_size = torch.where(should_halve, state["step_size"] / 2, state["step_size"])
        adversarial = select_per_sample(should_halve, best_iterate, adversarial)
        gradient = select_per_sample(should_halve, best_gradient, gradient)

        pgd_iterate = threat.step(adversarial, gradient, step_size, around=clean)
        momentum = broadcast_per_sample(0.25 * (iteration > 0))
        momentum_iterate = pgd_iterate + momentum * (2 * adversarial - state["previous_iterate"] - pgd_iterate)
        return updates | {
            "adversarial": threat.project(momentum_iterate, clean),
            "previous_iterate": adversarial,
            "best_iterate": best_iterate,
            "best_gradient": best_gradient,
            "best_loss": best_loss,
            "checkpoint_loss": torch.where(is_checkpoint, best_loss, state["checkpoint_loss"]),
            "previous_loss": loss,
            "increase_count": torch.where(is_checkpoint, 0, increase_count),
            "step_size": step_size,
            "halved_at_checkpoint": torch.where(is_checkpoint, should_halve, state["halved_at_checkpoint"]),
            "iteration": iteration + 1,
        }


def build_apgd_ce(eps: float, *, steps: int = _DEFAULT_STEPS) -> Apgd:
    return Apgd(steps=steps)


def build_apgd_t(eps: float, *, steps: int = _DEFAULT_STEPS) -> Apgd:
    return Apgd(steps=steps, targeted=True)
