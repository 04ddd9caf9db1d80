"""Minimum accuracies, which set the exit status of `fastadv eval`."""

from dataclasses import dataclass

from fastadv.config_parsing import format_flag
from fastadv.errors import require
from fastadv.evaluation.result import Evaluation

THRESHOLD_EXIT_STATUS = 3


def _describe_shortfall(kind: str, accuracy: float, minimum: float, sample_count: int) -> str:
    return (
        f"The {kind} accuracy is {accuracy:.2%} ({round(accuracy * sample_count):,} of {sample_count:,} images), "
        f"below --min-{kind}-accuracy {minimum:.10g}."
    )


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    min_robust_accuracy: float | None = None
    """Exit with status 3 if the robust accuracy is below this fraction, or if the verdict is masked."""
    min_clean_accuracy: float | None = None
    """Exit with status 3 if the clean accuracy is below this fraction."""

    def __post_init__(self) -> None:
        for name, minimum in vars(self).items():
            if minimum is None:
                continue
            message = f"{format_flag(name)} is {minimum:g}, but must be a fraction from 0 to 1."
            if 1 < minimum <= 100:
                message += f" For {minimum:g}%, write {minimum / 100:g}."
            require(0 <= minimum <= 1, message)

    def list_failures(self, result: Evaluation) -> list[str]:
        """Return one sentence for each threshold that `result` does not meet."""
        failures = []
        if self.min_clean_accuracy is not None and result.clean_accuracy < self.min_clean_accuracy:
            failures.append(_describe_shortfall("clean", result.clean_accuracy, self.min_clean_accuracy, result.n))
        if self.min_robust_accuracy is None:
            return failures
        if result.robust_accuracy < self.min_robust_accuracy:
            failures.append(_describe_shortfall("robust", result.robust_accuracy, self.min_robust_accuracy, result.n))
        if result.verdict == "masked":
            failures.append("The verdict is masked, so --min-robust-accuracy fails whatever the measured accuracy.")
        return failures
