"""Two real processes, over gloo."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastadv
from fastadv.cli import main
from tests.helpers import SMALL_CNN, launch_torchrun

pytestmark = pytest.mark.compiles


def make_arguments(small_npz, method, epochs, lr=0.02):
    options = f"--model {SMALL_CNN} --eps 0.05 --epochs {epochs} --lr {lr} --crop-padding 1 --flip --device cpu"
    return ["train", method, "--data", str(small_npz), *options.split()]


def test_two_ranks_match_one_on_the_same_global_batch(small_npz):
    command = [*make_arguments(small_npz, "pgd", 1, lr=0.08), "--steps", "2", "--dropout-p", "0.3"]
    command += ["--batch-size", "64", "--schedule", "one-cycle"]
    assert main([*command, "--out", "one"]) == 0
    stdout, _ = launch_torchrun("fastadv", *command, "--out", "two", "--json").communicate()
    assert json.loads(stdout)["ranks"] == 2
    torch.testing.assert_close(*(load_file(f"{run}/last.safetensors") for run in ("one", "two")), atol=2e-4, rtol=0)

    single_process = fastadv.evaluate("two", model=SMALL_CNN, attack="pgd", limit=131, device="cpu")
    stdout, _ = launch_torchrun(
        "fastadv", *f"eval two --model {SMALL_CNN} --attack pgd --limit 131 --device cpu --json".split()
    ).communicate()
    assert json.loads(stdout)["per_class"] == single_process.per_class


@pytest.mark.slow
def test_two_ranks_match_one_with_augmentation_and_extra_data(small_npz):
    command = [*make_arguments(small_npz, "normal", 1), "--limit", "640", "--extra-data", str(small_npz)]
    command += ["--extra-fraction", "0.3", "--class-balanced", "--augment", "cutout,cutmix,color-jitter"]
    main([*command, "--out", "one"])
    launch_torchrun("fastadv", *command, "--out", "two").communicate()
    assert fastadv.Run.open("two").summary["ranks"] == 2
    torch.testing.assert_close(*(load_file(f"{run}/last.safetensors") for run in ("one", "two")), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("stage", "expected_path"),
    [pytest.param("tracing", "fp32, rewritten", marks=pytest.mark.slow), ("compiling", "fp32, rewritten, traced")],
)
def test_one_ranks_build_failure_makes_every_rank_fall_back(small_npz, stage, expected_path):
    command = [*make_arguments(small_npz, "sads", 1), "--limit", "640", "--compile", "--out", "run"]
    launch_torchrun("tests.training.failing_rank_worker", stage, *command).wait(timeout=120)
    summary = fastadv.Run.open("run").summary
    assert summary["ranks"] == 2
    assert summary["fast_path"] == expected_path


@pytest.mark.slow
def test_after_a_rank_dies_the_run_resumes(small_npz):
    command = [*make_arguments(small_npz, "sads", 12), "--out"]
    assert launch_torchrun("fastadv", *command, "whole").wait() == 0
    launcher = launch_torchrun("fastadv", *command, "killed")
    metrics = Path("killed/metrics.jsonl")
    while launcher.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 25):
        time.sleep(0.01)
    os.kill(int(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    assert launcher.wait() != 0
    assert launch_torchrun("fastadv", "resume", "killed", "--model", SMALL_CNN).wait() == 0
    assert fastadv.Run.open("killed").summary["resumed_from_step"] > 0
    torch.testing.assert_close(*(load_file(f"{run}/last.safetensors") for run in ("whole", "killed")), rtol=0, atol=0)
