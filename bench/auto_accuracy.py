"""`auto` on whole test sets: `python -m bench.auto_accuracy DIRECTORY DATA`. Finished runs are reused."""

import argparse
from pathlib import Path
from typing import Any

import torch

import fastadv
from bench.compare_autoattack import compare_with_reference
from bench.results import RESULTS_DIRECTORY, Record, save_result
from bench.timing import DEVICE
from fastadv.config_parsing import format_flag
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.methods.auto import Auto
from fastadv.training.presets import PRESETS

RECORDED_OPTIONS = {
    "budget": str,
    "model": str,
    "epochs": int,
    "batch_size": int,
    "steps": int,
    "reach": float,
    "overshoot": float,
    "loss_exponent": float,
    "label_smoothing": float,
    "weight_decay": float,
    "crop_padding": int,
}
"""The training options that a result may override, with their types."""


def list_overrides(record: Record) -> list[tuple[str, Any]]:
    """Return the flag and value of each option that `record` sets."""
    return [(format_flag(option), record[option]) for option in RECORDED_OPTIONS if record.get(option) is not None]


def get_paper_pgd_options(preset: str) -> dict[str, Any]:
    """Return the options of the SADS paper's PGD, except that any misclassified iterate counts."""
    options = PRESETS[preset].methods["pgd"]
    return {"attack": "pgd", "start_radius": options.get("step_size"), **options}


def count_training_flops(run: fastadv.Run) -> float:
    """Count the network's passes in a finished `auto` run, whose attack may have grown. Muon is not counted."""
    config = run.config
    model = run.load()
    step_passes = Auto(steps=config["steps"]).passes
    total_passes = step_passes * run.summary["steps"]
    growth_records = [record for record in run.metrics if "phase" in record and not config["even_cost"]]
    for record in growth_records:
        grown_passes = Auto(steps=record["phase"], most_steps=record["phase"]).passes
        total_passes += (grown_passes - step_passes) * (run.summary["steps"] - record["step"])
        step_passes = grown_passes
    return total_passes * config["batch_size"] * count_forward_flops(model, torch.zeros(2, *model.shape))


def score_run(run: fastadv.Run, **evaluation_options: Any) -> Record:
    pgd_result = fastadv.evaluate(run, amp=True, **get_paper_pgd_options(run.config["preset"]), **evaluation_options)
    standard_result = fastadv.evaluate(run, amp=True, **evaluation_options)
    return {
        "model": run.config["model"],
        "seconds": run.summary["train_seconds"],
        "flops": count_training_flops(run),
        "epochs": run.summary["epochs"],
        "status": run.summary["status"],
        "n": standard_result.n,
        "clean": pgd_result.clean_accuracy,
        "pgd": pgd_result.robust_accuracy,
        "attack": next(iter(pgd_result.attacks)),
        "standard": standard_result.robust_accuracy,
        "verdict": standard_result.verdict,
    }


def measure_seed(run_directory: Path, **training_options: Any) -> Record:
    if run_directory.exists():
        return score_run(fastadv.resume(run_directory))
    return score_run(fastadv.train("auto", out=run_directory, amp=True, **training_options))


def confirm_with_autoattack(run: fastadv.Run, image_count: int) -> Record:
    comparison = compare_with_reference(run, image_count)
    return {key: comparison[key] for key in ("n", "standard", "reference")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("data")
    parser.add_argument("--preset", help="for data that is a file")
    for option, option_type in RECORDED_OPTIONS.items():
        parser.add_argument(format_flag(option), type=option_type)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--confirm", type=int, metavar="N", help="run AutoAttack on N images of the first seed")
    arguments = parser.parse_args()
    preset = arguments.preset or arguments.data
    overrides = {option: getattr(arguments, option) for option in RECORDED_OPTIONS}
    suffixes = [
        f"{value}-{flag.removeprefix('--')}".removesuffix("-budget") for flag, value in list_overrides(overrides)
    ]
    name = "-".join(["auto", preset, *suffixes])
    options = {"data": arguments.data, "preset": preset, **overrides}
    seeds = [
        measure_seed(arguments.directory / f"{name}-seed{seed}", seed=seed, **options)
        for seed in range(arguments.seeds)
    ]
    record = {"data": preset, **overrides, "seeds": seeds}
    if arguments.confirm:
        first_run = fastadv.Run.open(arguments.directory / f"{name}-seed0")
        record["autoattack"] = confirm_with_autoattack(first_run, arguments.confirm)
    save_result(RESULTS_DIRECTORY / f"{DEVICE}-{name}.json", record)


if __name__ == "__main__":
    main()
