"""The SADS paper's figures, as data."""

from collections.abc import Callable, Sequence
from typing import Any

from fastadv.reproduction.experiment import AttackMetric, Cell, Figure, History, Panel, RunSpec, Sweep
from fastadv.reproduction.tables import get_paper_steps, make_normal_run
from fastadv.training.presets import PRESETS

_DATASETS = ("mnist", "fashion-mnist", "cifar10")
_VALIDATION_COUNT = 40
_DROPOUT_PROBABILITIES = (0.0, 0.2, 0.4, 0.6, 0.8)
_TEST_SET_NOTE = "The paper scored validation images, and these are test images."


def _make_validated_run(method: str, data: str, models: Sequence[str]) -> RunSpec:
    return RunSpec(
        method,
        data,
        {"probes": _VALIDATION_COUNT},
        {"probe_source": [make_normal_run(data, model) for model in models]},
    )


def _make_validation_panel(spec: RunSpec, source: int, title: str) -> Panel:
    paths: dict[str, Any] = {"clean": ("probe", "clean_loss"), "adversarial": ("probe", "transfer_losses", source)}
    return Panel(title, "Epoch", {label: History(spec, path) for label, path in paths.items()})


def _make_loss_figure(method: str, data: str) -> Figure:
    spec = _make_validated_run(method, data, [PRESETS[data].settings["model"]])
    panels = [
        Panel("R_eps: loss under FGSM over clean loss", "Epoch", {"held out": History(spec, ("r_eps",))}),
        Panel("Training loss", "Epoch", {"training": History(spec, ("loss",))}),
        _make_validation_panel(spec, 0, "Validation loss"),
    ]
    note = "The adversarial validation images are FGSM on a normally trained model."
    return Figure(f"R_eps and the losses of {method} on {data}", panels, note)


def _make_source_figure(data: str, models: Sequence[str]) -> Figure:
    spec = _make_validated_run("fgsm", data, models)
    panels = [_make_validation_panel(spec, source, f"FGSM made on {model}") for source, model in enumerate(models)]
    return Figure(f"Validation loss of fgsm on {data}, by source", panels, "The paper's caption says SADS.")


def _make_pgd_metric(data: str, key: str = "robust_accuracy", costly: bool = False, **overrides: Any) -> AttackMetric:
    step_size = PRESETS[data].methods["pgd"]["step_size"]
    options = {"attack": "pgd", "steps": get_paper_steps(data), "step_size": step_size, "start_radius": step_size}
    return AttackMetric(options | overrides, key, costly=costly)


def _make_sweep(values: Sequence[float], make_spec: Callable[[float], RunSpec], key: str = "robust_accuracy") -> Sweep:
    return Sweep({value: Cell(make_spec(value), _make_pgd_metric("mnist", key)) for value in values})


def _make_dropout_sweep(method: str, placement: str, key: str = "robust_accuracy") -> Sweep:
    def make_spec(probability: float) -> RunSpec:
        options: dict[str, Any] = {"dropout_p": probability}
        if probability:
            options |= {"dropout_at": placement, "dropout_fades": False}
        return RunSpec(method, "mnist", options)

    return _make_sweep(_DROPOUT_PROBABILITIES, make_spec, key)


def _make_option_panel(title: str, option: str, values: Sequence[float]) -> Panel:
    lines = {
        label: _make_sweep(values, lambda value: RunSpec("sads", "mnist", {option: value}), key)
        for label, key in (("clean", "clean_accuracy"), ("PGD-40", "robust_accuracy"))
    }
    return Panel(f"Accuracy by {title}", title, lines)


def _make_steps_panel(data: str) -> Panel:
    # With fewer steps than the paper's attack, the perturbation cannot reach the boundary of the eps-ball.
    step_counts = [steps for steps in (7, 20, 40, 100, 300, 1000) if steps >= get_paper_steps(data)]
    lines = {
        method: Sweep(
            {
                steps: Cell(RunSpec(method, data), _make_pgd_metric(data, costly=True, steps=steps))
                for steps in step_counts
            }
        )
        for method in ("pgd", "sads")
    }
    return Panel(f"Accuracy on {data}", "PGD steps", lines, log_x=True)


def _make_eps_panel(data: str, complement: bool) -> Panel:
    factors = (0.25, 0.5, 0.75, 1, 1.1, 1.2, 1.5, 2) if data == "mnist" else (0.5, 1, 1.5, 2, 3, 4, 6)
    eps_values = [round(factor * PRESETS[data].settings["eps"], 6) for factor in factors]
    cells = {
        eps: Cell(RunSpec("sads", data), AttackMetric({"attack": "pgd", "eps": eps}, costly=True)) for eps in eps_values
    }
    return Panel(f"{'Success' if complement else 'Accuracy'} on {data}", "Epsilon", {"sads": Sweep(cells, complement)})


_DROPOUT_PLACEMENTS = {"dense layers": "dense", "every activation": "all"}
_STEP_SIZE_NOTE = "PGD-40 with steps of eps / 10, since the paper's step could not reach the edge of a larger ball."

FIGURES = {
    "figure-1": _make_loss_figure("fgsm", "mnist"),
    "figure-2": _make_loss_figure("pgd", "mnist"),
    "figure-3": Figure(
        "Constant dropout on mnist",
        [
            Panel(
                "Accuracy under PGD-40",
                "Dropout probability",
                {
                    f"{name}, after {locations}": _make_dropout_sweep(method, placement)
                    for name, method in (("normal", "normal"), ("FGSM", "sads"))
                    for locations, placement in _DROPOUT_PLACEMENTS.items()
                },
            ),
            Panel(
                "FGSM training, after every activation",
                "Dropout probability",
                {
                    "clean": _make_dropout_sweep("sads", "all", "clean_accuracy"),
                    "PGD-40": _make_dropout_sweep("sads", "all"),
                },
            ),
        ],
        _TEST_SET_NOTE,
    ),
    "figure-4": Figure("Accuracy against attack steps", [_make_steps_panel(data) for data in _DATASETS]),
    "figure-5": Figure(
        "Accuracy against epsilon", [_make_eps_panel(data, False) for data in _DATASETS], _STEP_SIZE_NOTE
    ),
    "figure-6": Figure(
        "Attack success against epsilon", [_make_eps_panel(data, True) for data in _DATASETS], _STEP_SIZE_NOTE
    ),
    "figure-7": _make_source_figure("cifar10", ("resnet34", "resnet18", "vgg16", "vgg19")),
    "figure-8": _make_source_figure("mnist", ("mnist-a", "mnist-b", "mnist-c", "mnist-d")),
    **{f"figure-{index}": _make_loss_figure("sads", data) for index, data in enumerate(_DATASETS, 9)},
    "figure-12": Figure(
        "P_d and r_d on mnist",
        [
            _make_option_panel("P_d", "dropout_p", (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)),
            _make_option_panel("r_d", "dropout_ratio", (0.25, 0.5, 0.75, 1.0)),
        ],
        _TEST_SET_NOTE,
    ),
}
