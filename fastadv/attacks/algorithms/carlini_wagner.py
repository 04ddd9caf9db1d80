"""Carlini and Wagner's L2 attack (2017): Adam on distance + penalty weight x hinge loss, in tanh space."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.base import Attack, AttackState, select_per_sample
from fastadv.attacks.losses import margin_loss
from fastadv.attacks.threat_model import ThreatModel
from fastadv.errors import require
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.layout import broadcast_per_sample

_MIN_MARGIN = 1e-4
"""The logit margin that a success requires, so that it does not depend on rounding."""


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Attack):
    """Binary search over each sample's penalty weight. A round ends early when that sample's loss plateaus.

    `steps` is the total over all `rounds`.
    """

    rounds: int
    lr: float
    is_minimum_norm = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.lr > 0, f"step_size is {self.lr}, but must be above zero.")

    @property
    def name(self) -> str:
        return "cw"

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        initial_latent = (0.999999 * (2 * state["clean"] - 1)).atanh()
        zeros = torch.zeros_like(state["eps"])
        return {
            **dict.fromkeys(("initial_latent", "latent"), initial_latent),
            **dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.zeros_like(initial_latent)),
            **dict.fromkeys(("lower_bound", "adam_step", "round_index"), zeros),
            **dict.fromkeys(("upper_bound", "min_distance", "checkpoint_loss"), zeros + torch.inf),
            **dict.fromkeys(("round_success", "finished"), torch.zeros_like(state["success"])),
            "adversarial": (initial_latent.tanh() + 1) / 2,
            "penalty_weight": zeros + 1e-3,
        }

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        def compute_hinge_loss(logits: Tensor) -> Tensor:
            return (2 * _MIN_MARGIN - margin_loss(logits, state["labels"])).relu()

        adversarial = state["adversarial"]
        penalty_weight = state["penalty_weight"]
        adam_step = state["adam_step"] + 1
        logits, hinge_loss, hinge_gradient = model.compute_input_gradient(adversarial, compute_hinge_loss)
        is_finite = (hinge_gradient.sum((1, 2, 3)) + logits.sum(1)).isfinite()
        perturbation = adversarial - state["clean"]
        distance = perturbation.square().sum((1, 2, 3))
        misclassified = hinge_loss < _MIN_MARGIN
        improved = misclassified & (distance < state["min_distance"]) & ~state["finished"]

        pixel_gradient = 2 * perturbation + broadcast_per_sample(penalty_weight) * hinge_gradient.nan_to_num(0, 0, 0)
        latent_gradient = pixel_gradient * 2 * adversarial * (1 - adversarial)
        exp_avg = state["exp_avg"].lerp(latent_gradient, 0.1)
        exp_avg_sq = state["exp_avg_sq"].lerp(latent_gradient.square(), 0.001)
        denominator = (exp_avg_sq / broadcast_per_sample(1 - 0.999**adam_step)).sqrt() + 1e-8
        latent = state["latent"] - self.lr * exp_avg / broadcast_per_sample(1 - 0.9**adam_step) / denominator

        steps_per_round = self.steps // self.rounds
        loss = distance + penalty_weight * hinge_loss
        is_checkpoint = adam_step % max(steps_per_round // 10, 1) == 0
        has_plateaued = is_checkpoint & (loss > 0.9999 * state["checkpoint_loss"])
        is_round_end = (adam_step >= steps_per_round) | has_plateaued
        checkpoint_loss = torch.where(is_checkpoint, loss, state["checkpoint_loss"])

        round_success = state["round_success"] | misclassified
        lower_bound = torch.where(is_round_end & ~round_success, penalty_weight, state["lower_bound"])
        upper_bound = torch.where(is_round_end & round_success, penalty_weight, state["upper_bound"])
        next_weight = torch.where(upper_bound.isinf(), 10 * penalty_weight, (lower_bound + upper_bound) / 2)
        latent = select_per_sample(is_round_end, state["initial_latent"], latent)
        round_index = state["round_index"] + is_round_end
        return {
            "best_adversarial": select_per_sample(improved, adversarial, state["best_adversarial"]),
            "success": state["success"] | improved,
            "has_nonfinite_gradient": state["has_nonfinite_gradient"] | ~is_finite,
            "min_distance": torch.where(improved, distance, state["min_distance"]),
            "adversarial": (latent.tanh() + 1) / 2,
            "latent": latent,
            "exp_avg": exp_avg * broadcast_per_sample(~is_round_end),
            "exp_avg_sq": exp_avg_sq * broadcast_per_sample(~is_round_end),
            "adam_step": adam_step * ~is_round_end,
            "checkpoint_loss": torch.where(is_round_end, torch.inf, checkpoint_loss),
            "round_success": round_success & ~is_round_end,
            "lower_bound": lower_bound,
            "upper_bound": upper_bound,
            "penalty_weight": torch.where(is_round_end, next_weight, penalty_weight),
            "round_index": round_index,
            "finished": round_index >= self.rounds,
        }


def build_carlini_wagner(eps: float, *, steps: int = 1000, rounds: int = 9, step_size: float = 0.01) -> CarliniWagner:
    require(steps >= 1 and rounds >= 1, f"steps is {steps} and rounds is {rounds}, but both must be 1 or more.")
    return CarliniWagner(steps=steps * rounds, rounds=rounds, lr=step_size)
