"""The README's plot, from the result files: `python -m bench.plot_accuracy_vs_work`."""

import statistics

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.results import load_result
from bench.tables.markdown import load_matching_results
from bench.update_docs import DOCS_DIRECTORY
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.methods import METHODS
from fastadv.models.factory import build_model
from fastadv.report.plots import get_color
from fastadv.reproduction.published import WHITE_BOX
from fastadv.training.presets import PRESETS

_TITLES = {"mnist": "MNIST, eps 0.3", "fashion-mnist": "Fashion-MNIST, eps 0.1", "cifar10": "CIFAR-10, eps 8/255"}
_PGD_COLUMN = 3
_MNIST_AUTOATTACK_ACCURACIES = {"Gowal et al., 2020": 0.9634, "TRADES": 0.9281}
"""From the AutoAttack repository's table, which gives no training cost."""
_FAST_FGSM_POINT = (8e15, 0.4321)
"""Wong et al., 2020, on CIFAR-10: the approximate FLOPs, and RobustBench's AutoAttack accuracy."""


def count_preset_flops(method_name: str, data: str) -> float:
    preset = PRESETS[data]
    shape = NAMED_DATASETS[data].shape
    forward_flops = count_forward_flops(build_model(preset.settings["model"], shape, 10), torch.zeros(2, *shape))
    passes = METHODS[method_name](**preset.methods[method_name]).passes
    return forward_flops * passes * preset.settings["epochs"] * NAMED_DATASETS[data].train_size


def draw_panel(panel: Axes, data: str) -> None:
    for record in load_matching_results(f"cpu-auto-{data}*"):
        if "standard" in record["seeds"][0]:
            point = (statistics.mean(seed[key] for seed in record["seeds"]) for key in ("flops", "standard"))
            panel.plot(*point, "o", color=get_color(0), label="auto (standard)")
    for row, method_name, marker in (("SADS", "sads", "s"), ("PAT", "pgd", "D")):
        point = count_preset_flops(method_name, data), WHITE_BOX[data][row][_PGD_COLUMN] / 100
        label = f"published {row} (PGD)"
        panel.plot(*point, marker, color=get_color(6), fillstyle="none", label=label)
    if data == "mnist":
        sads_accuracy = load_result("cpu-full-sads-mnist")["standard"]
        panel.plot(count_preset_flops("sads", data), sads_accuracy, "s", color=get_color(1), label="sads (standard)")
        for (name, accuracy), style in zip(_MNIST_AUTOATTACK_ACCURACIES.items(), ("--", ":"), strict=True):
            panel.axhline(accuracy, color=get_color(6), ls=style, lw=1, label=f"{name} (AutoAttack)")
    if data == "cifar10":
        label = "Wong et al., 2020 (AutoAttack)"
        panel.plot(*_FAST_FGSM_POINT, "^", color=get_color(6), fillstyle="none", label=label)
    panel.set(xscale="log", xlim=(1e14, 1e18) if data == "cifar10" else (1e12, 2e16), xlabel="Training work, FLOP")
    panel.set_title(_TITLES[data], loc="left", fontsize=11)
    panel.yaxis.set_major_formatter(PercentFormatter(1, 0))
    panel.locator_params("y", steps=[1, 2, 5, 10])
    panel.spines[["top", "right"]].set_visible(False)


def main() -> None:
    figure = Figure((11, 3.5), layout="constrained")
    handles_by_label = {}
    for panel, data in zip(figure.subplots(1, len(_TITLES)), _TITLES, strict=True):
        draw_panel(panel, data)
        handles, labels = panel.get_legend_handles_labels()
        handles_by_label |= dict(zip(labels, handles, strict=True))
    figure.axes[0].set_ylabel("Robust accuracy")
    figure.legend(handles_by_label.values(), handles_by_label, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS_DIRECTORY / "robustness-against-work.png", dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
