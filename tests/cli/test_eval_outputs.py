import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import fastadv
from fastadv.cli import main
from fastadv.evaluation import api, multiple_runs
from fastadv.evaluation.seed_groups import NamedEvaluation, group_by_seed
from fastadv.evaluation.thresholds import Thresholds
from tests.helpers import SMALL_CNN

FLAGS = ["--model", SMALL_CNN, "--attack", "fgsm", "--limit", "40", "--device", "cpu"]
OPTIONS = {"model": SMALL_CNN, "attack": "fgsm", "limit": 40, "device": "cpu"}


@pytest.fixture(scope="module")
def trained_seeds(small_npz, tmp_path_factory):
    directory = tmp_path_factory.mktemp("seeds")
    options = {"data": small_npz, "model": SMALL_CNN, "eps": 0.05, "epochs": 1, "probes": 1, "device": "cpu"}
    for seed, name in enumerate("ab"):
        fastadv.train("normal", seed=seed, out=directory / name, **options)
    return directory


@pytest.fixture(autouse=True)
def _copy_runs(trained_seeds, tmp_path):
    shutil.copytree(trained_seeds, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run_suite(monkeypatch):
    monkeypatch.setattr(api, "run_suite", spy := Mock(wraps=api.run_suite))
    return spy


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def update_config(name, **changes):
    run = fastadv.Run.open(name)
    run.write_config(run.config | changes)


def test_table_csv_and_json_have_the_mean_and_sample_deviation(capsys, run_suite):
    shutil.copytree("b", "=other")
    update_config("=other", seed=2, lr=0.5)
    assert main(["eval", "a", "=other", "b", *FLAGS, "--csv", "table.csv", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    expected = [fastadv.evaluate(name, **OPTIONS).robust_accuracy for name in "ab"]
    assert expected[0] != expected[1]
    mean = pytest.approx(np.mean(expected))
    deviation = pytest.approx(np.std(expected, ddof=1))

    assert [entry["run"] for entry in document["runs"]] == ["a", "=other", "b"]
    (group,) = document["groups"]
    assert (group["runs"], group["seeds"]) == (["a", "b"], [0, 1])
    assert group["robust_accuracy"] == {"mean": mean, "std": deviation}
    assert [(row["run"], row["statistic"], float(row["robust_accuracy"])) for row in read_csv("table.csv")] == [
        ("a", "", expected[0]),
        ("'=other", "", expected[1]),
        ("b", "", expected[1]),
        ("a + b", "mean", mean),
        ("a + b", "std", deviation),
    ]

    run_suite.reset_mock()
    assert main(["eval", "a", "b", *FLAGS]) == 0
    run_suite.assert_not_called()
    stdout = capsys.readouterr().out
    assert f"{np.mean(expected):.2%}" in next(line for line in stdout.splitlines() if "mean of a + b" in line)
    assert stdout.count("fgsm; Linf eps 0.05; 40 images of 14x14 pixels") == 1


def test_minimum_norm_attack_has_its_distance_in_the_table(capsys):
    assert (
        main(["eval", "a", "b", *FLAGS[:2], *FLAGS[4:], "--attack", "deepfool", "--steps", "3", "--csv", "l2.csv"]) == 0
    )
    *distances, mean, _ = [float(row["mean_l2"]) for row in read_csv("l2.csv")]
    assert mean == pytest.approx(np.mean(distances))
    assert f"{mean:.4f}" in capsys.readouterr().out


def test_curve_has_one_row_for_each_eps(capsys):
    assert main(["eval", "a", "b", *FLAGS, "--eps", "0.1", "--json"]) == 0
    capsys.readouterr()
    assert main(["eval", "a", "b", *FLAGS, "--eps", "0.1,0", "--csv", "table.csv"]) == 0
    rows = read_csv("table.csv")
    assert [(row["statistic"], row["eps"]) for row in rows] == [
        *[("", "0.0"), ("", "0.1")] * 2,
        *[(statistic, eps) for eps in ("0.0", "0.1") for statistic in ("mean", "std")],
    ]
    assert all((row["robust_accuracy"] == row["clean_accuracy"]) == (row["eps"] == "0.0") for row in rows[:4])

    capsys.readouterr()
    assert main(["eval", "a", *FLAGS, "--eps", "0.1,0"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert " ".join(f"{row['threat']} {float(row['robust_accuracy']):.2%}" for row in rows[:2]) in words


def replace_training_images():
    np.save("b/training_images.npy", np.arange(1000, dtype=np.uint64))


def remove_summary():
    Path("b/summary.json").rename("b/checkpoint.safetensors")


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda: None, {"eps": 0.04}, "test images or attacks differ"),
        (lambda: None, {"attack": "ifgsm", "steps": 2}, "test images or attacks differ"),
        (lambda: None, {"limit": 39}, "test images or attacks differ"),
        (lambda: update_config("b", seed=0), {}, "the same seed"),
        (replace_training_images, {}, "training images differ"),
        (remove_summary, {}, "has not finished"),
    ],
)
def test_runs_that_differ_in_more_than_seed_are_not_averaged(change, options, reason):
    change()
    evaluations = [
        NamedEvaluation(name, fastadv.Run.open(name), fastadv.evaluate(name, **OPTIONS | overrides))
        for name, overrides in (("a", {}), ("b", options))
    ]
    groups, (note,) = group_by_seed(evaluations)
    assert not groups and reason in note


def test_csv_of_a_model_leaves_the_json_of_one_result(small_npz, capsys):
    model_flags = ["--weights", "a/model.safetensors", "--data", str(small_npz), "--eps", "0.05"]
    assert main(["eval", *FLAGS, *model_flags, "--csv", "one.csv", "--json"]) == 0
    result = fastadv.Evaluation.from_dict(json.loads(capsys.readouterr().out))
    (row,) = read_csv("one.csv")
    assert row["run"] == f"{SMALL_CNN} (model.safetensors)"
    assert float(row["robust_accuracy"]) == result.robust_accuracy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a absent", "absent is not a run directory"),
        ("a damaged", "The run is damaged."),
        ("a other-model", "different models"),
        ("a b ./a", "more than once"),
        ("a b --save-adversarial images.npz", "takes one run"),
        ("a b --per-sample images.csv", "takes one run"),
        ("a --per-sample images.json", "must end in .csv"),
        ("a --per-sample dangling.csv", "--per-sample: cannot create"),
        ("a --per-sample same.csv --csv ./same.csv", "the same file"),
        ("a --csv a/config.toml", "exists"),
        ("a --csv absent/table.csv", "does not exist"),
        ("a --csv dangling.csv", "cannot create"),
        ("a --min-robust-accuracy 45", "For 45%, write 0.45"),
        ("a --min-clean-accuracy=-0.1", "from 0 to 1"),
    ],
)
def test_bad_input_is_reported_before_any_attack(arguments, message, capsys, run_suite):
    shutil.copytree("b", "damaged")
    Path("damaged/model.safetensors").write_bytes(b"truncated")
    shutil.copytree("b", "other-model")
    update_config("other-model", model="nets.py:build")
    Path("dangling.csv").symlink_to("absent")
    assert main(["eval", *arguments.split(), *FLAGS]) == 2
    assert message in capsys.readouterr().err
    run_suite.assert_not_called()


@pytest.mark.parametrize(("error", "exit_status"), [(OSError("simulated"), 2), (KeyboardInterrupt(), 130)])
def test_finished_results_survive_a_later_failure(error, exit_status, monkeypatch, capsys, run_suite):
    def fail_on_second_run(task):
        if task.target.run.path.name == "b":
            raise error
        return api.run_task(task)

    arguments = ["eval", "a", "b", *FLAGS, "--csv", "table.csv", "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(multiple_runs, "run_task", fail_on_second_run)
        assert main(arguments) == exit_status
    document = json.loads(capsys.readouterr().out)
    assert not document["complete"] and len(document["runs"]) == 1
    assert [row["run"] for row in read_csv("table-partial.csv")] == ["a"]

    assert main(arguments) == 0
    assert run_suite.call_count == 2
    assert len(read_csv("table.csv")) == 4


def test_thresholds_set_the_exit_status(capsys):
    result = fastadv.evaluate("a", **OPTIONS)
    minimums = {"--min-robust-accuracy": result.robust_accuracy, "--min-clean-accuracy": result.clean_accuracy}
    for flag, accuracy in minimums.items():
        assert main(["eval", "a", *FLAGS, flag, str(accuracy)]) == 0
        capsys.readouterr()
        assert main(["eval", "a", *FLAGS, flag, str(accuracy + 1e-6), "--json"]) == 3
        captured = capsys.readouterr()
        assert json.loads(captured.out)["n"] == 40
        assert f"({round(40 * accuracy)} of 40 images), below {flag}" in captured.err

    masked = replace(result, verdict="masked")
    (failure,) = Thresholds(min_robust_accuracy=0).list_failures(masked)
    assert "verdict is masked" in failure
    assert not Thresholds(min_clean_accuracy=0).list_failures(masked)


def test_one_run_below_the_threshold_fails_the_command(capsys):
    accuracies = {name: fastadv.evaluate(name, **OPTIONS).robust_accuracy for name in "ab"}
    assert main(["eval", "a", "b", *FLAGS, "--min-robust-accuracy", str(max(accuracies.values()))]) == 3
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Failed")]
    assert line.startswith(f"Failed: {min(accuracies, key=accuracies.get)}:")
