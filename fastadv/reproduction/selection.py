"""Filters an experiment by --only, and enumerates its runs and cells."""

from collections.abc import Iterator
from dataclasses import replace

from fastadv.reproduction.config import ReproductionConfig
from fastadv.reproduction.experiment import AttackMetric, Cell, Experiment, Figure, History, RunSpec, Sweep, Table

CHECKPOINTS = ("last", "best")
"""Tables report both checkpoints. Figures report `last`, as the papers do."""


def list_line_runs(line: Sweep | History) -> list[RunSpec]:
    return [line.spec] if isinstance(line, History) else [cell.spec for cell in line.cells.values()]


def filter_experiment(experiment: Experiment, config: ReproductionConfig) -> Experiment | None:
    if isinstance(experiment, Table):
        rows = {name: cells for name, cells in experiment.rows.items() if config.is_selected(cells[0].spec)}
        return replace(experiment, rows=rows) if rows else None
    panels = [
        replace(panel, lines=lines)
        for panel in experiment.panels
        if (lines := {name: line for name, line in panel.lines.items() if config.is_selected(list_line_runs(line)[0])})
    ]
    return replace(experiment, panels=panels) if panels else None


def list_cells(experiment: Experiment) -> list[Cell]:
    if isinstance(experiment, Table):
        return [cell for cells in experiment.rows.values() for cell in cells]
    lines = (line for panel in experiment.panels for line in panel.lines.values())
    return [cell for line in lines if isinstance(line, Sweep) for cell in line.cells.values()]


def iterate_runs(experiment: Experiment) -> Iterator[RunSpec]:
    """Yield every run that `experiment` requires, including teachers and sources. Runs may repeat."""
    run_metric_pairs = [
        (cell.spec, cell.metric) for cell in list_cells(experiment) if isinstance(cell.metric, AttackMetric)
    ]
    specs = [spec for target, metric in run_metric_pairs for spec in (target, metric.source) if spec]
    if isinstance(experiment, Figure):
        specs += [spec for panel in experiment.panels for line in panel.lines.values() for spec in list_line_runs(line)]
    for spec in specs:
        yield from spec.iterate_with_dependencies()
