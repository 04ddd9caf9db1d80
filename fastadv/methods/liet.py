import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context
from fastadv.methods.consistent_fgsm import ConsistentFgsm

_GRAY_LEVEL = 0.5
_MIN_NOISE_FRACTION = 0.1
_MAX_NOISE_FRACTION = 0.5


def _compute_js_divergence(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    log_probabilities = torch.stack([first_logits, second_logits]).log_softmax(2)
    log_mixture = log_probabilities.logsumexp(0) - math.log(2)
    return (log_probabilities.exp() * (log_probabilities - log_mixture)).sum(2).mean()


def _compute_class_perturbations(context: Context) -> Tensor:
    """Return for each sample the one-step perturbation of a gray image, away from the sample's class."""
    images, labels = context.batch
    gray = torch.full_like(images, _GRAY_LEVEL)
    class_count = context.model.predict(gray[:1]).shape[1]
    if class_count < len(labels):
        classes = torch.arange(class_count, device=labels.device)
        gradient = context.model.input_gradient(gray[:class_count], classes).index_select(0, labels)
    else:
        gradient = context.model.input_gradient(gray, labels)
    return context.threat.step(gray, gradient) - gray


def _sample_start(context: Context) -> Tensor:
    images = context.batch.images
    threat = context.threat
    gray = torch.full_like(images, _GRAY_LEVEL)
    first_pixels = images[:, :1, :1, :1]
    fraction_range = _MAX_NOISE_FRACTION - _MIN_NOISE_FRACTION
    noise_fraction = _MIN_NOISE_FRACTION + fraction_range * threat.rng.sample_uniform(first_pixels)
    is_noise = threat.rng.sample_uniform(images) < noise_fraction
    perturbation = torch.where(is_noise, threat.random_start(gray) - gray, _compute_class_perturbations(context))
    signs = torch.where(threat.rng.sample_uniform(first_pixels) < 0.5, -1.0, 1.0)
    return threat.project(images + signs * perturbation, images)


@dataclass(frozen=True, kw_only=True)
class Liet(ConsistentFgsm):
    """Label information elimination training (ICCV 2025): one step from a class's perturbation, with a JS penalty."""

    beta: float = bounded_field(100.0, 0)
    """The final weight of the Jensen-Shannon divergence (the paper's lambda). It rises from zero over the run."""
    label_smoothing: float = bounded_field(2 / 3, 0, 1, exclude_high=True)
    """The fraction of each label that is spread over all classes, in the attack too."""

    def step(self, context: Context) -> None:
        start_logits, logits, _ = self.compute_logit_pair(context, _sample_start(context))
        penalty = self.beta * context.progress * _compute_js_divergence(start_logits, logits)
        context.update(self.cross_entropy(logits, context.batch.labels) + penalty)
