"""A method's real training step on random images, for timing. Nothing is downloaded."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastadv.common_options import ExecutionOptions
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.device import should_compile
from fastadv.errors import make_unknown_choice_error
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.models.factory import build_model
from fastadv.models.preprocessing import NormalizedModel
from fastadv.training.engine import Engine
from fastadv.training.engine_factory import build_engine, select_training_execution
from fastadv.training.setup import prepare_job

_BATCH_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class WorkloadConfig(ExecutionOptions):
    data: str | None = None
    """The named data set whose image size, length and preset apply."""
    model: str | None = None
    """Any model that `fastadv train` takes. Unset: the preset's."""
    batch_size: int = 128
    """Images in each update."""
    image_size: tuple[int, ...] | None = None
    """One size, or height,width, in place of the data set's."""
    steps: int | None = None
    """Attack steps, for the methods that have them. Unset: the preset's."""


@dataclass(frozen=True)
class Workload:
    engine: Engine
    steps_per_epoch: int
    flops: float
    """Of a step, as its passes would cost without any rewrite."""


def build_workload(method: str, data: str, *, execution: ExecutionConfig | None = None, **overrides: Any) -> Workload:
    """`execution` bypasses the parity check. Any teacher or source model is untrained, which costs the same."""
    if data not in NAMED_DATASETS:
        raise make_unknown_choice_error("data set", data, NAMED_DATASETS)
    dataset = NAMED_DATASETS[data]
    # The learning rate is low, so that random labels cannot make the loss diverge.
    options: dict[str, Any] = {"preset": data, "batch_size": 128, "lr": 1e-4}
    options |= {name: value for name, value in overrides.items() if value is not None}
    sample_count = max(_BATCH_COUNT * options["batch_size"], dataset.class_count)
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (sample_count, *dataset.shape), dtype=torch.uint8, generator=generator)
    job = prepare_job(method, None, (images, torch.arange(sample_count) % dataset.class_count), options)

    config = job.config
    sample_flops = count_forward_flops(job.model, job.train_set[:2].to_batch(job.device).images) * job.method.passes
    preset_flops = sample_flops * dataset.train_size * config.epochs
    compile = options.get("compile", should_compile(job.device, preset_flops, job.model))
    # The run is long, so that a few steps stay in one phase.
    job = replace(job, config=replace(config, compile=compile, epochs=100_000))
    frozen_modules = [
        NormalizedModel(
            build_model(run_options.get("model", config.model), job.model.shape, dataset.class_count),
            job.model.shape,
            job.model.classes,
        )
        for run_options in job.frozen_runs.values()
        if isinstance(run_options, dict)
    ]
    for module in frozen_modules:
        module.to(job.device).requires_grad_(False)
    engine = build_engine(job, execution or select_training_execution(job), frozen_modules)
    return Workload(engine, dataset.train_size // config.batch_size, sample_flops * config.batch_size)


def silence_profiler_logs() -> None:
    """Without a GPU, torch's profiler logs its absence as an error. With one, its errors matter."""
    if not torch.cuda.is_available():
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def measure_peak_bytes(step: Callable[[], object], device: torch.device | str) -> int:
    """Return the peak tensor memory during one step, above that in use before it."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - initial_bytes
    silence_profiler_logs()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    assert profiler.kineto_results is not None
    events = sorted(
        (event for event in profiler.kineto_results.events() if event.name() == "[memory]"),
        key=lambda event: event.start_ns(),
    )
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)
