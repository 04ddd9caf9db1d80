"""Run directories of format version 1, as release 0.1.0 wrote them. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastadv
from fastadv.cli import main

STORED_RUNS = Path(__file__).with_name("stored_runs") / "v1"


def copy_stored_run(name):
    return Path(shutil.copytree(STORED_RUNS / name, name))


def read_stored_evaluation(prefix):
    (path,) = (STORED_RUNS / "finished" / "evaluations").glob(f"{prefix}-*.json")
    return json.loads(path.read_text())


def test_finished_run_loads_with_its_weights_and_records():
    run = fastadv.resume(copy_stored_run("finished"))
    assert run.summary == json.loads((STORED_RUNS / "finished" / "summary.json").read_text())
    assert run.config["method"] == "sads"
    assert run.metrics[-1]["step"] == 256
    for checkpoint, filename in (("best", "model.safetensors"), ("last", "last.safetensors")):
        model = fastadv.load(run, checkpoint=checkpoint)
        assert model.classes == run.summary["classes"]
        expected = load_file(STORED_RUNS / "finished" / filename)
        torch.testing.assert_close(dict(model.network.state_dict()), expected, rtol=0, atol=0)


def test_finished_run_evaluates_to_its_stored_accuracy():
    expected = read_stored_evaluation("pgd")
    result = fastadv.evaluate(copy_stored_run("finished"), attack="pgd", limit=200, device="cpu")
    assert result.clean_accuracy == expected["clean_accuracy"]
    assert result.robust_accuracy == pytest.approx(expected["robust_accuracy"], abs=0.011)
    assert expected.keys() - {"format_version"} <= result.to_dict().keys()


def test_finished_run_reports_its_stored_evaluation():
    run_directory = copy_stored_run("finished")
    assert main(["report", str(run_directory), "--limit", "64", "--device", "cpu"]) == 0
    page = (run_directory / "report" / "report.html").read_text()
    assert f"{read_stored_evaluation('standard')['robust_accuracy']:.1%} robust" in page


def test_finished_run_exports():
    run_directory = copy_stored_run("finished")
    fastadv.export(run_directory, "model.pt2")
    images = torch.rand(3, 1, 12, 12)
    exported = torch.export.load("model.pt2").module()
    torch.testing.assert_close(exported(images), fastadv.load(run_directory)(images))


def test_interrupted_run_resumes_with_its_muon_and_ema_state():
    run = fastadv.resume(copy_stored_run("interrupted"))
    expected_summary = json.loads((STORED_RUNS / "resumed-summary.json").read_text())
    assert expected_summary.keys() <= run.summary.keys()
    for key in ("status", "steps", "resumed_from_step", "best_step"):
        assert run.summary[key] == expected_summary[key]
    steps = [record["step"] for record in run.metrics]
    assert steps == list(range(1, 61))

    # Another CPU rounds differently, so the error is bounded relative to the change that the last 10 steps made.
    checkpoint = load_file(STORED_RUNS / "interrupted" / "checkpoint.safetensors")
    expected = load_file(STORED_RUNS / "resumed-last.safetensors")
    actual = load_file(run.path / "last.safetensors")
    error = torch.cat([(actual[key] - expected[key]).flatten() for key in expected])
    change = torch.cat([(checkpoint[f"module.average.network.{key}"] - expected[key]).flatten() for key in expected])
    assert error.norm() < 0.05 * change.norm()
