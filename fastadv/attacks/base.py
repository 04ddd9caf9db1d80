"""The interface of an iterative attack: an initial state, and a step that is a function of tensors."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastadv.attacks.losses import is_misclassified
from fastadv.attacks.threat_model import ThreatModel
from fastadv.errors import require
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.layout import broadcast_per_sample

AttackState = dict[str, Tensor]
"""Tensors with one row per sample, so that the active set can be compacted between iterations.

The runner provides `clean`, `labels`, `eps` and `sample_index`. The attack maintains `adversarial`, the next iterate.
`record_success` maintains `best_adversarial`, `success` and `has_nonfinite_gradient`. An attack that continues after
a success adds `finished`.
"""
MAX_STEPS = 1_000_000
MAX_RESTARTS = 100_000
"""Schedules and lists of runs are allocated in advance, so these two limits bound their memory."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    steps: int
    is_minimum_norm: ClassVar[bool] = False
    """Whether it minimizes the L2 norm of the perturbation, with no eps bound."""
    supports_transfer: ClassVar[bool] = False
    """Whether its last iterate on a source model is a meaningful black-box attack."""
    uses_gradients: ClassVar[bool] = True
    passes_per_step: ClassVar[int] = 2
    """Forward and backward passes in one `step`."""
    max_compaction_interval: ClassVar[int] = 10
    """The maximum number of iterations before finished samples are removed from the active set."""

    def __post_init__(self) -> None:
        is_valid = isinstance(self.steps, int) and 1 <= self.steps <= MAX_STEPS
        require(is_valid, f"steps is {self.steps}, but must be 1 or more, up to {MAX_STEPS:,}.")

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def cache_key(self) -> Hashable:
        """Attacks with equal keys have the same `step`, and share one traced program."""
        return self

    @property
    def needs_targets(self) -> bool:
        """Whether it runs once per target class, which it reads from the state's `targets`."""
        return False

    @property
    def rows_per_sample(self) -> int:
        """How many images one `step` passes to the model for each sample, as blocks of one row per sample."""
        return 1

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        """Return the attack-specific state entries, including `adversarial`."""
        raise NotImplementedError

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        """Evaluate `adversarial`, and return the updated state entries."""
        raise NotImplementedError


def select_per_sample(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` with one `condition` value per sample."""
    return torch.where(broadcast_per_sample(condition), if_true, if_false)


def select_rows(state: AttackState, rows: Tensor | slice) -> AttackState:
    return {name: tensor[rows] for name, tensor in state.items()}


def record_success(state: AttackState, logits: Tensor, gradient: Tensor | None = None) -> AttackState:
    """Return the state entries that record whether `adversarial` is misclassified and `gradient` is finite."""
    misclassified = is_misclassified(logits, state["labels"])
    updates = {
        "best_adversarial": select_per_sample(misclassified, state["adversarial"], state["best_adversarial"]),
        "success": state["success"] | misclassified,
    }
    if gradient is not None:
        updates["has_nonfinite_gradient"] = state["has_nonfinite_gradient"] | ~gradient.sum((1, 2, 3)).isfinite()
    return updates
