"""The papers' tables, as data."""

from collections.abc import Sequence

from fastadv.benchmarking.epoch_timing import PAPER_SECONDS
from fastadv.methods import METHODS, find_method
from fastadv.methods.ensemble import COLOR_ENSEMBLES, GRAYSCALE_ENSEMBLES
from fastadv.methods.teacher_base import TeacherMethod
from fastadv.reproduction import published
from fastadv.reproduction.experiment import AttackMetric, Cell, EpochSeconds, RunSpec, Table
from fastadv.training.presets import PRESETS

_PAPER_SUITE = {"suite": "paper"}


def get_paper_steps(data: str) -> int:
    return int(PRESETS[data].methods["pgd"]["steps"])


def make_normal_run(data: str, model: str) -> RunSpec:
    return RunSpec("normal", data, {} if model == PRESETS[data].settings["model"] else {"model": model})


def make_row_run(row: str, data: str) -> RunSpec:
    """Return the run for the SADS paper's row named `row`. The paper's Table 7 defines the ensembles."""
    name, _, letter = row.lower().partition("-")
    if not letter:
        return RunSpec(find_method(name)[0], data)
    is_grayscale = data != "cifar10"
    sources = [
        make_normal_run(data, model) for model in (GRAYSCALE_ENSEMBLES if is_grayscale else COLOR_ENSEMBLES)[letter]
    ]
    return RunSpec("ensemble", data, {"model": f"mnist-{letter}"} if is_grayscale else {}, {"source": sources})


def _make_row(spec: RunSpec, metrics: Sequence[AttackMetric], values: Sequence[float | None]) -> list[Cell]:
    return [Cell(spec, metric, value) for metric, value in zip(metrics, values, strict=True)]


def _make_white_box_table(data: str) -> Table:
    steps = get_paper_steps(data)
    metrics = [AttackMetric(_PAPER_SUITE, key) for key in ("clean_accuracy", "fgsm", f"ifgsm-{steps}", f"pgd-{steps}")]
    metrics.append(AttackMetric({"suite": "standard"}, costly=True))
    return Table(
        f"White-box accuracy on {data}",
        ("Clean", "FGSM", f"IFGSM-{steps}", f"PGD-{steps}", "standard"),
        {
            row: _make_row(make_row_run(row, data), metrics, (*values, None))
            for row, values in published.WHITE_BOX[data].items()
        },
    )


def _list_black_box_metrics(data: str) -> list[AttackMetric]:
    steps = get_paper_steps(data)
    return [
        AttackMetric(options, key, make_normal_run(data, model))
        for model in published.BLACK_BOX_SOURCES[data]
        for options, key in (
            ({"attack": "fgsm"}, "transfer-fgsm"),
            ({"attack": "mi-fgsm", "steps": steps}, f"transfer-mi-fgsm-{steps}"),
        )
    ]


def _make_sarkar_run(method: str) -> RunSpec:
    options: dict[str, str | bool] = {"model": "wrn-28-10" if method == "sads" else "wrn-34-10"}
    if method == "jarn":
        options["at1"] = True
    needs_teacher = issubclass(METHODS[method], TeacherMethod)
    return RunSpec(method, "cifar10", options, {"teacher": [_make_sarkar_run("pgd")]} if needs_teacher else {})


_MINIMUM_NORM_METRICS = [
    AttackMetric({"attack": attack}, key, costly=True)
    for attack in ("deepfool", "cw")
    for key in ("success_rate", "mean_l2")
]
_SARKAR_METRICS = [
    AttackMetric({"attack": "fgsm"}, "clean_accuracy"),
    AttackMetric({"attack": "fgsm"}, "fgsm"),
    *(AttackMetric({"attack": "pgd", "steps": steps, "step_size": 2 / 255}) for steps in (5, 10, 20)),
    AttackMetric({"attack": "pgd", "steps": 30, "step_size": 2 / 255, "loss": "margin"}),
    AttackMetric({"suite": "autoattack"}, costly=True),
    AttackMetric({"suite": "standard"}, costly=True),
]
_SARKAR_ROWS: dict[str, Sequence[float | None]] = {
    **dict.fromkeys(("normal", "fgsm"), [None] * len(_SARKAR_METRICS)),
    **{name: (*values, None) for name, values in published.TEACHER_GUIDED.items()},
}
"""The paper has neither the first two rows nor the last column."""

TABLES = {
    **{f"table-{index}": _make_white_box_table(data) for index, data in enumerate(published.WHITE_BOX, 1)},
    "table-4": Table(
        "Seconds per epoch",
        ("Seconds",),
        {
            f"{data}, {method}": [Cell(RunSpec(method, data), EpochSeconds(), seconds)]
            for (data, _), rows in PAPER_SECONDS.items()
            for method, seconds in rows.items()
        },
        "At batch 128, from `fastadv bench`. The paper used a Titan Xp.",
    ),
    "table-5": Table(
        "Black-box accuracy",
        ("FGSM, source 1", "MI-FGSM, source 1", "FGSM, source 2", "MI-FGSM, source 2"),
        {
            f"{data}, {row}": _make_row(make_row_run(row, data), _list_black_box_metrics(data), values)
            for data, rows in published.BLACK_BOX.items()
            for row, values in rows.items()
        },
        "The sources are normally trained: mnist-a and mnist-b, or for cifar10, vgg19 and resnet18.",
    ),
    "table-6": Table(
        "DeepFool and C&W",
        ("DeepFool success", "DeepFool L2", "C&W success", "C&W L2"),
        {
            f"{data}, {row}": _make_row(make_row_run(row, data), _MINIMUM_NORM_METRICS, values)
            for data, rows in published.MINIMUM_NORM.items()
            for row, values in rows.items()
        },
    ),
    "teacher-guided": Table(
        "Sarkar et al.'s table on cifar10",
        ("Clean", "FGSM", "PGD-5", "PGD-10", "PGD-20", "C&W", "AutoAttack", "standard"),
        {name: _make_row(_make_sarkar_run(name), _SARKAR_METRICS, values) for name, values in _SARKAR_ROWS.items()},
        "Every row has the cifar10 preset's schedule, and each published row had its own. C&W is PGD-30 on the margin.",
    ),
}
