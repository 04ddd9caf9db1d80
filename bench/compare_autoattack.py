"""The standard suite beside AutoAttack or `full`, on the same images: `python -m bench.compare_autoattack RUN...`."""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import fastadv
from bench.baseline_attacks import Score, build_autoattack, score_baseline
from bench.results import RESULTS_DIRECTORY, Record, load_result, save_result
from bench.timing import DEVICE, Subprocess
from fastadv.config_parsing import parse_number


class _TimedEvaluation(NamedTuple):
    result: fastadv.Evaluation
    score: Score
    indices: list[int]


def _time_evaluation(run: fastadv.Run, options: dict[str, Any]) -> _TimedEvaluation:
    # The reference is not charged for initializing the device either.
    torch.zeros(1, device=options["device"])
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "images.csv")
        start_time = time.perf_counter()
        result = fastadv.evaluate(run, amp=True, per_sample=csv_path, **options)
        seconds = time.perf_counter() - start_time
        rows = list(csv.DictReader(csv_path.read_text("utf-8-sig").splitlines()))
    score = Score(result.robust_accuracy, seconds, tuple(row["robust"] == "1" for row in rows))
    return _TimedEvaluation(result, score, [int(row["index"]) for row in rows])


def _time_in_subprocess(run: fastadv.Run, **options: Any) -> _TimedEvaluation:
    with Subprocess() as process:
        return process.call(_time_evaluation, run, options)


def compare_with_reference(
    run: fastadv.Run,
    image_count: int,
    *,
    reference_name: str = "autoattack",
    model_name: str | None = None,
    eps: float | None = None,
    device: str = DEVICE,
) -> Record:
    """Time each contender in a fresh process, set-up included."""
    config = run.config
    eps = eps or config["eps"]
    options = {"model": model_name, "limit": image_count, "eps": eps, "device": device}
    result, score, indices = _time_in_subprocess(run, **options)
    reference_verdict = None
    if reference_name == "full":
        reference_result, reference, _ = _time_in_subprocess(run, suite="full", **options)
        reference_verdict = reference_result.verdict
    else:
        with Subprocess() as process:
            reference = process.call(score_baseline, build_autoattack, run, model_name, indices, eps, device)
    robust = np.array(score.robust)
    reference_robust = np.array(reference.robust)
    return {
        "method": config["method"],
        "model": config["model"],
        "data": Path(config["data"]).stem,
        "eps": eps,
        "epochs": run.summary["epochs"],
        "weights": result.provenance["weights"],
        "n": result.n,
        "clean": result.clean_accuracy,
        "standard": result.robust_accuracy,
        "verdict": result.verdict,
        "attacks": result.attacks,
        "coverage": result.to_dict()["coverage"],
        "path": result.provenance["fast_path"],
        "seconds": score.seconds,
        "reference": reference.robust_accuracy,
        "reference_verdict": reference_verdict,
        "reference_seconds": reference.seconds,
        "reference_robust_bits": np.packbits(reference_robust).tobytes().hex(),
        "broken_only_by_standard": np.flatnonzero(reference_robust & ~robust).tolist(),
        "broken_only_by_reference": np.flatnonzero(robust & ~reference_robust).tolist(),
    }


def time_whole_test_set(run: fastadv.Run, model_name: str | None, eps: float | None, data: str | None) -> Record:
    result, score, _ = _time_in_subprocess(run, data=data, model=model_name, eps=eps, device=DEVICE)
    return {"n": result.n, "standard": result.robust_accuracy, "verdict": result.verdict, "seconds": score.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=fastadv.Run.open)
    parser.add_argument("--model", help="for runs on your own code")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--eps", type=parse_number, help="overrides the run's")
    parser.add_argument("--reference", choices=("autoattack", "full"), default="autoattack")
    parser.add_argument("--whole-test-set", action="store_true", help="add standard's time on it to a saved comparison")
    parser.add_argument("--data", help="for --whole-test-set, if the run was trained on a sample of a data set")
    arguments = parser.parse_args()
    for run in arguments.runs:
        name = f"{DEVICE}-{arguments.reference}-{run.path.name}"
        if arguments.whole_test_set:
            if not (record := load_result(name)):
                parser.error(f"{name}.json does not exist. Run the comparison without --whole-test-set first.")
            record["whole_test_set"] = time_whole_test_set(run, arguments.model, arguments.eps, arguments.data)
        else:
            record = compare_with_reference(
                run, arguments.limit, reference_name=arguments.reference, model_name=arguments.model, eps=arguments.eps
            )
        save_result(RESULTS_DIRECTORY / f"{name}.json", record)


if __name__ == "__main__":
    main()
