"""The timed stages of `bench.gpu_check`. Each runs as `python -m bench.gpu_stages FUNCTION JSON_KEYWORDS`."""

import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastadv
from bench.auto_accuracy import score_run
from bench.baselines import BASELINES, Task, build_baseline_step, build_fastadv_workload
from bench.compare_autoattack import compare_with_reference
from bench.end_to_end import time_commands
from bench.gpu_check import FP8_CONTENDER
from bench.results import Record, load_result, save_result
from bench.stage_scheduler import wait_for_exclusive_access
from bench.timing import choose_call_count, measure_interleaved_ms
from fastadv.benchmarking.epoch_timing import benchmark_methods
from fastadv.benchmarking.workload import WorkloadConfig
from fastadv.compiler.fusion.api import TIME_LIMIT_VARIABLE, get_kernel_choices
from fastadv.device import measure_call_seconds

_ROUND_COUNT = 3
_TUNING_SECONDS = "180"
_PROFILE_ROW_COUNT = 40


def _print_kernel_profile(step: Any, device: str) -> None:
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity]) as profiler:
        measure_call_seconds(step, 1, device)
    averages = profiler.key_averages()
    print(averages.table(f"self_{device}_time_total", _PROFILE_ROW_COUNT, max_name_column_width=90))


def time_step(output_directory: str, contender: str, task_fields: dict[str, Any]) -> None:
    """Add one contender's step time to the task's result file, and log its profile by kernel."""
    task = Task(**task_fields)
    start_time = time.perf_counter()
    details: Record = {}
    if contender in BASELINES:
        step = build_baseline_step(contender, task)
    else:
        # Other stages compile meanwhile, and the default limit could then leave part of the timed step unfused.
        os.environ.setdefault(TIME_LIMIT_VARIABLE, _TUNING_SECONDS)
        workload = build_fastadv_workload(
            task, compile=contender == "fastadv compiled", fp8_attack=contender == FP8_CONTENDER
        )
        step = workload.engine.step
        details = {"path": str(workload.engine.execution), "steps_per_epoch": workload.steps_per_epoch}
        details["kernel_choices"] = get_kernel_choices(workload.engine.device)
    details["set_up_seconds"] = time.perf_counter() - start_time

    wait_for_exclusive_access()
    step()
    timer = partial(measure_call_seconds, step, choose_call_count(step, task.device), task.device)
    milliseconds = measure_interleaved_ms({contender: timer}, _ROUND_COUNT)
    name = f"{task.device}-{task.method}-{task.model.rpartition(':')[2]}"
    record = {"task": str(task), "ms": {}, "details": {}} | load_result(name, Path(output_directory))
    record["ms"] |= milliseconds
    record["details"][contender] = details
    save_result(Path(output_directory, f"{name}.json"), record, task.device)
    if contender != "torchattacks":
        _print_kernel_profile(step, task.device)


def time_epochs(output_directory: str, methods: list[str], options: dict[str, Any]) -> None:
    """Add `methods` to Table 4 of the SADS paper."""
    config = WorkloadConfig(amp=True, compile=False, **options)
    # The first pass fills the kernel caches outside the exclusive period.
    list(benchmark_methods(methods, config, 1e-3))
    wait_for_exclusive_access()
    name = f"{config.device}-table-4"
    rows = load_result(name, Path(output_directory)).get("results", [])
    for timing in benchmark_methods(methods, config, 1.0):
        rows.append(asdict(timing))
        save_result(Path(output_directory, f"{name}.json"), {"results": rows}, config.device)


def time_whole_commands(output_directory: str, device: str, commands: list[str]) -> None:
    wait_for_exclusive_access()
    os.environ.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
    time_commands(commands, device, Path(output_directory, f"{device}-commands.json"))


def time_evaluation(output_directory: str, device: str, image_count: int, options: dict[str, Any]) -> None:
    """Train SADS with `options`, then time the standard suite beside reference AutoAttack."""
    with tempfile.TemporaryDirectory() as run_directory:
        run = fastadv.train("sads", amp=True, device=device, out=run_directory, **options)
        wait_for_exclusive_access()
        record = compare_with_reference(run, image_count, device=device)
    save_result(Path(output_directory, f"{device}-autoattack-sads-default.json"), record, device)


def measure_auto_accuracy(output_directory: str, device: str, options: dict[str, Any]) -> None:
    """Train `auto` within the `budget` of `options`, and score it on the whole test set."""
    wait_for_exclusive_access()
    with tempfile.TemporaryDirectory() as run_directory:
        run = fastadv.train("auto", amp=True, device=device, out=run_directory, **options)
        seeds = [score_run(run, device=device, limit=options.get("limit"))]
    record = {"data": options["preset"], "budget": options["budget"], "seeds": seeds}
    save_result(Path(output_directory, f"{device}-auto-{options['preset']}-{options['budget']}.json"), record, device)


def time_module(output_directory: str, module: str, device: str, filename: str, flags: Sequence[str] = ()) -> None:
    """Run a benchmark that takes its result file and `--device`."""
    wait_for_exclusive_access()
    sys.argv = [module, str(Path(output_directory, filename)), "--device", device, *flags]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
