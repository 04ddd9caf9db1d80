"""The content of a report."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastadv.evaluation.curves import Examples
from fastadv.evaluation.result import Evaluation


@dataclass(frozen=True)
class TrainingRecord:
    """What a run directory recorded during training."""

    config: dict[str, Any]
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    checkpoint: str
    stages: dict[str, dict[str, Tensor]]
    """The images that the method saved at the end of each curriculum stage."""


@dataclass(frozen=True)
class ModelReport:
    """The content of the page for one model."""

    name: str
    training: TrainingRecord | None
    """None for a model without a run directory."""
    classes: list[str]
    headline: Evaluation
    """An evaluation with the standard or the full suite."""
    others: list[Evaluation]
    curve_evaluation: Evaluation | None
    """An evaluation at several values of eps."""
    curve_images: int
    """The number of images behind `by_eps` and `by_steps`."""
    by_eps: list[tuple[float, float]]
    by_steps: list[tuple[float, float]]
    examples: Examples
