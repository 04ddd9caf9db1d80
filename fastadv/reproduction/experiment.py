"""The dataclasses that define an experiment."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RunSpec:
    """A training run: the data set's preset, overridden by `options`."""

    method: str
    data: str
    options: Mapping[str, Any] = field(default_factory=dict)
    dependencies: Mapping[str, Sequence["RunSpec"]] = field(default_factory=dict)
    """Options that name other runs: teacher, source or probe_source."""

    def iterate_with_dependencies(self) -> Iterator["RunSpec"]:
        for specs in self.dependencies.values():
            for spec in specs:
                yield from spec.iterate_with_dependencies()
        yield self


@dataclass(frozen=True)
class AttackMetric:
    """One number from `fastadv eval`."""

    options: Mapping[str, Any]
    key: str = "robust_accuracy"
    """A field of the result, or the name of one of its attacks."""
    source: RunSpec | None = None
    costly: bool = False
    """Whether the image count is --costly-limit instead of --limit."""


@dataclass(frozen=True)
class EpochSeconds:
    """The epoch time that `fastadv bench` measures. It requires no trained run."""


@dataclass(frozen=True)
class Cell:
    spec: RunSpec
    metric: AttackMetric | EpochSeconds
    published: float | None = None
    """The published value, in which accuracies are percentages."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[Cell]]
    """The cells of a row share one method."""
    note: str = ""


@dataclass(frozen=True)
class Sweep:
    """A series with one cell for each value of an option."""

    cells: Mapping[float, Cell]
    complement: bool = False
    """Whether to plot the attack's success rate instead of the accuracy."""


@dataclass(frozen=True)
class History:
    """A series of one logged metric over epochs."""

    spec: RunSpec
    path: Sequence[str | int]
    """The nested keys of the metric in a record of metrics.jsonl."""


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    lines: Mapping[str, Sweep | History]
    log_x: bool = False


@dataclass(frozen=True)
class Figure:
    title: str
    panels: Sequence[Panel]
    note: str = ""


Experiment = Table | Figure
