"""Selection among planted candidates. The timer reads a simulated clock, so nothing here depends on real time."""

import json

import pytest
import torch
from torch import nn

from fastadv.benchmarking.estimate import GPU_REWRITES
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.compiler.fusion import api, selection
from fastadv.compiler.fusion.graph_index import GraphIndex
from fastadv.compiler.fusion.region import UNFUSED, Call, Region
from fastadv.compiler.fusion.selection import KernelSelector
from fastadv.compiler.fusion.tensor_specs import record_specs
from fastadv.compiler.tracing import trace_function
from fastadv.device import disable_tf32
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.parity_check import ParityChecker
from fastadv_kernels.dispatch import use_triton
from tests.helpers import CPU, build_tiny_cnn, make_random_dataset

pytest.importorskip("triton")
UNFUSED_SECONDS = 5.0
elapsed_seconds = []


@torch.library.custom_op("fastadv_test::planted_relu", mutates_args=())
def planted_relu(values: torch.Tensor, behavior: str, seconds: float) -> torch.Tensor:
    elapsed_seconds.append(seconds)
    result = values.relu()
    if behavior == "raises":
        raise RuntimeError("out of shared memory")
    if behavior == "wrong":
        result[-1, -1] += 0.01
    if behavior == "nan":
        result[0, 0] = torch.nan
    if behavior == "zeros":
        result.zero_()
    return result


def read_simulated_clock(function, device):
    elapsed_seconds.clear()
    function()
    return sum(elapsed_seconds) or UNFUSED_SECONDS


def make_region(candidates, row_count=8):
    """A ReLU whose traced input is all zeros, as a static buffer is. `candidates` maps a behavior to its seconds."""
    values = torch.zeros(row_count, 16)
    graph, constants = trace_function(lambda: [values.relu()])
    record_specs(graph, constants)
    (node,) = GraphIndex(graph).find_calls(torch.ops.aten.relu.default)
    target = torch.ops.fastadv_test.planted_relu.default
    calls = {name: [Call(target, (node.args[0], name, seconds), [node])] for name, seconds in candidates.items()}
    return Region("relu", [node], calls)


@pytest.fixture
def make_selector(tmp_path):
    return lambda time_limit=600, timer=read_simulated_clock: KernelSelector(CPU, tmp_path / "cache", time_limit, timer)


def fail_to_time(function, device):
    pytest.fail("a candidate was timed")


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ({"slow": 4.0, "fast": 2.0}, "fast"),
        ({"slow": 9.0}, UNFUSED),
        ({"wrong": 1.0, "nan": 1.0, "zeros": 1.0, "raises": 1.0, "slow": 4.0}, "slow"),
        ({"wrong": 1.0}, UNFUSED),
    ],
)
def test_the_fastest_correct_candidate_is_selected(make_selector, candidates, expected):
    assert make_selector()([make_region(candidates)]) == [expected]


def test_choices_are_cached_by_shape_and_environment(make_selector, monkeypatch):
    make_selector()([make_region({"first": 1.0, "second": 2.0})])
    swapped = {"first": 2.0, "second": 1.0}
    assert make_selector(timer=fail_to_time)([make_region(swapped)]) == ["first"]
    assert make_selector()([make_region(swapped, row_count=9)]) == ["second"]
    monkeypatch.setattr(selection, "describe_environment", lambda device: "another card")
    assert make_selector()([make_region(swapped)]) == ["second"]


@pytest.mark.parametrize("content", ["{", "[]", "unknown candidate"])
def test_an_invalid_cache_is_measured_again(make_selector, tmp_path, content):
    selector = make_selector()
    selector([make_region({"fast": 1.0})])
    if content == "unknown candidate":
        content = json.dumps(dict.fromkeys(selector.choices, content))
    next((tmp_path / "cache").iterdir()).write_text(content)
    assert make_selector()([make_region({"fast": 1.0})]) == ["fast"]


def test_an_unwritable_cache_is_not_an_error(make_selector, tmp_path):
    (tmp_path / "cache").write_text("a file, not a directory")
    assert make_selector()([make_region({"fast": 1.0})]) == ["fast"]


def test_regions_past_the_time_limit_stay_unfused_until_a_later_run(make_selector):
    regions = [make_region({"fast": 1.0}, row_count) for row_count in range(1, 10)]
    first_choices = make_selector(time_limit=1e-9)(regions)
    assert first_choices[0] == "fast"
    assert first_choices[-1] == UNFUSED
    assert make_selector(time_limit=1e-9)(regions) == ["fast"] * len(regions)


def test_recorded_choices_are_repeated_in_place_of_the_cache(make_selector, monkeypatch):
    monkeypatch.setattr(api, "can_use_triton", lambda device: True)
    region = make_region({"fast": 1.0})
    selector = make_selector(time_limit=0)
    monkeypatch.setattr(api, "get_device_selector", lambda device: selector)
    selector([region])
    recorded = json.dumps(api.get_kernel_choices(CPU))
    assert make_selector()([region]) == ["fast"]
    selector = make_selector(timer=fail_to_time)
    api.restore_kernel_choices(CPU, json.loads(recorded))
    assert selector([region]) == [UNFUSED]


@pytest.mark.usefixtures("large_tiles")
def test_the_real_candidates_pass_the_check(triton_device, tmp_path):
    """A check that rejected correct kernels would go unnoticed elsewhere, because the result stays right."""
    images, labels = make_random_dataset(4)[:].to_batch(triton_device)
    network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), *build_tiny_cnn(8, 4))
    checker = ParityChecker(network.to(triton_device), images, labels, training=True)
    selector = KernelSelector(triton_device, tmp_path, 600)
    with disable_tf32(), api.use_selector(selector):
        assert checker.find_error(ExecutionConfig(rewrites=GPU_REWRITES, trace=True)) is None
    assert len({key.split()[0] for key in selector.timings}) >= 7
    assert {key: timings for key, timings in selector.timings.items() if None in timings.values()} == {}


def test_the_fallback_policy_drops_only_fusion_when_it_fails():
    def select_and_fail(regions):
        raise RuntimeError("planted failure")

    images, labels = make_random_dataset(4)[:].to_batch(CPU)
    checker = ParityChecker(build_tiny_cnn(), images, labels, training=True)
    messages = []
    with use_triton(False), api.use_selector(select_and_fail):
        requested = ExecutionConfig(rewrites=GPU_REWRITES, trace=True)
        selected = select_execution_config(requested, checker.find_error, messages.append)
    assert selected.trace
    assert [rewrite.name for rewrite in GPU_REWRITES & ~selected.rewrites] == ["FUSE_KERNELS"]
    assert "planted failure" in messages[0]


@pytest.fixture
def device_selector(make_selector, monkeypatch):
    selector = make_selector()
    monkeypatch.delenv(api.TIME_LIMIT_VARIABLE, raising=False)
    monkeypatch.setattr(api, "can_use_triton", lambda device: True)
    monkeypatch.setattr(api, "get_device_selector", lambda device: selector)
    return selector


def test_short_work_uses_cached_choices_and_measures_no_others(device_selector, make_selector):
    region = make_region({"fast": 1.0})
    with api.limit_tuning(CPU, lambda: 1e12):
        assert device_selector([region]) == [UNFUSED]
    with api.limit_tuning(CPU, lambda: 1e17):
        assert device_selector([region]) == ["fast"]
    with api.limit_tuning(CPU, lambda: 1e12):
        assert device_selector([region, make_region({"fast": 1.0}, row_count=9)]) == ["fast", UNFUSED]


def test_an_explicit_time_limit_measures_short_work(device_selector, monkeypatch):
    monkeypatch.setenv(api.TIME_LIMIT_VARIABLE, "60")
    with api.limit_tuning(CPU, lambda: 1e12):
        assert device_selector([make_region({"fast": 1.0})]) == ["fast"]


def test_a_resumed_run_keeps_a_region_that_was_not_measured_unfused(device_selector):
    region = make_region({"fast": 1.0})
    with api.limit_tuning(CPU, lambda: 1e12):
        device_selector([region])
    api.restore_kernel_choices(CPU, api.get_kernel_choices(CPU))
    assert device_selector([region]) == [UNFUSED]
