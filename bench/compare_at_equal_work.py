"""The teacher-guided paper's comparison at equal FLOPs: `python -m bench.compare_at_equal_work DIRECTORY CIFAR10`.

Existing runs are resumed, and each row is saved as it finishes. The weights of `teacher-guided` are selected on
held-out images that no run trains on.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import fastadv
from bench.auto_ablation import score_with_screen, split_held_out
from bench.results import Record, add_result_row
from bench.timing import DEVICE
from fastadv.data.sources import load_splits
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.methods import METHODS
from fastadv.models.factory import build_model
from fastadv.reproduction.experiment import AttackMetric
from fastadv.reproduction.tables import TABLES
from fastadv.training.presets import PRESETS

TRAINING_FLOPS = 3e14
COMPARED_METHODS = ("normal", "fgsm", "pgd", "sads", "teacher-guided")
WEIGHT_CANDIDATES = ((0.1, 1), (0.1, 10), (0.1, 100), (0.1, 1000), (0, 100), (1, 100))
"""`beta` and `gamma`."""
_RECIPE: dict[str, Any] = {
    "preset": "cifar10",
    "model": "slim-resnet",
    "mean": (0.5,),
    "std": (0.5,),
    "optimizer": "muon",
    "lr": 0.012,
    "schedule": "one-cycle",
    "batch_size": 256,
    "amp": True,
}


class Comparison:
    def __init__(self, directory: Path, data_path: str) -> None:
        self._directory = directory
        splits = load_splits(data_path)
        self._train_set, self._held_out = split_held_out(splits.train)
        self._test_set = splits.test

    def train_run(self, method: str, **options: Any) -> fastadv.Run:
        run_directory = self._directory / "-".join([method, *(f"{name}{value}" for name, value in options.items())])
        # A run scores its test split, which is not needed here.
        data = {"train": self._train_set, "test": self._held_out[:16]}
        if fastadv.Run(run_directory).config_path.exists():
            return fastadv.resume(run_directory, data=data)
        shape = self._train_set.shape
        forward_flops = count_forward_flops(build_model(_RECIPE["model"], shape, 10), torch.zeros(2, *shape))
        passes = METHODS[method](**PRESETS["cifar10"].methods.get(method, {})).passes
        options["total_steps"] = round(TRAINING_FLOPS / (forward_flops * passes * _RECIPE["batch_size"]))
        if method == "teacher-guided":
            options["teacher"] = str(self.train_run("pgd").path)
        return fastadv.train(method, data=data, out=run_directory, **_RECIPE, **options)

    def score_candidate(self, beta: float, gamma: float) -> Record:
        run = self.train_run("teacher-guided", beta=beta, gamma=gamma)
        scores = score_with_screen(run.load().to(DEVICE), self._held_out, run.config["eps"])
        return {"beta": beta, "gamma": gamma, **scores}

    def select_options(self, method: str) -> tuple[Record, list[Record]]:
        """Return the tuned options of `method`, and the scores of the candidates."""
        if method != "teacher-guided":
            return {}, []
        candidates = [self.score_candidate(*weights) for weights in WEIGHT_CANDIDATES]
        best = max(candidates, key=lambda candidate: candidate["screen"])
        return {"beta": best["beta"], "gamma": best["gamma"]}, candidates

    def score_column(self, run: fastadv.Run, metric: AttackMetric, image_count: int | None) -> Record:
        result = fastadv.evaluate(run, self._test_set, amp=True, limit=image_count, **metric.options).to_dict()
        return {"accuracy": (result | result["attacks"])[metric.key], "n": result["n"], "verdict": result["verdict"]}

    def score_row(self, run: fastadv.Run, image_counts: dict[str, int]) -> Record:
        """`image_counts` limits some columns to the first test images, and 0 skips one."""
        table = TABLES["teacher-guided"]
        columns = {
            column: self.score_column(run, cell.metric, image_counts.get(column))
            for column, cell in zip(table.columns, table.rows["pgd"], strict=True)
            if image_counts.get(column) != 0
        }
        return {"epochs": run.summary["epochs"], "status": run.summary["status"], "columns": columns}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("data", help="cifar10, or a copy of it")
    parser.add_argument("--autoattack-limit", type=int, default=300, metavar="N", help="test images for AutoAttack")
    parser.add_argument("--only", nargs="+", choices=COMPARED_METHODS, default=COMPARED_METHODS, metavar="METHOD")
    arguments = parser.parse_args()
    comparison = Comparison(arguments.directory, arguments.data)
    for method in arguments.only:
        options, candidates = comparison.select_options(method)
        row = comparison.score_row(comparison.train_run(method, **options), {"AutoAttack": arguments.autoattack_limit})
        add_result_row("equal-work-cifar10", method, row | {"options": options, "candidates": candidates})


if __name__ == "__main__":
    main()
