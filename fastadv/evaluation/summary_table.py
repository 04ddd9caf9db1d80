"""The rows of the table that `fastadv eval` prints for several runs and writes with `--csv`."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

from fastadv.evaluation import formatting
from fastadv.evaluation.csv_output import write_csv
from fastadv.evaluation.seed_groups import NamedEvaluation, SeedGroup, compute_statistics

_AVERAGED_COLUMNS = ("clean_accuracy", "robust_accuracy", "success_rate", "mean_l2")


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """Field names are CSV columns."""

    run: str
    statistic: str | None = None
    """None in the row of one run, and `mean` or `std` in the rows of a group."""
    method: str | None
    model: str | None
    seed: int | None
    suite: str
    attacks: str
    threat: str
    norm: str
    eps: float | None
    image_size: str
    n: int
    clean_accuracy: float
    robust_accuracy: float
    robust_low: float | None
    robust_high: float | None
    verdict: str | None
    success_rate: float | None
    mean_l2: float | None


def _build_run_rows(evaluation: NamedEvaluation) -> list[SummaryRow]:
    result = evaluation.result
    config = evaluation.config
    row = SummaryRow(
        run=evaluation.name,
        method=config.get("method"),
        model=config.get("model"),
        seed=config.get("seed"),
        suite=result.suite,
        attacks=" ".join(result.attacks),
        threat=formatting.format_threat(result),
        norm=result.norm,
        eps=result.eps,
        image_size="x".join(map(str, result.image_size or ())),
        n=result.n,
        clean_accuracy=result.clean_accuracy,
        robust_accuracy=result.robust_accuracy,
        robust_low=result.robust_interval[0],
        robust_high=result.robust_interval[1],
        verdict=result.verdict,
        success_rate=result.success_rate,
        mean_l2=result.mean_l2,
    )
    # The interval and the verdict are for the largest eps, which is the curve's last point.
    curve_rows = [
        replace(
            row,
            threat=formatting.format_threat(replace(result, eps=point["eps"])),
            eps=point["eps"],
            robust_accuracy=point["robust_accuracy"],
            robust_low=None,
            robust_high=None,
            verdict=None,
            success_rate=None,
            mean_l2=None,
        )
        for point in (result.curve or [])[:-1]
    ]
    return [*curve_rows, row]


def _build_group_rows(group: SeedGroup) -> list[SummaryRow]:
    group_rows = []
    for rows in zip(*map(_build_run_rows, group.members), strict=True):
        values_by_column = {column: [getattr(row, column) for row in rows] for column in _AVERAGED_COLUMNS}
        statistics_by_column = {
            column: compute_statistics(values) for column, values in values_by_column.items() if None not in values
        }
        template = replace(
            rows[0],
            run=" + ".join(row.run for row in rows),
            seed=None,
            robust_low=None,
            robust_high=None,
            verdict=rows[0].verdict and group.verdict,
        )
        for statistic in ("mean", "std"):
            cells: dict[str, Any] = dict.fromkeys(_AVERAGED_COLUMNS)
            cells |= {column: statistics[statistic] for column, statistics in statistics_by_column.items()}
            group_rows.append(replace(template, statistic=statistic, **cells))
    return group_rows


def build_rows(evaluations: Sequence[NamedEvaluation], groups: Sequence[SeedGroup]) -> list[SummaryRow]:
    """Return the rows of the runs, followed by those of the groups."""
    run_rows = [row for evaluation in evaluations for row in _build_run_rows(evaluation)]
    return run_rows + [row for group in groups for row in _build_group_rows(group)]


def write_summary_csv(path: Path, rows: Sequence[SummaryRow]) -> Path:
    return write_csv(path, [field.name for field in fields(SummaryRow)], map(astuple, rows))
