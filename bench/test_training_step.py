"""Training steps: beside the baselines, with one optimization added at a time, and for each method."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.baselines import BASELINES, Task
from bench.compare_train_step import compare_steps
from bench.timing import DEVICE, measure_interleaved_ms
from fastadv.benchmarking.workload import build_workload
from fastadv.compiler.execution_config import EAGER_FP32, Rewrite
from fastadv.device import enable_autotuning, get_amp_dtype, measure_call_seconds
from fastadv.methods import METHODS

LARGE_MODEL = "resnet34" if DEVICE == "cuda" else "resnet18"


@pytest.mark.parametrize(
    ("model", "method", "round_count"),
    [
        ("lenet-plus", "sads", 4),
        ("lenet-plus", "pgd", 2),
        pytest.param(LARGE_MODEL, "sads", 3, marks=pytest.mark.slow),
        pytest.param(LARGE_MODEL, "pgd", 2, marks=pytest.mark.slow),
    ],
)
def test_step(benchmark, publish, model, method, round_count):
    record, engine = compare_steps(Task(method, model), list(BASELINES), round_count)
    benchmark.group = "training steps"
    benchmark.pedantic(measure_call_seconds, (engine.step, 1, DEVICE), rounds=round_count)
    publish(f"{method}-{model}", record)
    assert math.isfinite(engine.pop_mean_loss())


def measure_engines(engines, round_count, call_count):
    for engine in engines.values():
        engine.step()
    timers = {name: partial(measure_call_seconds, engine.step, call_count, DEVICE) for name, engine in engines.items()}
    timings = measure_interleaved_ms(timers, round_count)
    assert all(math.isfinite(engine.pop_mean_loss()) for engine in engines.values())
    return timings


def test_ablation(benchmark, publish):
    device = torch.device(DEVICE)
    increments = {
        "eager fp32": {},
        "+ half precision": {"dtype": get_amp_dtype(device)},
        "+ layer rewrites": {"rewrites": Rewrite.ALL},
        "+ tracing, with work on weights done once": {"trace": True},
        "+ torch.compile": {"compile": True},
    }
    if DEVICE == "cuda":
        increments["+ CUDA graph"] = {"cuda_graph": True}
    execution = EAGER_FP32
    engines = {}
    with enable_autotuning(device):
        for name, changes in increments.items():
            execution = replace(execution, **changes)
            engines[name] = build_workload("pgd", "mnist", steps=10, execution=execution).engine
        publish("ablation", {"ms": benchmark.pedantic(measure_engines, (engines, 5, 1))})


def test_dropout_cost(benchmark, publish):
    with enable_autotuning(torch.device(DEVICE)):
        engines = {
            name: build_workload("sads", "mnist", amp=True, dropout_p=probability).engine
            for name, probability in (("fgsm", 0.0), ("sads", 0.8))
        }
        publish("dropout-cost", {"ms": benchmark.pedantic(measure_engines, (engines, 50, 3))})


@pytest.mark.parametrize("name", METHODS)
def test_method(benchmark, name):
    with enable_autotuning(torch.device(DEVICE)):
        engine = build_workload(name, "sample", model="compact", amp=True, compile=False).engine
        engine.warm_up(0.9, 6)
        benchmark.group = "each method's last phase, on compact"
        benchmark.pedantic(measure_call_seconds, (engine.step, 1, DEVICE), rounds=5, warmup_rounds=1)
    assert math.isfinite(engine.pop_mean_loss())
