from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from fastadv.attacks.base import select_per_sample
from fastadv.config_parsing import bounded_field
from fastadv.data.dataset import Batch
from fastadv.methods.base import Context, PerSample
from fastadv.methods.consistent_fgsm import ConsistentFgsm

_MIN_GRADIENT_SCALE = 1e-30


@dataclass(frozen=True, kw_only=True)
class FgsmPgi(ConsistentFgsm):
    """Prior-guided initialization (Jia et al., 2022): one step from the image's perturbation of earlier epochs."""

    beta: float = bounded_field(10.0, 0)
    """The weight of the mean squared change in the logits (the paper's lambda)."""
    prior_momentum: float = bounded_field(0.3, 0, 1)
    """The decay of the accumulated gradient that moves each stored perturbation."""
    reset_interval: float = bounded_field(0.4, 0.001, 1)
    """The fraction of the run after which the stored perturbations become random again."""
    label_smoothing: float = bounded_field(0.4, 0, 1, exclude_high=True)
    """The fraction of each label that is spread over all classes, in the attack too."""

    def setup(self, example: Batch) -> dict[str, Any]:
        return {
            "perturbation": PerSample(torch.zeros_like(example.images, dtype=torch.bfloat16)),
            "momentum": PerSample(torch.zeros_like(example.images, dtype=torch.bfloat16)),
            "interval_index": PerSample(torch.full((len(example.images),), -1)),
        }

    def step(self, context: Context) -> None:
        images, labels = context.batch
        threat = context.threat
        state = context.state
        interval_index = (context.progress / self.reset_interval).long()
        has_prior = state["interval_index"] == interval_index
        random_start = threat.step(images, threat.rng.sample_uniform(images) - 0.5)
        start = select_per_sample(has_prior, threat.project(images + state["perturbation"], images), random_start)
        start_logits, logits, gradient = self.compute_logit_pair(context, start)

        normalized_gradient = gradient / gradient.abs().mean().clamp(min=_MIN_GRADIENT_SCALE)
        decay = self.prior_momentum * has_prior[:, None, None, None]
        # A step that overflows in fp16 is skipped, and must not leave NaN in the state.
        momentum = normalized_gradient.nan_to_num() + decay * state["momentum"]
        state["perturbation"].copy_(threat.step(start, momentum, around=images) - images)
        state["momentum"].copy_(momentum)
        state["interval_index"].copy_(interval_index)
        context.update(self.cross_entropy(logits, labels) + self.beta * functional.mse_loss(logits, start_logits))
