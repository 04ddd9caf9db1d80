"""Seconds per epoch for each method, beside Table 4 of the SADS paper."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fastadv import methods
from fastadv.benchmarking.workload import WorkloadConfig, build_workload, measure_peak_bytes
from fastadv.console import log_info
from fastadv.device import enable_autotuning, measure_call_seconds, select_device
from fastadv.training.time_limit import TIMING_PROGRESS_POINTS

PAPER_SECONDS = {
    ("mnist", "lenet-plus"): {"normal": 2.7, "fgsm": 4.1, "ensemble": 5.5, "pgd": 53.0, "sads": 4.3},
    ("cifar10", "resnet34"): {"normal": 31.0, "fgsm": 53.0, "ensemble": 59.0, "pgd": 238.0, "sads": 56.0},
}
"""Published seconds per epoch on a Titan Xp, by data set and model."""
_WARMUP_STEPS = 8


@dataclass(frozen=True)
class Timing:
    method: str
    data: str
    model: str
    batch_size: int
    step_ms: float
    step_ms_range: tuple[float, float]
    epoch_seconds: float
    timed: str
    """`whole` if `steps_timed` covers an epoch, otherwise `projected`."""
    steps_timed: int
    compile_seconds: float
    """The total setup time: parity check, tracing, compilation and CUDA graph capture."""
    peak_memory_mb: float
    gflops: float
    path: str
    paper_epoch_seconds: float | None


def get_workload_options(method: str, config: WorkloadConfig) -> dict[str, Any]:
    """Return the keyword arguments of `build_workload`. `steps` is unset for a method without that option."""
    options = asdict(config)
    del options["data"]
    _, method_class = methods.load_method(method)
    if "steps" not in method_class.__dataclass_fields__:
        options["steps"] = None
    return options


def _time_method(method: str, data: str, config: WorkloadConfig, time_limit: float, device: torch.device) -> Timing:
    start_time = time.perf_counter()
    workload = build_workload(method, data, **get_workload_options(method, config))
    engine = workload.engine
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for progress in TIMING_PROGRESS_POINTS:
        engine.warm_up(progress, _WARMUP_STEPS)
    setup_seconds = time.perf_counter() - start_time
    # A CUDA graph allocates during capture, not during replay, so the peak must include the warm-up.
    peak_bytes = torch.cuda.max_memory_allocated() if device.type == "cuda" else measure_peak_bytes(engine.step, device)

    round_count = len(TIMING_PROGRESS_POINTS)
    max_steps_per_round = int(time_limit / round_count / measure_call_seconds(engine.step, 1, device))
    steps_per_round = max(1, min(max_steps_per_round, math.ceil(workload.steps_per_epoch / round_count)))
    step_seconds = []
    for progress in TIMING_PROGRESS_POINTS:
        engine.warm_up(progress, steps_per_round)
        step_seconds.append(measure_call_seconds(engine.step, steps_per_round, device))
    mean_step_seconds = statistics.mean(step_seconds)
    steps_timed = steps_per_round * round_count

    paper_epoch_seconds = None
    if config.steps is None and config.image_size is None:
        paper_epoch_seconds = PAPER_SECONDS.get((data, engine.config.model), {}).get(method)
    return Timing(
        method=method,
        data=data,
        model=engine.config.model,
        batch_size=config.batch_size,
        step_ms=1e3 * mean_step_seconds,
        step_ms_range=(1e3 * min(step_seconds), 1e3 * max(step_seconds)),
        epoch_seconds=mean_step_seconds * workload.steps_per_epoch,
        timed="whole" if steps_timed >= workload.steps_per_epoch else "projected",
        steps_timed=steps_timed,
        compile_seconds=setup_seconds,
        peak_memory_mb=peak_bytes / 1e6,
        gflops=workload.flops / mean_step_seconds / 1e9,
        path=str(engine.execution),
        paper_epoch_seconds=paper_epoch_seconds,
    )


def _select_datasets(config: WorkloadConfig) -> list[str]:
    if config.data:
        return [config.data]
    if paper_datasets := [data for data, model in PAPER_SECONDS if config.model in (None, model)]:
        return paper_datasets
    return ["mnist" if str(config.model).startswith("mnist") else "cifar10"]


def benchmark_methods(names: Sequence[str], config: WorkloadConfig, time_limit: float) -> Iterator[Timing]:
    """Time each method for about `time_limit` seconds. `names` and `config.data` default to the paper's."""
    method_names = [methods.load_method(name)[0] for name in names] or list(PAPER_SECONDS["mnist", "lenet-plus"])
    device = select_device(config.device)
    for data in _select_datasets(config):
        for method in method_names:
            log_info(f"Timing {method} on {data}.", "bold")
            with enable_autotuning(device):
                yield _time_method(method, data, config, time_limit, device)
