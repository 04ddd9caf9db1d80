"""Each published method on one short schedule: `python -m bench.method_table DIRECTORY`. Finished runs are reused."""

import argparse
from pathlib import Path
from typing import Any

import fastadv
from bench.results import RESULTS_DIRECTORY, Record, save_result
from fastadv.methods import METHODS

_SHARED_OPTIONS: dict[str, Any] = {
    "data": "fashion-mnist",
    "model": "compact",
    "limit": 20_000,
    "epochs": 2,
    "batch_size": 128,
    "optimizer": "adamw",
    "lr": 0.004,
    "schedule": "one-cycle",
    "amp": True,
    "compile": False,
}
_ATTACK_STEPS = 3
_IMAGE_COUNT = 200
_PGD_IMAGE_COUNT = 1000


def train_method(name: str, directory: Path) -> fastadv.Run:
    if (directory / name).exists():
        return fastadv.resume(directory / name)
    options: dict[str, Any] = {"steps": _ATTACK_STEPS, "teacher": directory / "pgd", "source": [directory / "normal"]}
    if name == "sads":
        # The preset's dropout probability is for 50 epochs.
        options["dropout_p"] = 0.5
    options = {key: value for key, value in options.items() if key in METHODS[name].__dataclass_fields__}
    return fastadv.train(name, out=directory / name, **_SHARED_OPTIONS, **options)


def evaluate_run(run: fastadv.Run) -> Record:
    record = {key: run.summary[key] for key in ("status", "train_seconds")}
    if record["status"] == "failed":
        return record
    pgd_result = fastadv.evaluate(run, attack="pgd", limit=_PGD_IMAGE_COUNT, amp=True)
    record |= {"clean_accuracy": pgd_result.clean_accuracy, "robust_accuracy": pgd_result.robust_accuracy}
    result = fastadv.evaluate(run, suite="full", limit=_IMAGE_COUNT, amp=True)
    scores = {"full": result.robust_accuracy, "full_clean": result.clean_accuracy, "verdict": result.verdict}
    return scores | record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    runs = {name: train_method(name, directory) for name in METHODS if name != "auto"}
    records = {name: evaluate_run(run) for name, run in runs.items()}
    save_result(RESULTS_DIRECTORY / "methods.json", {"methods": records})


if __name__ == "__main__":
    main()
