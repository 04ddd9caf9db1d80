"""Targeted attacks against a linear program, and randomized models against the binomial distribution."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.stats import binom

import fastadv
from fastadv.errors import InputError
from tests.attacks.test_closed_forms import build_linear_problem

CLASSES = "ant,bee,cat,dog"


@torch.no_grad()
def solve_target_distance(model, image, target):
    """Return the smallest Linf change after which `target` has the largest logit."""
    weight_gaps = (model[1].weight - model[1].weight[target]).numpy()
    logits = model(image[None])[0].numpy()
    pixel_count = image.numel()
    identity = np.eye(pixel_count)
    radius_column = np.r_[np.zeros(len(logits)), -np.ones(2 * pixel_count)]
    constraints = np.c_[np.r_[weight_gaps, identity, -identity], radius_column]
    limits = np.r_[logits[target] - logits, np.zeros(2 * pixel_count)]
    return linprog(np.r_[np.zeros(pixel_count), 1], constraints, limits, bounds=(None, None)).fun


@pytest.mark.parametrize(("target", "options"), [("Cat", {}), (2, {"attack": "apgd-ce"})])
def test_targeted_accuracy_matches_linear_program(target, options):
    model, images, labels = build_linear_problem(4, 40)
    indices = (labels != 2).nonzero()[:, 0]
    distances = torch.tensor([solve_target_distance(model, images[index], 2) for index in indices])
    middle = distances.sort().values[8:-8]
    gap_index = middle.diff().argmax()
    eps = middle[gap_index : gap_index + 2].mean().item()
    result = fastadv.evaluate(
        model, (images, labels), eps=eps, target=target, classes=CLASSES, per_sample="rows.csv", **options
    )
    rows = list(csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines()))
    assert [int(row["index"]) for row in rows] == indices.tolist()
    assert [row["robust"] == "1" for row in rows] == (distances > eps).tolist()
    assert {row["adversarial_prediction"] for row in rows if row["robust"] == "0"} == {"cat"}
    assert (result.clean_accuracy, result.restrictions) == (1, {"target": "cat"})
    assert result.verdict == ("unchecked" if options else "sound")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "eel"}, "not one of the model's classes: ant, bee"),
        ({"target": 4}, "not one of the model's classes"),
        ({"target": "ant"}, "Every test image"),
        ({"target": "bee", "suite": "autoattack"}, "does not support --target"),
    ],
)
def test_invalid_target_is_refused(options, message):
    model, images, labels = build_linear_problem(4)
    with pytest.raises(InputError, match=message):
        fastadv.evaluate(model, (images, 0 * labels), eps=0.1, classes=CLASSES, **options)


@pytest.mark.parametrize("draw_count", [1, 15])
def test_randomized_model_is_scored_by_majority_vote(draw_count):
    def predict_correctly_with_probability_0_7(images):
        margin = 0.7 - torch.rand(len(images)) + 0 * images.mean((1, 2, 3))
        return torch.stack([margin, -margin], dim=1)

    data = torch.rand(4000, 1, 2, 2), torch.zeros(4000, dtype=torch.int64)
    result = fastadv.evaluate(predict_correctly_with_probability_0_7, data, eps=0, classes="0,1", draws=draw_count)
    assert result.clean_accuracy == pytest.approx(binom.sf(draw_count // 2, draw_count, 0.7), abs=0.025)
    assert any(f"majority vote of {draw_count} draws" in note for note in result.notes)
