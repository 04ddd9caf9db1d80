"""The PGD loop of the training methods, which differ in objective, initialization and stopping rule."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastadv.attacks.algorithms.pgd import get_default_step_size
from fastadv.attacks.base import select_per_sample
from fastadv.attacks.losses import cross_entropy
from fastadv.attacks.threat_model import ThreatModel
from fastadv.data.dataset import Batch
from fastadv.runtime.classifier import Classifier


class PgdIterate(NamedTuple):
    images: Tensor
    logits: Tensor
    gradient: Tensor
    counter: Tensor
    """Per-sample state of the stopping rule, initially zero."""


StoppingRule = Callable[[PgdIterate], tuple[Tensor, Tensor]]
"""Returns the mask of samples that take this step, and the updated counter."""


class PgdResult(NamedTuple):
    images: Tensor
    counter: Tensor


def run_pgd(
    model: Classifier,
    batch: Batch,
    threat: ThreatModel,
    steps: int,
    step_size: float | Tensor | None = None,
    *,
    start: Tensor | None = None,
    objective: Callable[[Tensor], Tensor] | None = None,
    stopping_rule: StoppingRule | None = None,
    noise_std: float = 0.0,
) -> PgdResult:
    """Return the last iterate, computed in eval mode. By default, maximize cross-entropy from a uniform random start.

    `noise_std` is the standard deviation of Gaussian noise that is added before each step.
    """
    if step_size is None:
        step_size = threat.eps * get_default_step_size(steps)
    step_length = step_size if isinstance(step_size, Tensor) else torch.full_like(threat.eps, step_size)
    compute_loss = objective or (lambda logits: cross_entropy(logits, batch.labels))

    def run_step(adversarial: Tensor, counter: Tensor) -> tuple[Tensor, Tensor]:
        logits, _, gradient = model.compute_input_gradient(adversarial, compute_loss)
        step_origin = adversarial
        if noise_std:
            step_origin = adversarial + noise_std * threat.rng.sample_normal(adversarial)
        updated = threat.step(step_origin, gradient, step_length, around=batch.images)
        if stopping_rule is None:
            return updated, counter
        active_mask, counter = stopping_rule(PgdIterate(adversarial, logits, gradient, counter))
        return select_per_sample(active_mask, updated, adversarial), counter

    if start is None:
        start = threat.random_start(batch.images)
    initial_counter = batch.images.new_zeros(len(batch.images), dtype=torch.float32)
    return PgdResult(*model.repeat(steps, run_step, start, initial_counter))


def add_gaussian_init(images: Tensor, threat: ThreatModel) -> Tensor:
    """Add small Gaussian noise, since the KL divergence from the clean prediction has zero gradient at `images`."""
    return threat.project(images + 0.001 * threat.rng.sample_normal(images), images)
