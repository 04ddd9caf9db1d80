"""Rounds adversarial images to 8 bits without leaving the eps-ball."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastadv.attacks.threat_model import AttackNorm
from fastadv.runtime.classifier import Classifier, GradientResult, Objective
from fastadv_kernels.layout import broadcast_per_sample

MAX_LEVEL = 255
LEVEL_TOLERANCE = 1e-3
"""A value this close to an integer level differs from it only by fp32 rounding."""
_EPS_TOLERANCE = 1e-6
"""Relative. Without it, an eps of 8/255 in fp32 could allow only 7 levels."""


def _round_within_radius(magnitudes: Tensor, radius: Tensor, order: int) -> Tensor:
    """Round every entry down, and then as many up as the ball of the L`order` norm allows, best value first."""
    rounded_down = magnitudes.floor()
    fractions = magnitudes - rounded_down
    # In L2, this is the order in which entries round up when all are scaled by a growing factor.
    priorities = fractions if order == 1 else magnitudes / (rounded_down + 0.5)
    is_fractional = fractions > LEVEL_TOLERANCE
    ranking = (priorities * is_fractional).argsort(dim=1, descending=True, stable=True)
    levels = rounded_down.long()
    extra_costs = ((levels + 1) ** order - levels**order) * is_fractional
    total_costs = (levels**order).sum(1, keepdim=True) + extra_costs.gather(1, ranking).cumsum(1)
    is_affordable = torch.zeros_like(is_fractional).scatter(1, ranking, total_costs <= radius**order)
    return rounded_down + (is_affordable & is_fractional)


def quantize_images(images: Tensor, clean: Tensor, eps: Tensor, norm: AttackNorm) -> Tensor:
    """Return 8-bit images within `eps` of the 8-bit `clean` images. A value that equals `clean` stays unchanged."""
    clean_levels = (clean * MAX_LEVEL).round()
    perturbation = (images - clean) * MAX_LEVEL
    radius = eps * (MAX_LEVEL * (1 + _EPS_TOLERANCE))
    if norm == "linf":
        magnitudes = perturbation.abs().round().minimum(broadcast_per_sample(radius.floor()))
    else:
        order = 1 if norm == "l1" else 2
        magnitudes = _round_within_radius(perturbation.abs().flatten(1), radius.reshape(-1, 1), order)
    levels = clean_levels + perturbation.sign() * magnitudes.view(images.shape)
    # With a scalar divisor, CUDA multiplies by the reciprocal, which differs in the last bit from a loaded image.
    return levels / torch.full_like(levels, MAX_LEVEL)


class QuantizedInputClassifier(Classifier):
    """Evaluates `model` on rounded images, with a straight-through gradient.

    The attack's own iterate stays continuous, so that steps smaller than one level accumulate.
    """

    def __init__(self, model: Classifier, quantize: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model.module, model.execution, model.rng)
        self._model = model
        self._quantize = quantize

    def predict(self, images: Tensor) -> Tensor:
        return self._model.predict(self._quantize(images))

    def compute_input_gradient(self, images: Tensor, objective: Objective, *, training: bool = False) -> GradientResult:
        return self._model.compute_input_gradient(self._quantize(images), objective, training=training)
