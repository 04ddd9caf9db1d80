"""The JSON document that an experiment produces."""

from typing import Literal, NotRequired, TypedDict


class CellResult(TypedDict):
    mean: float | None
    unit: Literal["share", "l2", "seconds"]
    published: float | None
    deviation: NotRequired[float | None]
    values: NotRequired[list[float]]
    n: NotRequired[int | None]
    failed_seeds: NotRequired[int]
    masked_seeds: NotRequired[int]


class RowResult(TypedDict):
    name: str
    cells: list[CellResult]
    weights: NotRequired[str]
    epochs: NotRequired[str]
    epoch_seconds: NotRequired[float | None]


class PanelResult(TypedDict):
    title: str
    x_label: str
    log_x: bool
    shares: bool
    """Whether the y values are fractions."""
    lines: dict[str, list[tuple[float, float, float]]]
    """By label: each point's x, and the mean and standard deviation of its y over seeds."""


class ExperimentResult(TypedDict):
    """A table has `columns` and `rows`. A figure has `panels` and `picture`."""

    name: str
    title: str
    notes: list[str]
    scale: float
    machine: str
    columns: NotRequired[list[str]]
    rows: NotRequired[list[RowResult]]
    panels: NotRequired[list[PanelResult]]
    picture: NotRequired[str]
