"""Draws figures, and returns them as PNG bytes."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, PercentFormatter, ScalarFormatter
from torch import Tensor

from fastadv.report.data import ModelReport, TrainingRecord
from fastadv.report.labels import format_label

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
"""The Okabe-Ito palette, which is distinguishable with color vision deficiency."""
_LEGEND_COLUMNS = 3
_LEGEND_ROW_INCHES = 0.22


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def _render_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return content.getvalue()


def _create_panels(*titles_and_labels: tuple[str, str], width: float = 10) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, 3.1), layout="constrained")
    panels = list(figure.subplots(1, len(titles_and_labels), squeeze=False)[0])
    for panel, (title, label) in zip(panels, titles_and_labels, strict=True):
        panel.set_title(title, loc="left", fontsize=11)
        panel.set_xlabel(label)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _format_accuracy_axis(panel: Axes) -> None:
    panel.set_ylim(-0.02, 1.02)
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _add_model_legend(figure: Figure, reports: Sequence[ModelReport]) -> None:
    handles = [Line2D([], [], color=get_color(index), marker="o", ms=3) for index in range(len(reports))]
    labels = [format_label(report.name, number) for number, report in enumerate(reports, 1)]
    if len(reports) == 1:
        labels = [format_label(reports[0].name)]
    row_count = math.ceil(len(reports) / _LEGEND_COLUMNS)
    figure.set_figheight(figure.get_figheight() + row_count * _LEGEND_ROW_INCHES)
    figure.legend(handles, labels, loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False, fontsize=9)


def plot_training(name: str, run: TrainingRecord) -> bytes:
    figure, (losses, ratios, accuracy) = _create_panels(
        ("Loss", "Epoch"), (r"$R_\epsilon$: attacked over clean loss", "Epoch"), ("Validation accuracy", "Epoch")
    )
    figure.suptitle(format_label(name), fontsize=11, fontweight="bold")
    losses.plot(
        [line["epoch"] for line in run.metrics],
        [line["loss"] for line in run.metrics],
        color=get_color(6),
        label="training",
        lw=1,
    )
    validation_records = [line for line in run.metrics if "probe" in line]
    series = [
        (losses, "clean_loss", "validation, clean", 2),
        (ratios, "r_eps", "FGSM", 1),
        (ratios, "r_eps_pgd", "PGD-10", 0),
        (accuracy, "clean_accuracy", "clean", 2),
        (accuracy, "fgsm_accuracy", "FGSM", 1),
        (accuracy, "robust_accuracy", "PGD-10", 0),
    ]
    for panel, key, label, color_index in series:
        values = [line["probe"][key] for line in validation_records]
        panel.plot(
            [line["epoch"] for line in validation_records],
            values,
            "o-",
            ms=3,
            color=get_color(color_index),
            label=label,
        )
    ratios.axhline(1, color="black", lw=0.8, ls="--")
    best = next(line["epoch"] for line in validation_records if line["step"] == run.summary["best_step"])
    accuracy.axvline(best, color="black", lw=0.8, ls=":", label="best weights")
    _format_accuracy_axis(accuracy)
    for panel in (losses, ratios, accuracy):
        panel.set_xlim(left=0)
        panel.legend(frameon=False, fontsize=9)
    return _render_png(figure)


def plot_attack_strength(reports: Sequence[ModelReport]) -> bytes:
    figure, (eps_panel, steps_panel) = _create_panels(
        ("Accuracy under PGD-40, by eps", "Epsilon"), ("Accuracy by attack steps", "PGD steps")
    )
    for index, report in enumerate(reports):
        for panel, points in ((eps_panel, report.by_eps), (steps_panel, report.by_steps)):
            panel.plot(*zip(*points, strict=True), "o-", ms=3, color=get_color(index))
        eps_panel.axvline(report.headline.eps or 0, color=get_color(index), lw=0.8, ls=":")
    steps_panel.set_xscale("log")
    steps_panel.xaxis.set_major_formatter(ScalarFormatter())
    for panel in (eps_panel, steps_panel):
        _format_accuracy_axis(panel)
    _add_model_legend(figure, reports)
    return _render_png(figure)


def plot_robust_accuracy_by_eps(reports: Sequence[ModelReport]) -> bytes:
    figure, (panel,) = _create_panels(("Robust accuracy by eps", "Epsilon"))
    for index, report in enumerate(reports):
        result = report.curve_evaluation
        if result and result.curve:
            points = {0.0: result.clean_accuracy} | {point["eps"]: point["robust_accuracy"] for point in result.curve}
            panel.plot(list(points), list(points.values()), "o-", ms=3, color=get_color(index))
    _format_accuracy_axis(panel)
    _add_model_legend(figure, reports)
    return _render_png(figure)


def plot_robustness_against_time(reports: Sequence[ModelReport]) -> bytes:
    """Every report must have a training record."""
    figure, (panel,) = _create_panels(("Robust accuracy, with its 95% interval", "Training time in seconds"))
    times = [report.training.summary["train_seconds"] for report in reports if report.training]
    for index, (report, seconds) in enumerate(zip(reports, times, strict=True)):
        accuracy = report.headline.robust_accuracy
        low, high = report.headline.robust_interval
        bounds = [[max(0, accuracy - low)], [max(0, high - accuracy)]]
        panel.errorbar([seconds], [accuracy], bounds, fmt="o", capsize=3, color=get_color(index))
        panel.annotate(str(index + 1), (seconds, accuracy), xytext=(7, 5), textcoords="offset points")
    _add_model_legend(figure, reports)
    if max(times) > 20 * min(times):
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter(ScalarFormatter())
        panel.xaxis.set_minor_formatter(NullFormatter())
    else:
        panel.set_xlim(0, 1.15 * max(times))
    _format_accuracy_axis(panel)
    return _render_png(figure)


def plot_line_panels(panels: Sequence[Mapping[str, Any]], caption: str) -> bytes:
    """Each line of a panel is a list of (x, mean, standard deviation)."""
    figure, axes = _create_panels(
        *((item["title"], item["x_label"]) for item in panels), width=max(7, 3.7 * len(panels))
    )
    for panel, content in zip(axes, panels, strict=True):
        for index, (label, points) in enumerate(content["lines"].items()):
            x, mean, deviation = torch.tensor(points).view(-1, 3).T.numpy()
            panel.plot(x, mean, "o-" if len(x) < 20 else "-", ms=3, color=get_color(index), label=label)
            panel.fill_between(x, mean - deviation, mean + deviation, color=get_color(index), alpha=0.2, lw=0)
        if content["log_x"] and any(content["lines"].values()):
            panel.set_xscale("log")
            panel.xaxis.set_major_formatter(ScalarFormatter())
            panel.xaxis.set_minor_formatter(NullFormatter())
        if content["shares"]:
            _format_accuracy_axis(panel)
        panel.legend(frameon=False, fontsize=8)
    figure.supxlabel(textwrap.fill(caption, int(15 * figure.get_figwidth())), fontsize=8, parse_math=False)
    return _render_png(figure)


def plot_step_profile(milliseconds: dict[str, dict[str, float]]) -> bytes:
    """`milliseconds` maps each method to its time in each section."""
    figure, (panel,) = _create_panels(("Where a training step goes", "Milliseconds"))
    ends = torch.zeros(len(milliseconds))
    for index, section in enumerate(next(iter(milliseconds.values()))):
        lengths = torch.tensor([sections[section] for sections in milliseconds.values()])
        panel.barh(list(milliseconds), lengths.tolist(), left=ends.tolist(), color=get_color(index), label=section)
        ends += lengths
    panel.invert_yaxis()
    figure.legend(frameon=False, fontsize=9, loc="outside right center")
    return _render_png(figure)


def _center_values(values: Tensor, quantile: float) -> Tensor:
    """Map signed `values` to [0, 1] with zero at 0.5, scaling each image by the `quantile` of its magnitudes."""
    values = values.nan_to_num(0, 0, 0)
    scale = values.flatten(1).abs().quantile(quantile, dim=1).clamp(min=1e-30)
    return (0.5 + values / (2 * scale.view(-1, 1, 1, 1))).clamp(0, 1)


def plot_image_rows(report: ModelReport) -> dict[str, bytes]:
    """Return one figure for each row of example images, by row name."""
    clean, adversarial, saliency = report.examples[:3]
    rows = {
        "clean": clean,
        "adversarial": adversarial,
        "perturbation": _center_values(adversarial - clean, 1.0),
        "saliency": _center_values(saliency, 0.99),
    }
    stages = report.training.stages if report.training else {}
    for index, stage in enumerate(stages.values(), 1):
        rows["stage-images"] = stage["image"]
        rows |= {f"stage{index}-{role}": _center_values(stage[role], 0.99) for role in ("teacher", "student")}
    pictures = {}
    for row_name, images in rows.items():
        figure = Figure((len(images), images.shape[2] / images.shape[3]))
        for index, image in enumerate(images if images.shape[1] == 3 else images.mean(1, keepdim=True)):
            panel = figure.add_axes(((index + 0.02) / len(images), 0.02, 0.96 / len(images), 0.96))
            panel.imshow(
                torch.broadcast_to(image, (3, *image.shape[1:])).permute(1, 2, 0).numpy(), interpolation="nearest"
            )
            panel.set_axis_off()
        pictures[row_name] = _render_png(figure)
    return pictures
