"""Accuracy as a function of eps and of attack steps, and adversarial examples for the report."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from fastadv.attacks.algorithms.pgd import Pgd
from fastadv.attacks.losses import gather_class_logits, is_misclassified
from fastadv.attacks.runner import AttackRunner
from fastadv.data.dataset import Batch
from fastadv.metrics import compute_fraction

STEP_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_EPS_FACTORS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4)
CURVE_STEPS = 40


def compute_accuracy_by_eps(runner: AttackRunner, batch: Batch, eps: float) -> list[tuple[float, float]]:
    """Attack each eps independently, so that a curve that does not decrease indicates gradient masking."""
    correct = ~is_misclassified(runner.compute_logits(batch.images), batch.labels)
    channels, height, width = batch.images.shape[1:]
    max_eps = runner.constraints.get_max_eps((channels, height, width))
    eps_values = {min(factor * (eps or 8 / 255), max_eps) for factor in _EPS_FACTORS}
    points = [(0.0, compute_fraction(correct))]
    for eps_value in sorted(eps_values):
        result = runner.run(Pgd(steps=CURVE_STEPS), batch, eps_value, active_mask=correct)
        points.append((eps_value, compute_fraction(correct & result.robust)))
    return points


def compute_accuracy_by_steps(runner: AttackRunner, batch: Batch, eps: float) -> list[tuple[float, float]]:
    """Return the accuracy at each of `STEP_COUNTS` during one PGD run with step size eps / 10."""
    robust = ~is_misclassified(runner.compute_logits(batch.images), batch.labels)
    points = []
    state_overrides: dict[str, Tensor] = {}
    for start_step, end_step in pairwise((0, *STEP_COUNTS)):
        attack = Pgd(steps=end_step - start_step, relative_step_size=0.1)
        result = runner.run(attack, batch, eps, active_mask=robust, state_overrides=state_overrides)
        robust = robust & result.robust
        state_overrides = {"adversarial": result.images}
        points.append((float(end_step), compute_fraction(robust)))
    return points


class Examples(NamedTuple):
    clean: Tensor
    adversarial: Tensor
    saliency: Tensor
    """The gradient of the true class's logit."""
    labels: Tensor
    clean_predictions: Tensor
    adversarial_predictions: Tensor


def generate_examples(runner: AttackRunner, batch: Batch, eps: float) -> Examples:
    adversarial = runner.run(Pgd(steps=CURVE_STEPS), batch, eps, keep="latest").images
    logits, _, saliency = runner.reference_model.compute_input_gradient(
        batch.images, lambda logits: gather_class_logits(logits, batch.labels)
    )
    adversarial_predictions = runner.compute_logits(adversarial).argmax(1)
    tensors = (batch.images, adversarial, saliency, batch.labels, logits.argmax(1), adversarial_predictions)
    return Examples(*(tensor.cpu() for tensor in tensors))
