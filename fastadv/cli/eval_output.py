"""Prints the results of `fastadv eval`."""

from collections.abc import Sequence
from dataclasses import replace

from rich.table import Column, Table

from fastadv.console import stdout_console
from fastadv.evaluation import formatting
from fastadv.evaluation.csv_output import escape_undecodable
from fastadv.evaluation.result import Evaluation
from fastadv.evaluation.seed_groups import NamedEvaluation
from fastadv.evaluation.summary_table import SummaryRow

_MAX_PRINTED_CLASSES = 20
_MAX_NAME_WIDTH = 48
_MAX_TABLE_WIDTH = 1000


def _create_table(first: str, *others: str, title: str | None = None) -> Table:
    return Table(first, *(Column(name, justify="right") for name in others), box=None, caption=title)


def print_evaluation(result: Evaluation) -> None:
    attacks = _create_table("Attack", formatting.get_accuracy_heading(result))
    for name, accuracy in {"none": result.clean_accuracy, **result.attacks}.items():
        attacks.add_row(name, f"{accuracy:.2%}")
    rows = result.per_class
    if len(rows) > _MAX_PRINTED_CLASSES:
        rows = sorted(rows, key=lambda row: row["robust_accuracy"])[:_MAX_PRINTED_CLASSES]
    classes = _create_table(
        "Class" if rows is result.per_class else "Least robust classes", "Images", "Clean", "Robust"
    )
    for row in rows:
        classes.add_row(
            escape_undecodable(row["name"]),
            str(row["n"]),
            f"{row['clean_accuracy']:.1%}",
            f"{row['robust_accuracy']:.1%}",
        )
    stdout_console.print(classes, "", attacks, "")
    if result.curve:
        curve = _create_table("Threat", "Robust accuracy")
        for point in result.curve:
            curve.add_row(
                formatting.format_threat(replace(result, eps=point["eps"])), f"{point['robust_accuracy']:.2%}"
            )
        stdout_console.print(curve, "")
    lines = [f"{'pass' if check.passed else 'FAIL'}  {check.name}: {check.finding}" for check in result.checks]
    lines += [*result.notes, ""] if lines or result.notes else []
    lines.append(f"Clean accuracy:  {formatting.format_accuracy(result.clean_accuracy, result.clean_interval)}")
    lines.append(f"Robust accuracy: {formatting.format_accuracy(result.robust_accuracy, result.robust_interval)}")
    lines.append(f"                 {formatting.describe_attacks(result)}")
    if coverage := formatting.describe_coverage(result):
        lines.append(coverage)
    if imbalance := formatting.describe_class_imbalance(result):
        lines.append(imbalance)
    if result.success_rate is not None:
        distance = "none fooled" if result.mean_l2 is None else f"{result.mean_l2:.4f}"
        lines.append(f"Success rate:    {result.success_rate:.2%}; mean L2: {distance}")
    stdout_console.print("\n".join(lines), soft_wrap=True)
    style = {"sound": "bold green", "masked": "bold red", "unchecked": "bold"}[result.verdict]
    stdout_console.print(f"Verdict: {result.verdict}. {result.reason}", style=style, soft_wrap=True)


def _print_summary_table(rows: Sequence[SummaryRow]) -> None:
    table = _create_table("Run", "Method", "Seed", "Threat", "Images", "Clean", "Robust", "Verdict")
    if any(row.mean_l2 is not None for row in rows):
        table.add_column("Mean L2", justify="right")
    for row in rows:
        distance_cells = [] if row.mean_l2 is None else [f"{row.mean_l2:.4f}"]
        name = {None: row.run, "mean": f"mean of {row.run}", "std": "standard deviation"}[row.statistic]
        table.add_row(
            escape_undecodable(name),
            row.method,
            None if row.seed is None else str(row.seed),
            row.threat,
            f"{row.n:,}",
            f"{row.clean_accuracy:.2%}",
            f"{row.robust_accuracy:.2%}",
            None if row.statistic == "std" else row.verdict,
            *distance_cells,
            style="bold" if row.statistic else None,
        )
    table.columns[0].max_width = _MAX_NAME_WIDTH
    table.columns[0].overflow = "fold"
    # Otherwise a narrow terminal truncates the accuracies.
    table.width = stdout_console.measure(table, options=stdout_console.options.update_width(_MAX_TABLE_WIDTH)).maximum
    stdout_console.print(table, "", crop=False)


def print_summary(evaluations: Sequence[NamedEvaluation], rows: Sequence[SummaryRow], notes: Sequence[str]) -> None:
    """Print the table, and then the attacks, notes and verdicts. A line that holds for every run is printed once."""
    _print_summary_table(rows)
    names_by_line: dict[str, list[str]] = {}
    for evaluation in evaluations:
        result = evaluation.result
        lines = [
            f"Attacks: {formatting.describe_attacks(result)}.",
            formatting.describe_coverage(result),
            formatting.describe_class_imbalance(result),
            *result.notes,
            f"Verdict: {result.verdict}. {result.reason}",
        ]
        for line in filter(None, lines):
            names_by_line.setdefault(line, []).append(evaluation.name)
    for line, names in sorted(names_by_line.items(), key=lambda item: len(item[1]) < len(evaluations)):
        prefix = "" if len(names) == len(evaluations) else f"{', '.join(names)}: "
        stdout_console.print(escape_undecodable(prefix + line), soft_wrap=True)
    for note in notes:
        stdout_console.print(escape_undecodable(note), soft_wrap=True)
