"""The output of `fastadv bench` and `fastadv profile`. No assertion depends on the wall clock."""

import itertools
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastadv.benchmarking import epoch_timing, profiler
from fastadv.benchmarking.workload import measure_peak_bytes
from fastadv.cli import main

SMALL_WORKLOAD_FLAGS = ["--batch-size", "8", "--no-compile", "--device", "cpu"]


@pytest.fixture
def fixed_step_time(monkeypatch):
    """Make `bench` measure 20 ms for every step."""
    monkeypatch.setattr(epoch_timing, "measure_call_seconds", lambda *_: 0.02)


@pytest.mark.thorough
@pytest.mark.usefixtures("fixed_step_time")
def test_bench_projects_an_epoch_that_exceeds_the_time_limit(capsys):
    arguments = ["bench", "nt", "igam", "--model", "lenet-plus", "--seconds", "0.01", "--json"]
    assert main([*arguments, *SMALL_WORKLOAD_FLAGS]) == 0
    normal, igam = json.loads(capsys.readouterr().out)["results"]
    assert (normal["method"], normal["data"], normal["timed"]) == ("normal", "mnist", "projected")
    assert normal["step_ms"] == pytest.approx(20)
    assert normal["epoch_seconds"] == pytest.approx(150)  # MNIST has 7,500 batches of 8.
    assert normal["paper_epoch_seconds"] == 2.7
    assert igam["paper_epoch_seconds"] is None


@pytest.mark.thorough
@pytest.mark.usefixtures("fixed_step_time")
def test_bench_does_not_mark_a_whole_epoch_as_projected(capsys):
    arguments = ["bench", "sads", "--data", "sample", "--model", "mnist-d", "--batch-size", "1000", "--seconds", "10"]
    assert main(arguments) == 0
    assert "0.2 (1.0x) " in capsys.readouterr().out


def test_profile_attributes_time_to_each_pass_and_writes_its_files(capsys, monkeypatch):
    def run_and_report_one_second(step, step_count, _device):
        for _ in range(step_count):
            step()
        return 1.0

    # The clock advances 1 ms per reading, so each entry of a range lasts 1 ms.
    ticks = itertools.count()
    monkeypatch.setattr(profiler, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1e3))
    monkeypatch.setattr(profiler, "measure_call_seconds", run_and_report_one_second)
    arguments = ["profile", "sads", "pgd", "--model", "compact", "--steps", "3", "--out", "out", "--json"]
    assert main([*arguments, *SMALL_WORKLOAD_FLAGS]) == 0

    sads, pgd = json.loads(capsys.readouterr().out)["results"]
    assert list(sads["passes"].values()) == [1, 1, 1, 1]
    assert list(pgd["passes"].values()) == [3, 3, 1, 1]
    assert pgd["step_ms"] == 1000
    assert [pgd["section_ms"][name] for name in pgd["passes"]] == pytest.approx([3, 3, 1, 1])
    assert min(pgd["section_ms"].values()) > 0
    trace_events = json.loads(Path(pgd["trace"]).read_text())["traceEvents"]
    assert "attack backward" in {event["name"] for event in trace_events}
    assert Path("out/profile.png").read_bytes().startswith(b"\x89PNG")
    assert main(["profile", "sads", "--out", "out"]) == 2


@pytest.mark.parametrize(
    ("command", "signal_number"),
    [("bench", signal.SIGINT), ("bench --json", signal.SIGTERM), ("profile --out out --json", signal.SIGINT)],
)
@pytest.mark.usefixtures("fixed_step_time")
def test_finished_rows_are_printed_at_once_and_survive_a_signal(command, signal_number, capsys, monkeypatch):
    name, *flags = command.split()
    module = {"bench": epoch_timing, "profile": profiler}[name]
    build_workload = module.build_workload
    earlier_output = []

    def stop_at_second_method(method, *arguments, **options):
        if method == "sads":
            earlier_output.extend(capsys.readouterr())
            signal.raise_signal(signal_number)
        return build_workload(method, *arguments, **options)

    monkeypatch.setattr(module, "build_workload", stop_at_second_method)
    monkeypatch.setattr(profiler, "_TIMING_SECONDS", 0)
    assert main([name, "normal", "sads", "--model", "mnist-d", *flags, *SMALL_WORKLOAD_FLAGS]) == 128 + signal_number
    stdout, stderr = earlier_output
    if "--json" not in flags:
        assert "150.0 (1.0x)*" in stdout
        return
    assert "1.0x" in stderr and not stdout
    document = json.loads(capsys.readouterr().out)
    assert [result["method"] for result in document["results"]] == ["normal"]
    assert document["complete"] is False
    if name == "profile":
        assert {path.name for path in Path("out").iterdir()} == {"normal.trace.json", "profile.png"}


def test_peak_memory_excludes_freed_tensors():
    def allocate_tensors():
        for byte_count in (1000, 5000, 2000):
            torch.empty(byte_count, dtype=torch.uint8)

    assert measure_peak_bytes(allocate_tensors, "cpu") == 5000
