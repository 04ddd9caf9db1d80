"""Profiles a training step by section and by operator."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fastadv import methods
from fastadv.atomic_io import write_atomically
from fastadv.benchmarking.epoch_timing import get_workload_options
from fastadv.benchmarking.workload import WorkloadConfig, build_workload, silence_profiler_logs
from fastadv.compiler.profiler_ranges import PROFILER_RANGES, listen_to_ranges
from fastadv.console import log_info
from fastadv.device import enable_autotuning, measure_call_seconds, select_device
from fastadv.errors import require
from fastadv.methods.user_method import get_short_name
from fastadv.report.plots import plot_step_profile
from fastadv.run_directory import require_empty_directory

_PLOT_FILENAME = "profile.png"
_TIMING_SECONDS = 2.0
_TOP_OPERATOR_COUNT = 8


@dataclass(frozen=True)
class Profile:
    method: str
    model: str
    path: str
    step_ms: float
    section_ms: dict[str, float]
    passes: dict[str, int]
    operator_ms: dict[str, float]
    trace: str


class _RangeTimer:
    """Accumulates the duration and entry count of each profiler range. An empty name closes the current range."""

    def __init__(self, device: torch.device) -> None:
        self._synchronize = getattr(torch, device.type).synchronize
        self._exit_stack = ExitStack()
        self.reset()

    def reset(self) -> None:
        self._exit_stack.close()
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self._current_range = ""
        self._start_time = time.perf_counter()

    def enter_range(self, name: str) -> None:
        self._synchronize()
        self._exit_stack.close()
        now = time.perf_counter()
        self.seconds[self._current_range] += now - self._start_time
        self.counts[name] += 1
        self._current_range = name
        self._start_time = now
        if name:
            self._exit_stack.enter_context(torch.profiler.record_function(name))


def _get_top_operator_ms(profiler: torch.profiler.profile, device: torch.device) -> dict[str, float]:
    microseconds: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.key not in PROFILER_RANGES:
            name = "fused elementwise kernels" if "CompiledFxGraph" in event.key else event.key
            microseconds[name] += event.self_cpu_time_total if device.type == "cpu" else event.self_device_time_total
    return {name: duration / 1e3 for name, duration in microseconds.most_common(_TOP_OPERATOR_COUNT)}


def _profile_method(method: str, config: WorkloadConfig, device: torch.device, trace_path: Path) -> Profile:
    timer = _RangeTimer(device)
    # A CUDA graph replay does not execute the range markers.
    options = get_workload_options(method, config)
    options["cuda_graph"] = False
    engine = build_workload(method, config.data or "mnist", **options).engine
    with listen_to_ranges(timer.enter_range):
        engine.step()
        step_count = max(1, int(_TIMING_SECONDS / measure_call_seconds(engine.step, 1, device)))
        timer.reset()
        step_seconds = measure_call_seconds(engine.step, step_count, device)
        timer.enter_range("")
        section_ms = {name: 1e3 * timer.seconds[name] / step_count for name in PROFILER_RANGES}
        pass_ranges = [name for name in PROFILER_RANGES if name.endswith(("forward", "backward"))]
        pass_counts = {name: timer.counts[name] // step_count for name in pass_ranges}
        silence_profiler_logs()
        with torch.profiler.profile() as profiler:
            engine.step()
            timer.enter_range("")
    profiler.export_chrome_trace(str(trace_path))
    return Profile(
        method=method,
        model=engine.config.model,
        path=str(engine.execution),
        step_ms=1e3 * step_seconds,
        section_ms=section_ms,
        passes=pass_counts,
        operator_ms=_get_top_operator_ms(profiler, device),
        trace=str(trace_path),
    )


def _assign_trace_paths(method_names: Sequence[str], output_directory: Path) -> dict[str, Path]:
    """Classes in two files may have the same name."""
    paths: dict[str, Path] = {}
    for index, method in enumerate(method_names, 1):
        path = output_directory / f"{get_short_name(method)}.trace.json"
        if path in paths.values():
            path = output_directory / f"{get_short_name(method)}-{index}.trace.json"
        paths[method] = path
    return paths


def get_plot_path(profile: Profile) -> Path:
    return Path(profile.trace).with_name(_PLOT_FILENAME)


def profile_methods(names: Sequence[str], config: WorkloadConfig, out: str | None) -> Iterator[Profile]:
    """Profile the first phase of each method. The plot in the directory `out` covers every profile yielded so far."""
    method_names = list(dict.fromkeys(methods.load_method(name)[0] for name in names))
    require(method_names, "Name one or more methods, as in `fastadv profile sads pgd`.")
    device = select_device(config.device)
    output_directory = Path(out or time.strftime("runs/profile-%Y%m%d-%H%M%S")).expanduser()
    require_empty_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    if config.compile is None and device.type == "cpu":
        log_info("Profiling the uncompiled step. --compile profiles the compiled one, and can take minutes on a CPU.")
        config = replace(config, compile=False)
    section_ms_by_method = {}
    for method, trace_path in _assign_trace_paths(method_names, output_directory).items():
        log_info(f"Profiling {method}.", "bold")
        with enable_autotuning(device):
            profile = _profile_method(method, config, device, trace_path)
        section_ms_by_method[method] = profile.section_ms
        write_atomically(get_plot_path(profile), plot_step_profile(section_ms_by_method))
        yield profile
