"""No run is lost, overwritten or reported as successful without having learned."""

import os
import shlex
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastadv
from fastadv.errors import InputError, Interrupted
from fastadv.metrics import compute_balanced_accuracy, compute_majority_baseline
from tests.helpers import call_after_step
from tests.test_stored_runs import copy_stored_run


@pytest.fixture
def options(small_npz):
    return {"data": small_npz, "model": "compact", "eps": 0.02, "epochs": 2, "optimizer": "adamw", "device": "cpu"}


@pytest.fixture
def interrupted_run(options, monkeypatch):
    with monkeypatch.context() as patch:
        call_after_step(patch, 5, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train("normal", out="my run", **options)
    return fastadv.Run.open("my run")


def test_resume_never_overwrites_finished_weights():
    run_directory = copy_stored_run("finished")
    (run_directory / "summary.json").unlink()
    weights = (run_directory / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="would overwrite"):
        fastadv.resume(run_directory)
    assert (run_directory / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("old", "new"), [("eps = 0.02", "eps = 0.2"), ("epochs = 2", "epochs = 9"), ("flip = false", "")]
)
def test_resume_refuses_an_edited_config(interrupted_run, old, new):
    original = interrupted_run.config_path.read_text()
    interrupted_run.config_path.write_text(original.replace(old, new))
    with pytest.raises(InputError, match=f"was edited: {old.split()[0]} is"):
        fastadv.resume(interrupted_run)


def test_resume_accepts_moved_data(interrupted_run, small_npz):
    shutil.copy(small_npz, "moved.npz")
    config = interrupted_run.config_path.read_text()
    interrupted_run.config_path.write_text(config.replace(str(small_npz), "moved.npz"))
    assert fastadv.resume(interrupted_run).summary["resumed_from_step"] == 5


def test_printed_resume_command_is_quoted(interrupted_run, options):
    with pytest.raises(InputError) as error:
        fastadv.train("normal", out=interrupted_run.path, **options)
    assert shlex.split(str(error.value).partition("that run: ")[2]) == ["fastadv", "resume", "my run"]


def test_files_left_by_a_kill_during_creation_do_not_block_the_directory(options):
    Path("run").mkdir()
    Path("run/metrics.jsonl").touch()
    Path("run/.config.toml.partial").write_text("format_ver")
    assert fastadv.train("normal", out="run", **options).summary["status"] == "ok"


def test_error_in_method_setup_leaves_the_directory_usable(options):
    @dataclass(frozen=True, kw_only=True)
    class BrokenSetup(fastadv.Method):
        def setup(self, example):
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        fastadv.train(BrokenSetup(), out="run", **options)
    assert fastadv.train("normal", out="run", **options).summary["status"] == "ok"


@pytest.mark.parametrize(("filename", "attribute"), [("summary.json", "summary"), ("metrics.jsonl", "metrics")])
def test_truncated_file_is_named(filename, attribute):
    run = fastadv.Run.open(copy_stored_run("finished"))
    os.truncate(run.path / filename, 101)
    with pytest.raises(InputError, match=f"{filename} is damaged"):
        getattr(run, attribute)


def test_path_that_is_not_utf_8_is_refused_before_anything_is_written(options):
    path = shutil.copy(options["data"], os.fsdecode(b"caf\xe9.npz"))
    with pytest.raises(InputError, match="not valid UTF-8"):
        fastadv.train("normal", out="run", **options | {"data": path})
    assert not Path("run").exists()


def test_run_near_chance_has_failed(options):
    # Without a bias, a random linear model spreads its predictions over the classes.
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(196), nn.Linear(196, 10, bias=False))
    summary = fastadv.train("normal", **options | {"model": model, "lr": 1e-9}).summary
    assert (summary["status"], summary["robust_accuracy"]) == ("failed", None)
    assert "chance is 10.0%" in summary["reason"]


def test_balanced_accuracy_and_majority_baseline():
    labels = torch.tensor([0] * 20 + [2] * 2)
    correct = torch.tensor([True] * 21 + [False])
    assert compute_balanced_accuracy(correct, labels) == 0.75
    assert compute_majority_baseline(labels) == 20 / 22


def test_classes_and_imbalance_are_printed(options, capsys):
    arrays = dict(np.load(options["data"]))
    is_trouser = {name: (arrays[name] == 1).astype(int) for name in ("y_train", "y_test")}
    np.savez("binary.npz", **arrays | is_trouser | {"classes": ["other", "trouser"]})
    summary = fastadv.train("normal", **options | {"data": "binary.npz", "epochs": 4}).summary
    assert summary["majority_baseline"] == pytest.approx(1 - is_trouser["y_test"].mean())
    messages = capsys.readouterr().err
    assert "in label order: other, trouser" in messages
    assert f"{summary['balanced_robust_accuracy']:.1%} under attack" in messages


def test_resume_keeps_its_validation_set_when_the_default_size_changes(interrupted_run, monkeypatch):
    monkeypatch.setattr("fastadv.training.data_splits.choose_validation_size", lambda *_: 77)
    assert fastadv.resume(interrupted_run).summary["best_probe"]["n"] == 32


def test_weights_are_fine_tuned_with_their_own_normalization(options):
    del options["optimizer"]
    first = fastadv.train("normal", mean=[0.3], std=[0.1], optimizer="adamw", **options)
    weights = first.path / "model.safetensors"
    second = fastadv.train("normal", weights=weights, **options | {"epochs": 1, "limit": 128})
    assert (second.config["mean"], second.config["std"], second.config["lr"]) == ([0.3], [0.1], 2e-4)
    assert second.summary["clean_accuracy"] > first.summary["clean_accuracy"] - 0.08
    with pytest.raises(InputError, match=r"were trained with --mean 0\.3"):
        fastadv.train("normal", weights=weights, mean=[0.5], **options)
