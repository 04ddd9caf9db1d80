"""Times each fused kernel beside PyTorch's operators (cuDNN for convolutions) and Inductor, and writes JSON.

The shapes are those of real training steps. Each step is also timed whole, with and without fusion, and with
`--fp8-attack` if it is PGD on a ResNet.
`--device cpu` is a rehearsal in Triton's interpreter, whose times mean nothing.
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined.

from fastadv.atomic_io import write_json
from fastadv.benchmarking.estimate import GPU_REWRITES
from fastadv.benchmarking.workload import build_workload
from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.compiler.fusion.api import use_selector
from fastadv.compiler.fusion.measurement import measure_device_seconds, sample_inputs
from fastadv.compiler.fusion.region import Region
from fastadv.compiler.fusion.selection import KernelSelector
from fastadv.device import enable_autotuning, get_amp_dtype, measure_call_seconds, select_device
from fastadv.training.engine import Engine

STEPS: dict[str, dict[str, Any]] = {
    "lenet-plus-pgd-40": {"method": "pgd", "data": "mnist", "model": "lenet-plus", "steps": 40},
    "resnet34-pgd-7": {"method": "pgd", "data": "cifar10", "model": "resnet34", "steps": 7},
    "resnet34-sads": {"method": "sads", "data": "cifar10", "model": "resnet34"},
    "resnet50-pgd-3": {"method": "pgd", "data": "cifar10", "model": "timm:resnet50", "steps": 3, "image_size": (224,)},
}
REHEARSAL = {"method": "fgsm", "data": "mnist", "model": "slim", "batch_size": 2, "image_size": (12,)}
_INDUCTOR_KINDS = ("batch norm", "batch norm backward", "max pool", "classifier head")
"""Inductor leaves convolutions to cuDNN, which the candidate "library + epilogue" already stands for."""
_PROFILE_ROW_COUNT = 20


def measure_inductor_seconds(region: Region, device: torch.device) -> float:
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(region.inputs)}
    for node in region.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in region.outputs])
    compiled = torch.compile(torch.fx.GraphModule(torch.nn.Module(), graph), dynamic=False)
    return measure_device_seconds(functools.partial(compiled, *sample_inputs(region, device).values()), device)


def measure_step_ms(engine: Engine) -> float:
    return 1e3 * min(measure_call_seconds(engine.step, 10, engine.device) for _ in range(5))


def profile_kernels(engine: Engine) -> dict[str, float]:
    """Milliseconds per step of the kernels that take the most time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        measure_call_seconds(engine.step, 1, engine.device)
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)[:_PROFILE_ROW_COUNT]
    return {f"{event.count} x {event.key[:120]}": event.self_device_time_total / 1e3 for event in events}


def compare_step(options: dict[str, Any], selector: KernelSelector, with_inductor: bool) -> dict[str, Any]:
    device = selector.device
    on_gpu = device.type == "cuda"
    kernels: dict[str, dict[str, Any]]
    inductor_kinds = set(_INDUCTOR_KINDS if with_inductor else ())
    tuning_seconds = 0.0

    def select_and_record(regions: Sequence[Region]) -> list[str]:
        nonlocal tuning_seconds
        started = time.perf_counter()
        names = selector(regions)
        tuning_seconds += time.perf_counter() - started
        for region, name in zip(regions, names, strict=True):
            key = selector.get_key(region)
            timings = selector.timings[key]
            if region.kind in inductor_kinds:  # Only the first of each kind, because compiling takes seconds.
                inductor_kinds.remove(region.kind)
                timings["inductor"] = measure_inductor_seconds(region, device)
            microseconds = {candidate: seconds and round(1e6 * seconds, 1) for candidate, seconds in timings.items()}
            kernels.setdefault(key, {"count": 0, "selected": name, "microseconds": microseconds})["count"] += 1
        return names

    result: dict[str, Any] = {}
    dtype = get_amp_dtype(device) if on_gpu else torch.float32
    variants = {"unfused": GPU_REWRITES & ~Rewrite.FUSE_KERNELS, "fused": GPU_REWRITES}
    if options["method"] == "pgd" and "resnet" in options["model"]:
        variants["fp8"] = GPU_REWRITES
    for name, rewrites in variants.items():
        execution = ExecutionConfig(dtype, rewrites, trace=True, cuda_graph=on_gpu)
        engine = build_workload(**options, execution=execution, device=str(device), fp8_attack=name == "fp8").engine
        kernels = {}
        with use_selector(select_and_record):
            engine.step()
        result[name] = {"first_loss": engine.pop_mean_loss(), "kernels": kernels}
        if on_gpu:
            result[name] |= {"step_ms": measure_step_ms(engine), "kernel_ms": profile_kernels(engine)}
        engine.close()
    return result | {"tuning_seconds": tuning_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS)[:3])
    parser.add_argument("--no-inductor", action="store_true")
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    on_gpu = device.type == "cuda"
    steps = {name: STEPS[name] for name in arguments.steps} if on_gpu else {"rehearsal": REHEARSAL}
    with tempfile.TemporaryDirectory() as cache_directory, enable_autotuning(device):
        selector = KernelSelector(device, Path(cache_directory), time_limit=float("inf"))
        results: dict[str, Any] = {"environment": selector.environment, "steps": {}}
        for name, options in steps.items():
            results["steps"][name] = compare_step(options, selector, on_gpu and not arguments.no_inductor)
            write_json(arguments.output_path, results)


if __name__ == "__main__":
    main()
