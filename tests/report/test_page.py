import base64
import copy
import json
import shutil
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from torch import nn

import fastadv
from fastadv.cli import main
from fastadv.evaluation import suites
from fastadv.evaluation.formatting import describe_coverage
from fastadv.evaluation.saved_results import load_saved_evaluations, save_evaluation
from fastadv.report import api as report_api
from fastadv.report import plots
from tests.helpers import SMALL_CNN, build_small_cnn, build_tiny_cnn, make_random_dataset

RUN_NAME = "<b>$x_$ run"
SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "$\\frac{a$",
    "[red]R&D",
    '"quoted"',
    "{{ 7 * 7 }}",
    "猫",
    "g",
    "h",
    "i",
    "j",
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def decode_images(self):
        return {
            base64.b64decode(source.removeprefix("data:image/png;base64,"), validate=True) for source in self.sources
        }


@pytest.fixture(autouse=True, scope="module")
def _shorten_attacks():
    """tests/test_stored_runs.py writes a report with the full-length attacks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report_api.curves, "STEP_COUNTS", (1, 2))
        patch.setattr(report_api.curves, "CURVE_STEPS", 2)
        patch.setattr(suites, "Square", partial(suites.Square, steps=20))
        patch.setattr(suites, "Apgd", partial(suites.Apgd, steps=20))
        yield


@pytest.fixture(scope="module")
def evaluated_run(small_npz, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    np.savez(directory / "named.npz", **dict(np.load(small_npz)) | {"classes": SPECIAL_CHARACTER_NAMES})
    options = {"model": SMALL_CNN, "device": "cpu"}
    run = fastadv.train("normal", data=directory / "named.npz", eps=0.1, epochs=2, out=directory / RUN_NAME, **options)
    fastadv.evaluate(run, limit=40, **options)
    return run


@pytest.fixture
def drawn_texts(monkeypatch):
    """The texts of each figure that is rendered."""
    texts = []
    render_png = plots._render_png

    def record_texts(figure):
        texts.append({text.get_text() for text in figure.findobj(Text)})
        return render_png(figure)

    monkeypatch.setattr(plots, "_render_png", record_texts)
    return texts


def read_saved_evaluation(run_directory):
    (result,) = load_saved_evaluations(fastadv.Run.open(run_directory))
    return result


@pytest.mark.filterwarnings("error:Glyph")
def test_page_escapes_names_and_is_self_contained(evaluated_run, tmp_path, monkeypatch, drawn_texts):
    other = shutil.copytree(evaluated_run.path, tmp_path / "_猫")
    result = read_saved_evaluation(other)
    full_result = replace(result, suite="full", robust_accuracy=0.987)
    save_evaluation(fastadv.Run.open(other), full_result, "full")
    monkeypatch.setattr(report_api, "run_task", lambda *_, **__: pytest.fail("the saved evaluation was not reused"))
    flags = ["--model", SMALL_CNN, "--device", "cpu", "--out", "out/page.html"]
    assert main(["report", str(evaluated_run.path), str(other), "--limit", "40", *flags]) == 0

    page = Page(tmp_path / "out/page.html")
    assert "script" not in page.tags and all(name in page.text for name in [*SPECIAL_CHARACTER_NAMES, RUN_NAME])
    assert f"{result.robust_accuracy:.1%} robust" in page.text and "Verdict: sound" in page.text
    assert "98.7% robust" in page.text and "Attacks: full" in page.text
    figure_directory = tmp_path / "out/page-figures"
    figures = list(figure_directory.iterdir())
    assert len(figures) == 12 and page.decode_images() == {figure.read_bytes() for figure in figures}
    assert figure_directory / "run1-b-x_-run-training.png" in figures
    legend = {r"1: <b>\$x_\$ run", r"2: _\u732b"}
    assert sum(legend <= texts for texts in drawn_texts) == 2
    assert any(r"<b>\$x_\$ run" in texts for texts in drawn_texts)

    (figure_directory / "mine.png").write_bytes(b"mine")
    assert main(["report", str(evaluated_run.path), *flags]) == 0
    expected_files = Page(tmp_path / "out/page.html").decode_images() | {b"mine"}
    assert {figure.read_bytes() for figure in figure_directory.iterdir()} == expected_files


def test_module_is_reported_and_not_modified(tmp_path):
    model = build_tiny_cnn().train()
    model[0].requires_grad_(False)
    expected_state = copy.deepcopy(model.state_dict())
    data = make_random_dataset(12)
    page = Page(report_api.write_report(model=model, data=data, eps=0.9, device="cpu"))

    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    assert [weight.requires_grad for weight in model.parameters()] == [False] * 2 + [True] * 6
    assert all(weight.grad is None for weight in model.parameters())
    images, labels = data.to_batch()
    clean_accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
    assert f"{clean_accuracy:.1%} clean" in page.text and "Linf eps 0.9" in page.text
    assert "Sequential" in page.text and "Training" not in page.text
    assert len(page.sources) == len(list((tmp_path / "report/report-figures").iterdir())) == 5


def test_weights_file_is_reported_like_its_run(evaluated_run, monkeypatch):
    monkeypatch.setattr(report_api, "write_page", write_page := Mock())
    flags = ["--model", SMALL_CNN, "--weights", str(evaluated_run.path / "model.safetensors"), "--device", "cpu"]
    assert main(["report", *flags, "--data", evaluated_run.config["data"], "--eps", "0", "--limit", "40"]) == 0
    (report,) = write_page.call_args.args[1]
    assert report.name == f"{SMALL_CNN} (model.safetensors)"
    assert report.headline.robust_accuracy == read_saved_evaluation(evaluated_run).clean_accuracy


def test_curve_is_evaluated_once_and_then_shown_at_any_eps(evaluated_run, monkeypatch):
    run_directory = shutil.copytree(evaluated_run.path, "run")
    flags = [run_directory, "--model", SMALL_CNN, "--device", "cpu", "--limit", "40"]
    with monkeypatch.context() as patch:
        patch.setattr(report_api, "run_task", run_task := Mock(wraps=report_api.run_task))
        patch.setattr(report_api, "write_page", write_page := Mock())
        for eps_values in ("0,0.8,0.9", "0.9,0"):
            assert main(["report", *flags, "--eps", eps_values]) == 0
    run_task.assert_called_once()
    (report,) = write_page.call_args.args[1]
    assert [point["eps"] for point in report.curve_evaluation.curve] == [0, 0.8, 0.9]

    page = Page(report_api.write_report(run_directory, model=SMALL_CNN, device="cpu"))
    result = read_saved_evaluation(evaluated_run)
    assert f"{result.robust_accuracy:.1%} robust" in page.text
    assert f"Linf eps 0{result.clean_accuracy:.1%}\nLinf eps 0.80.0%" in page.text
    assert Path("run/report/report-figures/robust-accuracy-by-eps.png").read_bytes() in page.decode_images()
    assert describe_coverage(result) in page.text


def test_bad_run_is_reported_before_any_attack(evaluated_run, tmp_path, monkeypatch, capsys):
    shutil.copytree(evaluated_run.path, "damaged", ignore=shutil.ignore_patterns("model.safetensors"))
    monkeypatch.setattr(report_api, "build_runner", lambda *_: pytest.fail("an attack started"))
    assert main(["report", str(evaluated_run.path), "damaged", "--model", SMALL_CNN, "--out", "out"]) == 2
    assert "damaged has no model.safetensors" in capsys.readouterr().err


def test_foreign_file_is_not_overwritten(evaluated_run, tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine")
    assert main(["report", str(evaluated_run.path), "--model", SMALL_CNN, "--out", "index.html"]) == 2
    assert (tmp_path / "index.html").read_text() == "mine"


def remove_cache_key(path, _model):
    document = json.loads(path.read_text())
    del document["provenance"]["cache_key"]
    path.write_text(json.dumps(document))


CHANGES = {
    "nothing": lambda path, model: None,
    "written by version 0.1": remove_cache_key,
    "damaged file": lambda path, model: path.write_text("{"),
    "model code": lambda path, model: model.__setitem__(1, nn.Softplus()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_saved_evaluation_is_reused_only_if_current(evaluated_run, tmp_path, monkeypatch, change):
    run_directory = shutil.copytree(evaluated_run.path, tmp_path / "run")
    (path,) = run_directory.glob("evaluations/*.json")
    model = build_small_cnn()
    CHANGES[change](path, model)

    # The report either evaluates again or proceeds to the curves. The first of these calls ends the test.
    monkeypatch.setattr(report_api, "run_task", Mock(side_effect=InterruptedError("evaluation")))
    monkeypatch.setattr(report_api, "build_runner", Mock(side_effect=InterruptedError("curves")))
    with pytest.raises(InterruptedError, match="curves" if change == "nothing" else "evaluation"):
        report_api.write_report([run_directory], model=model, device="cpu")


def test_curves_use_the_images_of_the_table(evaluated_run, monkeypatch):
    monkeypatch.setattr(report_api, "write_page", write_page := Mock())
    run_directory = shutil.copytree(evaluated_run.path, "run", ignore=shutil.ignore_patterns("evaluations"))
    fastadv.evaluate(run_directory, model=SMALL_CNN, eps=0, limit=8, device="cpu")
    report_api.write_report(run_directory, model=SMALL_CNN, eps=0, device="cpu")
    (report,) = write_page.call_args.args[1]
    assert report.curve_images == report.headline.n == 8
    assert report.by_eps[0] == (0, report.headline.clean_accuracy)
    assert report.examples.labels.unique(return_counts=True)[1].tolist() == [
        row["n"] for row in report.headline.per_class
    ]
