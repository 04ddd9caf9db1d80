"""Runs experiments and returns their results as JSON documents."""

import operator
import statistics
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from fastadv.atomic_io import write_atomically, write_json
from fastadv.device import describe_device
from fastadv.errors import make_unknown_choice_error, require
from fastadv.evaluation.autoattack import require_autoattack
from fastadv.report.plots import plot_line_panels
from fastadv.reproduction.config import ReproductionConfig
from fastadv.reproduction.experiment import (
    AttackMetric,
    Cell,
    Experiment,
    History,
    Panel,
    RunSpec,
    Sweep,
    Table,
)
from fastadv.reproduction.figures import FIGURES
from fastadv.reproduction.result import CellResult, ExperimentResult, PanelResult, RowResult
from fastadv.reproduction.run_cache import RunCache
from fastadv.reproduction.selection import CHECKPOINTS, filter_experiment, iterate_runs, list_cells
from fastadv.reproduction.tables import TABLES
from fastadv.training.presets import PRESETS

EXPERIMENTS: dict[str, Experiment] = {**TABLES, **FIGURES}


def select_experiments(names: Sequence[str], config: ReproductionConfig) -> dict[str, Experiment]:
    selected = {}
    for name in EXPERIMENTS if "all" in names else names:
        if name not in EXPERIMENTS:
            raise make_unknown_choice_error("table or figure", name, [*EXPERIMENTS, "all"])
        if experiment := filter_experiment(EXPERIMENTS[name], config):
            selected[name] = experiment
        else:
            require("all" in names, f"--only {','.join(config.only)} leaves nothing of {name}.")
    require(selected, f"--only {','.join(config.only)} leaves nothing to run.")
    return selected


def _measure_cell(cache: RunCache, cell: Cell, checkpoint: str) -> CellResult:
    """Average over seeds; failed seeds are excluded and counted. All accuracies are returned as fractions."""
    if not isinstance(cell.metric, AttackMetric):
        return {"mean": cache.measure_epoch_seconds(cell.spec), "unit": "seconds", "published": cell.published}
    results = [cache.evaluate_run(cell.spec, seed, cell.metric, checkpoint) for seed in range(cache.config.seeds)]
    successful_results = [result | result["attacks"] for result in results if result]
    values = [result[cell.metric.key] for result in successful_results if result[cell.metric.key] is not None]
    is_fraction = cell.metric.key != "mean_l2"
    return {
        "mean": statistics.mean(values) if values else None,
        "deviation": statistics.stdev(values) if len(values) > 1 else None,
        "values": values,
        "unit": "share" if is_fraction else "l2",
        "published": cell.published / 100 if is_fraction and cell.published else cell.published,
        "n": successful_results[0]["n"] if successful_results else None,
        "failed_seeds": len(results) - len(successful_results),
        "masked_seeds": sum(result["verdict"] == "masked" for result in successful_results),
    }


def _format_epochs(cache: RunCache, spec: RunSpec) -> str:
    preset_epochs = PRESETS[spec.data].settings["epochs"]
    epochs = cache.get_epochs(spec)
    return str(preset_epochs) if epochs == preset_epochs else f"{epochs:.3g} of {preset_epochs}"


def _iterate_rows(cache: RunCache, table: Table) -> Iterator[RowResult]:
    for name, cells in table.rows.items():
        if not isinstance(cells[0].metric, AttackMetric):
            yield {"name": name, "cells": [_measure_cell(cache, cell, "last") for cell in cells]}
            continue
        runs = cache.get_runs(cells[0].spec)
        # The median is insensitive to epochs that other processes slowed down.
        epoch_seconds = [seconds for run in runs for seconds in run.summary["epoch_seconds"]]
        median_seconds = statistics.median(epoch_seconds) if epoch_seconds else None
        for checkpoint in CHECKPOINTS:
            yield {
                "name": name,
                "weights": checkpoint,
                "epochs": _format_epochs(cache, cells[0].spec),
                "epoch_seconds": median_seconds,
                "cells": [_measure_cell(cache, cell, checkpoint) for cell in cells],
            }


def _get_nested_value(record: Any, path: Sequence[str | int]) -> Any:
    return reduce(operator.getitem, path, record) if path[0] in record else None


def _compute_points(cache: RunCache, line: Sweep | History) -> list[tuple[float, float, float]]:
    """Return each point's x, with the mean and standard deviation of its y over seeds."""
    values: dict[float, list[float]] = {}
    if isinstance(line, Sweep):
        for x, cell in line.cells.items():
            accuracies = _measure_cell(cache, cell, "last")["values"]
            values[x] = [1 - accuracy if line.complement else accuracy for accuracy in accuracies]
    else:
        for run in cache.get_runs(line.spec):
            for record in run.metrics:
                if (value := _get_nested_value(record, line.path)) is not None:
                    values.setdefault(record["epoch"], []).append(value)
    return [(x, statistics.mean(ys), statistics.stdev(ys) if len(ys) > 1 else 0.0) for x, ys in values.items() if ys]


def _compute_panel(cache: RunCache, panel: Panel) -> PanelResult:
    return {
        "title": panel.title,
        "x_label": panel.x_label,
        "log_x": panel.log_x,
        "shares": isinstance(next(iter(panel.lines.values())), Sweep),
        "lines": {label: _compute_points(cache, line) for label, line in panel.lines.items()},
    }


def describe_scales(config: ReproductionConfig) -> str:
    default_label = "other runs" if config.scale_overrides else "all runs"
    scales = config.scale_overrides | {default_label: config.scale}
    scale_text = ", ".join(f"{scale:.3g} for {name}" for name, scale in scales.items())
    return f"SHORTENED to a fraction of the paper's epochs: {scale_text}."


def _list_deviations(cache: RunCache, experiment: Experiment) -> list[str]:
    """Return a note for each way in which this differs from the paper's experiment."""
    config = cache.config
    specs = list(iterate_runs(experiment))
    metrics = [cell.metric for cell in list_cells(experiment) if isinstance(cell.metric, AttackMetric)]
    notes = []
    if any(config.get_scale(spec) < 1 for spec in specs):
        notes.append(describe_scales(config))
    if config.model:
        notes.append(f"Every network is {config.model}, and not the paper's.")
    if image_counts := sorted({config.get_image_count(metric.costly) for metric in metrics}, reverse=True):
        count_text = " or ".join(f"{count:,}" for count in image_counts)
        notes.append(f"Scored on the first {count_text} test images.")
    if specs:
        notes.append(f"The mean and deviation of {config.seeds} seeds." if config.seeds > 1 else "One seed.")
    if replaced_datasets := sorted({spec.data for spec in specs} & set(config.data_paths)):
        notes.append(f"From a copy given with --data: {', '.join(replaced_datasets)}.")
    if experiment.note:
        notes.append(experiment.note)
    return notes


def _list_failures(cache: RunCache, experiment: Experiment) -> list[str]:
    runs = ((spec, seed) for spec in iterate_runs(experiment) for seed in range(cache.config.seeds))
    failed_names = dict.fromkeys(cache.get_run_directory(*run).name for run in runs if cache.get_run(*run) is None)
    return (
        [f"FAILED to learn, or needed a run that did, and left out: {', '.join(failed_names)}."] if failed_names else []
    )


def require_dependencies(experiments: Sequence[Experiment]) -> None:
    """Raise InputError before any training if `experiments` need a package that is not installed."""
    metrics = (cell.metric for experiment in experiments for cell in list_cells(experiment))
    if any(isinstance(metric, AttackMetric) and metric.options.get("suite") == "autoattack" for metric in metrics):
        require_autoattack(10)


def run_experiment(cache: RunCache, name: str, experiment: Experiment) -> ExperimentResult:
    """Return the experiment's document, and write it to the cache directory with a figure's PNG."""
    notes = [*_list_failures(cache, experiment), *_list_deviations(cache, experiment)]
    document: ExperimentResult = {
        "name": name,
        "title": experiment.title,
        "notes": notes,
        "scale": cache.config.scale,
        "machine": describe_device(cache.config.device),
    }
    if isinstance(experiment, Table):
        document["columns"] = list(experiment.columns)
        document["rows"] = list(_iterate_rows(cache, experiment))
    else:
        document["panels"] = [_compute_panel(cache, panel) for panel in experiment.panels]
        image_path = cache.root / f"{name}.png"
        write_atomically(image_path, plot_line_panels(document["panels"], " ".join(document["notes"])))
        document["picture"] = str(image_path)
    write_json(cache.root / f"{name}.json", document)
    return document
