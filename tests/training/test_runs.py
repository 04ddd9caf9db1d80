import errno
import os
import signal
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack_targeted
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import fastadv
from fastadv.data.sources import load_splits
from fastadv.errors import InputError, Interrupted
from fastadv.training.setup import prepare_job
from tests.helpers import build_tiny_cnn, call_after_step


def build_dropout_cnn():
    """With statistics and dropout of its own, which a resume must also get right."""
    return nn.Sequential(nn.Dropout(0.1), *build_tiny_cnn(1, 14, 10))


@pytest.fixture(scope="module")
def options(small_npz):
    return {"data": small_npz, "eps": 0.05, "epochs": 4, "batch_size": 32, "dropout_p": 0.2, "device": "cpu"}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, options):
    return fastadv.train("sads", model=build_dropout_cnn(), out=tmp_path_factory.mktemp("run"), **options)


def assert_same_run(run, other):
    for name in ("model.safetensors", "last.safetensors"):
        torch.testing.assert_close(load_file(run.path / name), load_file(other.path / name), rtol=0, atol=0)
    assert [record | {"seconds": 0} for record in run.metrics] == [record | {"seconds": 0} for record in other.metrics]


def test_summary_matches_reference_apgd(uninterrupted_run, small_npz):
    model = fastadv.load(uninterrupted_run, model=build_dropout_cnn())
    (images, labels) = load_splits(small_npz).test.to_batch()
    adversarial = APGDAttack_targeted(model, n_iter=30, eps=0.05, seed=0).perturb(images, labels)
    robust = model(adversarial).argmax(1) == labels
    summary = uninterrupted_run.summary
    assert (summary["status"], summary["attack"], summary["n"], len(summary["epoch_seconds"])) == (
        "ok",
        "screen",
        200,
        4,
    )
    assert summary["clean_accuracy"] == (model(images).argmax(1) == labels).sum().item() / 200 > 0.6
    assert summary["robust_accuracy"] <= robust.float().mean().item() + 0.015
    # The screen can beat the reference. The lower bound is the accuracy on images that a longer search saves.
    fastadv.evaluate(model, small_npz, eps=0.05, save_adversarial="adversarial.npz")
    saved = load_splits("adversarial.npz").test.to_batch().images
    assert (saved - images).abs().max() <= 0.05 + 1e-6
    verified_accuracy = (model(saved).argmax(1) == labels).float().mean().item()
    assert summary["robust_accuracy"] == pytest.approx(verified_accuracy, abs=0.015)
    assert uninterrupted_run.metrics[-1]["r_eps"] > 1


def test_weights_load_into_the_unmodified_class(uninterrupted_run):
    assert not build_dropout_cnn().load_state_dict(load_file(uninterrupted_run.path / "last.safetensors")).missing_keys


def test_the_config_repeats_the_run(uninterrupted_run):
    assert_same_run(
        fastadv.train(config=uninterrupted_run.path / "config.toml", model=build_dropout_cnn()), uninterrupted_run
    )


def test_checkpoint_selection_ignores_test_data(uninterrupted_run, options):
    arrays = dict(np.load(options["data"]))
    np.savez("other.npz", **arrays | {"y_test": (arrays["y_test"] + 1) % 10})
    other = fastadv.train("sads", model=build_dropout_cnn(), **options | {"data": "other.npz"})
    assert_same_run(other, uninterrupted_run)
    assert other.summary["clean_accuracy"] < 0.2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_resume_is_exact(uninterrupted_run, options, monkeypatch, signal_number):
    with monkeypatch.context() as patch:
        call_after_step(patch, 57, lambda: signal.raise_signal(signal_number))
        with pytest.raises(Interrupted, match=r"fastadv.resume\('run'"):
            fastadv.train("sads", model=build_dropout_cnn(), out="run", **options)
    resumed = fastadv.resume("run", model=build_dropout_cnn())
    assert resumed.summary["resumed_from_step"] == 57
    assert_same_run(resumed, uninterrupted_run)


def test_full_disk_preserves_the_checkpoint(uninterrupted_run, options, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        call_after_step(patch, 100, lambda: patch.setattr(os, "fsync", raise_disk_full))
        with pytest.raises(OSError, match="checkpoint is intact"):
            fastadv.train("sads", model=build_dropout_cnn(), out="run", **options)
    with fastadv.Run.open("run").metrics_path.open("a") as metrics:
        metrics.write('{"step": 9')
    resumed = fastadv.resume("run", model=build_dropout_cnn())
    assert 0 < resumed.summary["resumed_from_step"] < 100
    assert_same_run(resumed, uninterrupted_run)


def test_a_resume_refuses_other_data_and_a_second_process(options, monkeypatch):
    arrays = dict(np.load(options["data"]))
    np.savez("data.npz", **arrays)
    call_after_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted, match="fastadv resume run"):
        fastadv.train("sads", out="run", **options | {"data": "data.npz"})
    with fastadv.Run.open("run").acquire_lock(), pytest.raises(InputError, match="Another process"):
        fastadv.resume("run")
    np.savez("data.npz", **arrays | {"x_train": 255 - arrays["x_train"]})
    with pytest.raises(InputError, match="data has changed"):
        fastadv.resume("run")


def test_run_directory_never_imports_user_code(uninterrupted_run, tmp_path):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    config = (uninterrupted_run.path / "config.toml").read_text().replace("<python object>", "trap.py:build")
    (tmp_path / "config.toml").write_text(config)
    for open_function in (
        fastadv.load,
        fastadv.resume,
        lambda directory: fastadv.train(config=directory / "config.toml"),
    ):
        with pytest.raises(InputError, match=r"--model trap\.py:build"):
            open_function(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.toml").write_text("format_version = 99")
    with pytest.raises(InputError, match="Upgrade fastadv"):
        fastadv.load(tmp_path)


def test_normalisation_is_saved_with_the_weights_and_applied_once(options):
    network = build_dropout_cnn()
    images = torch.rand(2, 1, 14, 14)
    run = fastadv.train("normal", model=network, mean=[0.3], std=[0.5], **options | {"epochs": 1})
    assert not network.training
    torch.testing.assert_close(fastadv.load(run, model=build_dropout_cnn())(images), network((images - 0.3) / 0.5))


def test_a_constant_predictor_is_a_failed_run(options):
    model = build_dropout_cnn()
    model[-1].requires_grad_(False).weight.zero_()
    summary = fastadv.train("sads", model=model, **options | {"epochs": 1}).summary
    assert (summary["status"], summary["robust_accuracy"]) == ("failed", None)
    assert "same class" in summary["reason"]


def test_validation_set_is_disjoint_and_not_counted_in_the_limit():
    job = prepare_job("sads", None, "sample", {"limit": 500})
    training, validation_set = (
        {image.numpy().tobytes() for image in part.images} for part in (job.train_set, job.validation_set)
    )
    assert (len(training), len(validation_set), len(training & validation_set)) == (500, 32, 0)


def test_preset_step_size_is_dropped_for_another_eps():
    steps = [
        prepare_job("pgd", None, "sample", {"preset": "mnist"} | extra).method.step_size for extra in ({}, {"eps": 0.5})
    ]
    assert steps == [0.01, None]


def test_a_method_that_cannot_be_traced_still_trains(options, capsys):
    @dataclass(frozen=True, kw_only=True)
    class DataDependentMethod(fastadv.Method):
        def loss(self, model, batch, threat):
            loss = cross_entropy(model(batch.images), batch.labels)
            return loss if loss > 0.1 else 0 * loss

    summary = fastadv.train(DataDependentMethod(), model=build_dropout_cnn(), **options | {"epochs": 2}).summary
    assert summary["clean_accuracy"] > 0.5 and summary["fast_path"] == "fp32, rewritten"
    assert "Running without tracing" in capsys.readouterr().err
