"""When to validate, which weights are best, and whether training has collapsed (catastrophic overfitting)."""

import math
from dataclasses import dataclass, field

from fastadv.metrics import ValidationMetrics

VALIDATION_PGD_STEPS = 10
VALIDATION_BATCH_SIZE = 128
_VALIDATION_PASSES = 2 * VALIDATION_PGD_STEPS + 7
"""Forward-pass equivalents for each sample: PGD, FGSM, and five passes to score them."""
_VALIDATION_COST_FRACTION = 0.03
"""Of the run's counted passes. Validation is partly untraced, so it takes a little more of the time."""
_MAX_VALIDATION_COUNT = 50
_MIN_VALIDATION_SIZE = 32
_MAX_VALIDATION_SIZE = 1024
_COLLAPSE_ACCURACY_DROP = 0.20
_COLLAPSE_FGSM_GAP = 0.30


def choose_validation_size(sample_count: int, passes_per_sample: float | None) -> int:
    """Return the size at which six validations, or one in a very short run, cost 3% of the training FLOPs.

    It is 32 to 1,024, and at most 10% of `sample_count`. If `passes_per_sample` is unknown, it is one batch.
    """
    affordable = VALIDATION_BATCH_SIZE
    if passes_per_sample:
        affordable = int(_VALIDATION_COST_FRACTION * sample_count * passes_per_sample / _VALIDATION_PASSES)
    batch_count = max(1, round(affordable / 6 / VALIDATION_BATCH_SIZE))
    size = min(batch_count * VALIDATION_BATCH_SIZE, max(affordable, _MIN_VALIDATION_SIZE))
    return max(1, min(size, _MAX_VALIDATION_SIZE, sample_count // 10))


def schedule_validations(
    total_steps: int, passes_per_step: float, validation_size: int, count: int | None = None
) -> set[int]:
    """Return `count` evenly spaced steps, the last step included. By default, as many as 3% of the FLOPs cover."""
    affordable = int(_VALIDATION_COST_FRACTION * total_steps * passes_per_step / (_VALIDATION_PASSES * validation_size))
    count = min(count or max(1, min(affordable, _MAX_VALIDATION_COUNT)), total_steps)
    return {math.ceil(total_steps * index / count) for index in range(1, count + 1)}


@dataclass
class Monitor:
    adversarial: bool
    validations: list[tuple[int, ValidationMetrics]] = field(default_factory=list)
    """Each validation's step and metrics."""
    warm_up_steps: float = 0
    """Until then the training eps is below the validation eps, which can look like a collapse."""
    prefers_later: bool = False
    """Whether a later validation is the best unless an earlier one exceeds it by two standard errors."""

    def _get_sort_key(self, metrics: ValidationMetrics) -> tuple[bool, float, float]:
        robust_accuracy = metrics.robust_accuracy if self.adversarial else 0
        # No attack changes a constant prediction, and that must not outrank a model that has learned something.
        return not metrics.constant, robust_accuracy, metrics.clean_accuracy

    def select_best(self) -> tuple[int, ValidationMetrics]:
        """Return the best validation's step and metrics. Ties go to the later one."""
        top_step, top = max(reversed(self.validations), key=lambda entry: self._get_sort_key(entry[1]))
        if not self.prefers_later:
            return top_step, top
        # The maximum of many noisy validations is about two standard errors too high.
        variance = max(top.robust_accuracy * (1 - top.robust_accuracy), 0.02)
        threshold = top.robust_accuracy - 2 * math.sqrt(variance / top.n)
        for index, (step, metrics) in reversed(list(enumerate(self.validations))):
            is_healthy = not (metrics.constant or self.detect_collapse(index))
            if step > top_step and is_healthy and metrics.robust_accuracy >= threshold:
                return step, metrics
        return top_step, top

    def detect_collapse(self, index: int = -1) -> str | None:
        """Return why the validation at `index` counts as a collapse, or None."""
        if not (self.adversarial and self.validations) or self.validations[index][0] < self.warm_up_steps:
            return None
        history = [metrics for _, metrics in self.validations[: index % len(self.validations) + 1]]
        latest = history[-1]
        peak = max((metrics.robust_accuracy for metrics in history if not metrics.constant), default=0)
        # With under 50 validation images, sampling noise alone could exceed the usual thresholds.
        noise = math.sqrt(2 / latest.n)
        if latest.fgsm_accuracy - latest.robust_accuracy >= max(_COLLAPSE_FGSM_GAP, noise) - 1e-9:
            accuracies = f"{latest.fgsm_accuracy:.1%} under FGSM but {latest.robust_accuracy:.1%} under PGD"
            return f"validation accuracy is {accuracies}"
        if peak - latest.robust_accuracy >= max(_COLLAPSE_ACCURACY_DROP, noise) - 1e-9:
            return f"validation accuracy under {latest.attack} fell from {peak:.1%} to {latest.robust_accuracy:.1%}"
        return None

    def find_first_collapse_step(self) -> int | None:
        collapsed_steps = (step for index, (step, _) in enumerate(self.validations) if self.detect_collapse(index))
        return next(collapsed_steps, None)
