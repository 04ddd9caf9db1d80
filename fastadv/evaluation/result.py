"""The result of an evaluation. Field names are JSON keys."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypedDict

Verdict = Literal["sound", "masked", "unchecked"]


class MaskSummary(TypedDict):
    pixel_count: int
    digest: str
    """Of the selected pixels' coordinates."""


class Restrictions(TypedDict, total=False):
    mask: MaskSummary
    quantize: bool
    target: str
    """The name of the class that the attacks had to reach."""


class ClassAccuracy(TypedDict):
    name: str
    n: int
    clean_accuracy: float
    robust_accuracy: float


class CurvePoint(TypedDict):
    eps: float
    robust_accuracy: float


@dataclass(frozen=True)
class Coverage:
    """Which images the standard suite gave the full attacks."""

    survivor_count: int
    """The images that withstood the screen and its restarts."""
    fully_attacked_count: int
    streak_length: int
    """The search in order of margin ends after this many consecutive images have held."""
    audit_count: int
    """The size of the random sample of the other survivors. All of it held."""
    max_missed_count: int
    """The audit's 95% upper bound on the images that count as robust, but that the full attacks would break."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    finding: str
    """One sentence, with the supporting counts."""


@dataclass(frozen=True)
class Evaluation:
    """Accuracies are fractions. `robust_accuracy` is the fraction of images on which every attack failed."""

    suite: str
    norm: str
    eps: float | None
    """None for an attack with no eps bound."""
    n: int
    clean_accuracy: float
    robust_accuracy: float
    clean_interval: tuple[float, float]
    robust_interval: tuple[float, float]
    attacks: dict[str, float]
    """Accuracy by attack. In a cascade, the accuracy after that attack and all earlier ones."""
    cascade: bool
    verdict: Verdict
    reason: str
    checks: list[Check]
    per_class: list[ClassAccuracy]
    notes: list[str]
    seconds: float
    success_rate: float | None = None
    """For DeepFool and C&W: the fraction of all images that are misclassified after the attack."""
    mean_l2: float | None = None
    """For DeepFool and C&W: over the images that were classified correctly and on which the attack succeeded."""
    provenance: dict[str, Any] = field(default_factory=dict)
    image_size: list[int] | None = None
    """The height and width of the attacked images. This field and those below are None in results of version 0.1."""
    balanced_clean_accuracy: float | None = None
    """The mean of the per-class accuracies."""
    balanced_robust_accuracy: float | None = None
    majority_baseline: float | None = None
    """The accuracy, clean and robust, of always predicting the most frequent class."""
    coverage: Coverage | None = None
    """For the standard suite."""
    curve: list[CurvePoint] | None = None
    """With several values of eps, in ascending order. The other fields are for the largest."""
    restrictions: Restrictions | None = None
    """None unless more than the norm and eps limited the attacks."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Evaluation":
        checks = [Check(**check) for check in values["checks"]]
        coverage = Coverage(**values["coverage"]) if values.get("coverage") else None
        return replace(cls(**values), checks=checks, coverage=coverage)
