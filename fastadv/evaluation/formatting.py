"""Formats an evaluation for the terminal and the report."""

from fastadv.attacks.threat_model import describe_threat
from fastadv.evaluation.result import Evaluation

_IMBALANCE_RATIO = 1.5


def format_threat(result: Evaluation) -> str:
    parts = ["no limit on the L2 change" if result.eps is None else describe_threat(result.eps, result.norm)]
    restrictions = result.restrictions or {}
    if "mask" in restrictions:
        parts.append(f"within a mask of {restrictions['mask']['pixel_count']:,} pixels")
    if "quantize" in restrictions:
        parts.append("rounded to 8 bits")
    if "target" in restrictions:
        parts.append(f"targeting class {restrictions['target']}")
    return ", ".join(parts)


def format_accuracy(accuracy: float, interval: tuple[float, float]) -> str:
    return f"{accuracy:.2%} (95% interval {interval[0]:.1%} to {interval[1]:.1%})"


def describe_attacks(result: Evaluation) -> str:
    attack_names = ", ".join(result.attacks)
    if len(result.attacks) > 1:
        attack_names = f"worst case over {attack_names}"
    prefix = "quick estimate: " if result.suite == "quick" else ""
    description = f"{prefix}{attack_names}; {format_threat(result)}; {result.n:,} images"
    if result.image_size:
        description += " of {}x{} pixels".format(*result.image_size)
    return description


def describe_coverage(result: Evaluation) -> str | None:
    """Return None unless the standard suite ran and some image survived its screen."""
    coverage = result.coverage
    if coverage is None or coverage.survivor_count == 0:
        return None
    survivors = f"{coverage.survivor_count:,} images that survived the screen"
    if coverage.fully_attacked_count == coverage.survivor_count:
        return f"The full attacks ran on all {survivors}."
    return (
        f"The full attacks ran on {coverage.fully_attacked_count:,} of the {survivors}: in order of margin until "
        f"{coverage.streak_length:,} in a row held, and on a random audit of {coverage.audit_count:,}, which held too. "
        f"The audit alone bounds the missed images at {coverage.max_missed_count:,} (95%). "
        "--suite full attacks them all."
    )


def describe_class_imbalance(result: Evaluation) -> str | None:
    """Return None unless the classes are uneven enough for plain accuracy to mislead."""
    class_sizes = [row["n"] for row in result.per_class]
    is_uneven = len(class_sizes) == 1 or max(class_sizes) >= _IMBALANCE_RATIO * min(class_sizes)
    if not is_uneven or result.majority_baseline is None:
        return None
    return (
        f"Balanced accuracy: {result.balanced_clean_accuracy:.2%} clean, {result.balanced_robust_accuracy:.2%} robust. "
        f"The classes are uneven: the majority baseline is {result.majority_baseline:.2%}."
    )


def get_accuracy_heading(result: Evaluation) -> str:
    return "Accuracy left after it" if result.cascade and len(result.attacks) > 1 else "Accuracy"
