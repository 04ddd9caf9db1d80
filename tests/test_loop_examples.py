"""Runs the training loops in examples/."""

import runpy
from pathlib import Path

import pytest
import torch

import fastadv

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


@pytest.mark.thorough
def test_plain_loop_matches_train_within_two_points():
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "plain_loop.py"), run_name="__main__")
    torch.manual_seed(0)
    model = example["build_model"]()
    settings = {"eps": example["EPS"], "epochs": example["EPOCHS"], "batch_size": 64, "lr": 0.05, "dropout_p": 0.2}
    fastadv.train("sads", model=model, data=example["SAMPLE_PATH"], schedule="step", device="cpu", probes=1, **settings)
    expected = example["measure_accuracies"](model, example["test_set"])
    assert (example["clean_accuracy"], example["robust_accuracy"]) == pytest.approx(expected, abs=0.02)
    assert example["robust_accuracy"] > 0.5


@pytest.mark.thorough
def test_lightning_module_becomes_robust(capsys):
    pytest.importorskip("lightning")
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "lightning_module.py"), run_name="__main__")
    assert example["trainer"].callback_metrics["pgd_10_accuracy"] > 0.5
    assert "Running without" not in capsys.readouterr().err
