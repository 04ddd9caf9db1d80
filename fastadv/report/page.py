"""Writes the self-contained page, and its figures as files beside it."""

import base64
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from fastadv.atomic_io import write_atomically
from fastadv.errors import require
from fastadv.evaluation import formatting
from fastadv.evaluation.csv_output import escape_undecodable
from fastadv.report import plots
from fastadv.report.data import ModelReport
from fastadv.report.labels import format_file_prefix

_SIGNATURE = b'<meta name="generator" content="fastadv">'


def _get_figure_directory(page: Path) -> Path:
    return page.with_name(f"{page.stem}-figures")


def require_replaceable(page: Path) -> None:
    """Require that `page` is absent or an earlier fastadv report, and create its directory."""
    is_fastadv_report = page.is_file() and _SIGNATURE in page.read_bytes()[:300]
    for path in (page, _get_figure_directory(page)):
        require(
            is_fastadv_report or not path.exists(),
            f"{path} exists and is not from a fastadv report. Choose another --out.",
        )
    page.parent.mkdir(parents=True, exist_ok=True)
    require(os.access(page.parent, os.W_OK), f"{page.parent} is not writable. Choose another --out.")


def _list_own_figures(page: Path) -> list[Path]:
    """Return the figure files that the existing `page` embeds, which excludes any file that the user added."""
    if not page.exists():
        return []
    html = page.read_bytes()
    paths = _get_figure_directory(page).glob("*.png")
    return [path for path in paths if path.is_file() and _to_data_url(path.read_bytes()).encode() + b'"' in html]


def _to_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _get_comparison_key(report: ModelReport) -> tuple[object, ...]:
    result = report.headline
    return result.provenance.get("data"), result.eps, formatting.format_threat(result)


def _draw_figures(reports: Sequence[ModelReport], prefixes: Sequence[str]) -> dict[str, bytes]:
    """Return each figure by the stem of its file name."""
    figures = {"attack-strength": plots.plot_attack_strength(reports)}
    if len(reports) > 1:
        figures["robustness-against-time"] = plots.plot_robustness_against_time(reports)
    if any(report.curve_evaluation for report in reports):
        figures["robust-accuracy-by-eps"] = plots.plot_robust_accuracy_by_eps(reports)
    for report, prefix in zip(reports, prefixes, strict=True):
        if report.training:
            figures[f"{prefix}-training"] = plots.plot_training(report.name, report.training)
        figures |= {f"{prefix}-{row_name}": png for row_name, png in plots.plot_image_rows(report).items()}
    return figures


def write_page(page: Path, reports: Sequence[ModelReport]) -> None:
    prefixes = [format_file_prefix(report.name, number) for number, report in enumerate(reports, 1)]
    figures = _draw_figures(reports, prefixes)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fastadv.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    html = environment.get_template("page.jinja").render(
        runs=reports,
        prefixes=prefixes,
        figures={name: _to_data_url(png) for name, png in figures.items()},
        are_comparable=len(set(map(_get_comparison_key, reports))) == 1,
        formatting=formatting,
        color=plots.get_color,
        replace=replace,
    )
    earlier_figures = _list_own_figures(page)
    write_atomically(page, escape_undecodable(html).encode())
    for path in earlier_figures:
        path.unlink()
    _get_figure_directory(page).mkdir(exist_ok=True)
    for name, png in figures.items():
        write_atomically(_get_figure_directory(page) / f"{name}.png", png)
