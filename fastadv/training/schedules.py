"""Schedules as functions of a device tensor, so that a replayed step follows them."""

import torch
from torch import Tensor


def compute_step_decay(progress: Tensor) -> Tensor:
    return 0.2 ** (4 * progress).floor()


def compute_one_cycle(progress: Tensor) -> Tensor:
    # Starting above zero lets even a one-step run learn.
    return torch.minimum(0.04 + 0.96 * progress / 0.2, (1 - progress) / 0.8)


def compute_dropout_probability(progress: Tensor, initial: float, ratio: float) -> Tensor:
    """Line 6 of the SADS paper's Algorithm 1."""
    return initial * (1 - progress / ratio).clamp(min=0)


LEARNING_RATES = {"step": compute_step_decay, "one-cycle": compute_one_cycle}
