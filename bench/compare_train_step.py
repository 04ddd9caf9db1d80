"""One training step beside the baselines, interleaved: `python -m bench.compare_train_step MODEL METHOD FILE`."""

import argparse
import functools
import importlib.util
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.baselines import BASELINES, Task, build_baseline_step, build_fastadv_workload
from bench.results import Record, save_result
from bench.timing import DEVICE, Subprocess, choose_call_count, measure_interleaved_ms
from fastadv.benchmarking.workload import measure_peak_bytes
from fastadv.device import measure_call_seconds, measure_matmul_flop_rate
from fastadv.training.engine import Engine

_get_baseline_step = functools.cache(build_baseline_step)


def _measure_baseline_seconds(name: str, task: Task, call_count: int) -> float:
    return measure_call_seconds(_get_baseline_step(name, task), call_count, task.device)


def _measure_baseline_memory(name: str, task: Task) -> int:
    return measure_peak_bytes(_get_baseline_step(name, task), task.device)


def _is_available(name: str, task: Task) -> bool:
    if name == "cuda graph":
        return task.device == "cuda"
    return name.startswith("tuned") or importlib.util.find_spec(name) is not None


def compare_steps(
    task: Task, baseline_names: Sequence[str], round_count: int, *, compile: bool | None = None
) -> tuple[Record, Engine]:
    """Return the median milliseconds of each contender, and fastadv's engine."""
    start_time = time.perf_counter()
    workload = build_fastadv_workload(task, compile=compile)
    set_up_seconds = time.perf_counter() - start_time
    engine = workload.engine
    call_count = choose_call_count(engine.step, task.device)
    record: Record = {
        "task": str(task),
        "path": str(engine.execution),
        "set_up_seconds": set_up_seconds,
        "steps_per_epoch": workload.steps_per_epoch,
        "rounds": round_count,
        "steps_a_round": call_count,
    }
    timers = {
        "fastadv": lambda: measure_call_seconds(engine.step, call_count, task.device),
        "floor": lambda: workload.flops / measure_matmul_flop_rate(torch.device(task.device)),
    }
    with Subprocess() as process:
        for name in baseline_names:
            if _is_available(name, task):
                timers[name] = functools.partial(process.call, _measure_baseline_seconds, name, task, call_count)
        record["ms"] = measure_interleaved_ms(timers, round_count)
        if task.device == "cpu":
            record["peak_mb"] = {
                "fastadv": measure_peak_bytes(engine.step, "cpu") / 1e6,
                "tuned eager": process.call(_measure_baseline_memory, "tuned eager", task) / 1e6,
            }
    return record, engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="any that `fastadv train` takes")
    parser.add_argument("method", choices=("sads", "pgd"))
    parser.add_argument("file", type=Path, help="the JSON file to write")
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="for fastadv; unset: the preset's")
    parser.add_argument("--against", nargs="+", choices=BASELINES, default=list(BASELINES))
    arguments = parser.parse_args()
    task = Task(arguments.method, arguments.model, arguments.device, arguments.batch_size, arguments.image_size)
    record, _ = compare_steps(task, arguments.against, arguments.rounds, compile=arguments.compile)
    save_result(arguments.file, record, arguments.device)


if __name__ == "__main__":
    main()
