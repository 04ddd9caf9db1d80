import json
import signal
import statistics
import threading
from pathlib import Path

import pytest
from torch.nn.functional import cross_entropy

import fastadv
from fastadv import config_parsing
from fastadv.cli import main
from fastadv.evaluation.config import EvaluationConfig
from fastadv.methods import METHODS
from fastadv.models.factory import BUILT_IN_MODELS
from fastadv.reproduction import formatting
from fastadv.reproduction.config import ReproductionConfig
from fastadv.reproduction.experiment import AttackMetric, RunSpec
from fastadv.reproduction.run_cache import RunCache
from fastadv.reproduction.runner import EXPERIMENTS, describe_scales, select_experiments
from fastadv.reproduction.selection import iterate_runs, list_cells
from fastadv.training.config import TrainingConfig
from fastadv.training.engine import Engine
from fastadv.training.setup import prepare_job
from tests.helpers import call_after_step


@pytest.fixture
def run_reproduce(small_npz, capsys):
    data_paths = ",".join(f"{name}={small_npz}" for name in ("mnist", "fashion-mnist"))
    flags = ["--model", "tests.helpers:build_batch_norm_cnn", "--data", data_paths, "--device", "cpu"]
    flags += ["--scale", "0.0015", "--limit", "20"]

    def run_command(arguments, expected_status=0):
        assert main(["reproduce", *arguments.split(), *flags]) == expected_status
        return capsys.readouterr()

    return run_command


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_has_valid_options(name):
    cache = RunCache(ReproductionConfig())
    for spec in iterate_runs(EXPERIMENTS[name]):
        method_class = METHODS[spec.method]
        values = config_parsing.coerce_options(
            cache.get_options(spec, 0) | dict.fromkeys(spec.dependencies, "run"), TrainingConfig, method_class
        )
        assert (
            config_parsing.build_config(method_class, values)
            and config_parsing.build_config(TrainingConfig, values).model in BUILT_IN_MODELS
        )
    for cell in list_cells(EXPERIMENTS[name]):
        if isinstance(cell.metric, AttackMetric):
            assert config_parsing.build_config(
                EvaluationConfig, config_parsing.coerce_options(cache.get_attack_options(cell.metric), EvaluationConfig)
            )


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"scale": 0.5}, "0.5 for all runs."), ({"scale_of": ("mnist-b=0.01",)}, "0.01 for mnist-b, 1 for other runs.")],
)
def test_the_scale_note_names_what_each_fraction_applies_to(options, expected):
    assert describe_scales(ReproductionConfig(**options)).endswith(f"epochs: {expected}")


def test_a_full_length_run_is_the_preset_and_is_shared_at_any_scale():
    sads = RunSpec("sads", "mnist")
    pgd = RunSpec("pgd", "mnist")
    full_cache = RunCache(ReproductionConfig())
    short_cache = RunCache(ReproductionConfig(scale=0.1, full=("sads",)))
    assert full_cache.get_options(sads, 0) == {"data": "mnist", "preset": "mnist", "seed": 0, "amp": False}
    assert (
        full_cache.get_run_directory(sads, 0)
        == short_cache.get_run_directory(sads, 0)
        == full_cache.get_run_directory(RunSpec("sads", "mnist", {"dropout_p": 0.8}), 0)
    )
    directories = {cache.get_run_directory(pgd, seed) for cache in (full_cache, short_cache) for seed in (0, 1)}
    assert len(directories) == 4
    assert short_cache.get_epochs(pgd) == pytest.approx(5, abs=0.01)
    overridden_cache = RunCache(ReproductionConfig(scale=0.1, scale_of=("PAT=1/25", "mnist-b=0.02")))
    specs = sads, pgd, RunSpec("pgd", "mnist", {"model": "mnist-b"})
    assert [overridden_cache.get_epochs(spec) for spec in specs] == pytest.approx([5, 2, 1], abs=0.01)


def test_timeout_saves_the_run_and_the_next_call_continues_it(run_reproduce, monkeypatch):
    command = "table-2 --only nt --costly-limit 1 --timeout 1h"
    timers = []

    class RecordedTimer(threading.Timer):
        def start(self):
            timers.append(self)

    monkeypatch.setattr(threading, "Timer", RecordedTimer)
    with monkeypatch.context() as patch:
        call_after_step(patch, 5, lambda: timers[0].function())
        assert "Reached --timeout" in run_reproduce(command, 124).err
    assert timers[0].interval == 3600
    monkeypatch.setattr("fastadv.reproduction.run_cache.RunCache.evaluate_run", lambda *_: None)
    run_reproduce(command)
    (run_directory,) = Path("runs/reproduction").glob("*-normal-*")
    assert fastadv.Run.open(run_directory).summary["resumed_from_step"] == 5
    assert timers[1].finished.is_set()


@pytest.mark.thorough
def test_table_resumes_reuses_its_cache_and_matches_evaluate(run_reproduce, monkeypatch):
    command = "table-5 --only fashion-mnist,fat --seeds 2"
    with monkeypatch.context() as patch:
        call_after_step(patch, 5, lambda: signal.raise_signal(signal.SIGINT))
        interrupted_output = run_reproduce(command, 130).err
    assert "4 run(s) to train" in interrupted_output and "same command continues" in interrupted_output
    (document,) = json.loads(run_reproduce(f"{command} --json").out)["results"]

    runs = {
        (run.config["method"], run.config["seed"]): run
        for run in map(fastadv.Run.open, Path("runs/reproduction").glob("*-*-*"))
    }
    assert runs["fgsm", 0].summary["resumed_from_step"] == 5
    model = "tests.helpers:build_batch_norm_cnn"
    expected = [
        fastadv.evaluate(
            runs["fgsm", seed],
            model=model,
            checkpoint="last",
            source=fastadv.load(runs["normal", seed], model=model, checkpoint="last"),
            attack="fgsm",
            limit=20,
            device="cpu",
        ).attacks["transfer-fgsm"]
        for seed in (0, 1)
    ]
    cell = document["rows"][0]["cells"][0]
    assert (cell["mean"], cell["deviation"]) == (statistics.mean(expected), statistics.stdev(expected))

    monkeypatch.setattr(Engine, "step", None)
    second_output = run_reproduce(command)
    assert "0 run(s) to train" in second_output.err and "Attacking" not in second_output.err
    assert all(
        phrase in second_output.out for phrase in ("SHORTENED", "(88.26)", "not the paper's", "first 20 test images")
    )


@pytest.mark.thorough
def test_figure_plots_the_transfer_loss_from_a_normal_model(run_reproduce):
    (document,) = json.loads(run_reproduce("figure-1 --json").out)["results"]
    assert Path(document["picture"]).read_bytes().startswith(b"\x89PNG")
    model = "tests.helpers:build_batch_norm_cnn"
    run, normal = (fastadv.Run.open(*Path("runs/reproduction").glob(f"*-{name}-*")) for name in ("fgsm", "normal"))
    config = {key: value for key, value in run.config.items() if key not in ("method", "data_fingerprint")}
    images, labels = prepare_job("fgsm", model, None, {}, config).validation_set.to_batch()
    adversarial = fastadv.attacks.fgsm(fastadv.load(normal, model=model), images, labels, eps=0.3)
    expected = cross_entropy(fastadv.load(run, model=model, checkpoint="last")(adversarial), labels).item()
    assert document["panels"][2]["lines"]["adversarial"][-1][1] == pytest.approx(expected, rel=1e-4)


def test_figure_notes_list_failed_runs(run_reproduce, monkeypatch):
    monkeypatch.setattr(RunCache, "get_run", lambda *_: None)
    assert "left out: mnist-normal-" in run_reproduce("figure-1").out


def test_table_cells_report_failed_and_masked_seeds():
    cells = [
        {"mean": None, "unit": "share", "published": 0.5, "failed_seeds": 2},
        {"mean": 0.25, "unit": "share", "published": 0.0, "failed_seeds": 1, "masked_seeds": 1},
    ]
    rows = [{"name": "FAT", "weights": weights, "cells": cells} for weights in ("last", "best")]
    assert formatting.format_rows({"columns": ["A", "B"], "rows": rows})[1:] == [
        ["FAT", "both", "failed (50.00)", "25.00 [1 failed] masked (0.00)"]
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table1", "Did you mean 'table-1'?"),
        ("table-1 --scale 2", "--scale is 2"),
        ("table-1 --scale-of pgd", "NAME=FRACTION"),
        ("table-1 --scale-of pgd=3", "gives pgd 3"),
        ("table-1 --timeout 9", "is not a duration"),
        ("table-1 --seeds 0", "--seeds is 0"),
        ("table-1 --only cifar10", "leaves nothing of table-1"),
        ("table-3 --only eat-d", "leaves nothing of table-3"),
        ("table-1 --only minst", "Did you mean 'mnist'?"),
        ("table-1 --data mine.npz", "NAME=PATH"),
        ("table-1 --model resnet", "Unknown model"),
    ],
)
def test_invalid_input_writes_no_file(arguments, message, capsys, tmp_path):
    assert main(["reproduce", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("only", "expected_rows"),
    [
        (("nt", "EAT-D"), ["NT", "EAT-D"]),
        (("eat-b", "mnist"), ["EAT-B"]),
        (("eat",), ["EAT-A", "EAT-B", "EAT-C", "EAT-D"]),
    ],
)
def test_only_selects_one_ensemble_or_all(only, expected_rows):
    table = select_experiments(["table-1"], ReproductionConfig(only=only))["table-1"]
    assert list(table.rows) == expected_rows


@pytest.mark.parametrize(("scale", "compiles"), [(1.0, True), (0.01, False)])
def test_table_4_compiles_only_at_full_scale(tmp_path, monkeypatch, scale, compiles):
    def raise_compile_setting(job):
        raise InterruptedError(job.config.compile)

    monkeypatch.setattr("fastadv.benchmarking.workload.should_compile", lambda *_: True)
    monkeypatch.setattr("fastadv.benchmarking.workload.select_training_execution", raise_compile_setting)
    with pytest.raises(InterruptedError, match=str(compiles)):
        RunCache(ReproductionConfig(out=str(tmp_path), scale=scale)).measure_epoch_seconds(RunSpec("sads", "mnist"))
