"""Projected gradient descent (PGD). FGSM, IFGSM and MI-FGSM are special cases of it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastadv.attacks.base import Attack, AttackState, record_success
from fastadv.attacks.losses import LOSSES
from fastadv.attacks.threat_model import ThreatModel
from fastadv.errors import require
from fastadv.runtime.classifier import Classifier

LossName = Literal["ce", "margin"]


def get_default_step_size(steps: int) -> float:
    """Return 2.5 / steps (Madry et al., 2018), clamped to [0.1, 1], in units of eps."""
    return min(1.0, max(2.5 / steps, 0.1))


def to_eps_units(size: float | None, eps: float) -> float | None:
    if size is None or eps == 0:
        return None
    return size / eps


@dataclass(frozen=True, kw_only=True)
class Pgd(Attack):
    relative_step_size: float | None = None
    """In units of eps."""
    relative_start_radius: float = 1.0
    """The radius of the random start, in units of eps."""
    loss: LossName = "ce"
    momentum: float = 0.0
    base_name: str = "pgd"
    supports_transfer = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.loss in LOSSES, f"Unknown loss {self.loss!r}. Use ce or margin.")
        require(self.relative_step_size is None or self.relative_step_size > 0, "step_size must be above zero.")
        require(0 <= self.relative_start_radius <= 1, "start_radius must be between 0 and eps.")

    @property
    def name(self) -> str:
        name = self.base_name
        if self.base_name != "fgsm":
            name += f"-{self.steps}"
        if self.loss != "ce":
            name += f"-{self.loss}"
        return name

    @property
    def cache_key(self) -> Hashable:
        return Pgd, self.loss, self.momentum

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        adversarial = state["clean"]
        if self.relative_start_radius:
            adversarial = threat.random_start(adversarial, self.relative_start_radius)
        relative_step_size = self.relative_step_size or get_default_step_size(self.steps)
        entries = {"adversarial": adversarial, "step_size": state["eps"] * relative_step_size}
        if self.momentum:
            entries["velocity"] = torch.zeros_like(state["clean"])
        return entries

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        logits, _, direction = model.compute_input_gradient(
            state["adversarial"], lambda logits: LOSSES[self.loss](logits, state["labels"])
        )
        return record_success(state, logits, direction) | self.take_step(state, direction, threat)

    def take_step(self, state: AttackState, direction: Tensor, threat: ThreatModel) -> AttackState:
        """Return the state entries after one projected step along the gradient `direction`."""
        updates = {}
        if self.momentum:
            l1_norm = direction.abs().sum((1, 2, 3), keepdim=True).clamp(min=1e-37)
            direction = self.momentum * state["velocity"] + direction / l1_norm
            updates["velocity"] = direction
        updates["adversarial"] = threat.step(state["adversarial"], direction, state["step_size"], around=state["clean"])
        return updates


def make_fgsm() -> Pgd:
    return Pgd(steps=1, relative_step_size=1.0, relative_start_radius=0.0, base_name="fgsm")


def make_ifgsm(steps: int, relative_step_size: float | None = None, momentum: float = 0.0) -> Pgd:
    if relative_step_size is None:
        relative_step_size = 1 / max(steps, 1)
    return Pgd(
        steps=steps,
        relative_step_size=relative_step_size,
        relative_start_radius=0.0,
        momentum=momentum,
        base_name="mi-fgsm" if momentum else "ifgsm",
    )


def build_fgsm(eps: float) -> Pgd:
    return make_fgsm()


def build_ifgsm(eps: float, *, steps: int = 10, step_size: float | None = None) -> Pgd:
    return make_ifgsm(steps, to_eps_units(step_size, eps))


def build_mi_fgsm(eps: float, *, steps: int = 10, step_size: float | None = None, momentum: float = 1.0) -> Pgd:
    return make_ifgsm(steps, to_eps_units(step_size, eps), momentum)


def build_pgd(
    eps: float,
    *,
    steps: int = 40,
    step_size: float | None = None,
    loss: LossName = "ce",
    start_radius: float | None = None,
) -> Pgd:
    relative_start_radius = to_eps_units(start_radius, eps)
    if relative_start_radius is None:
        relative_start_radius = 1.0
    return Pgd(
        steps=steps,
        relative_step_size=to_eps_units(step_size, eps),
        relative_start_radius=relative_start_radius,
        loss=loss,
    )
