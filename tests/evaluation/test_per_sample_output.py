import csv
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import fastadv
from fastadv.data.image_folder import LoadOptions
from fastadv.data.sources import load_splits
from fastadv.models.preprocessing import NormalizedModel

CLASSES = ["=dark", 'li,ght "猫"']
EPS = 20.25 / 255
OPTIONS = {"eps": EPS, "attack": "fgsm", "device": "cpu"}


def build_brightness_model():
    """Predicts class 1 if the mean pixel is above 0.5, so the smallest Linf attack is the distance from 0.5."""
    linear = nn.Linear(3 * 6 * 6, 2)
    linear.weight.data = torch.tensor([[0.0], [1 / 108]]).repeat(1, 108)
    linear.bias.data = torch.tensor([0.5, 0.0])
    return nn.Sequential(nn.Flatten(), linear)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_each_row_describes_its_file_with_limit_duplicates_and_skipped_files():
    for label, name in enumerate(CLASSES):
        (directory := Path("data", name)).mkdir(parents=True)
        (directory / "0-corrupt.png").write_bytes(b"not an image")
        for level in range(90 + label, 170, 2):
            filename = os.fsdecode(b"%d,\n\xe9.png" % level)
            Image.new("RGB", (6, 6), (level,) * 3).save(directory / filename)
    model = NormalizedModel(build_brightness_model(), (3, 6, 6), CLASSES)
    test_set = load_splits("data", options=LoadOptions(skip_corrupt=True, test_only=True)).test
    model.training_image_hashes = test_set[:1].compute_content_hashes()
    result = fastadv.evaluate(model, "data", per_sample=Path("out.csv"), skip_corrupt=True, limit=50, **OPTIONS)

    rows = read_csv("out.csv")
    assert list(rows[0]) == ["index", "path", "label", "prediction", "adversarial_prediction", "robust", "attack"]
    assert len(rows) == 50 and "0" not in {row["index"] for row in rows}
    assert np.mean([int(row["robust"]) for row in rows]) == result.robust_accuracy
    cells = ["'=dark", CLASSES[1]]
    for row in rows:
        path = Path(row["path"].replace(r"\xe9", os.fsdecode(b"\xe9")))
        assert str(path) == test_set.paths[int(row["index"])]
        level = np.asarray(Image.open(path)).mean() / 255
        label = CLASSES.index(path.parent.name)
        prediction = int(level > 0.5)
        is_robust = prediction == label and abs(level - 0.5) > EPS
        assert (row["label"], row["prediction"]) == (cells[label], cells[prediction])
        assert row["adversarial_prediction"] == cells[label if is_robust else 1 - label]
        assert row["robust"] == str(int(is_robust))
        assert row["attack"] == ("fgsm" if prediction == label and not is_robust else "")
    assert {(row["robust"], row["attack"]) for row in rows} == {("1", ""), ("0", "fgsm"), ("0", "")}


def test_arrays_have_no_path_and_match_the_saved_images():
    images = torch.tensor([0.1, 0.45, 0.55, 0.9]).view(4, 1, 1, 1).expand(4, 3, 6, 6)
    data = (images, torch.tensor([0, 0, 1, 1]))
    model = build_brightness_model()
    fastadv.evaluate(model, data, per_sample="out.csv", save_adversarial="out.npz", **OPTIONS)
    adversarial = torch.from_numpy(np.load("out.npz")["x_test"]).permute(0, 3, 1, 2)
    rows = read_csv("out.csv")
    assert [int(row["adversarial_prediction"]) for row in rows] == model(adversarial).argmax(1).tolist() == [0, 1, 0, 1]
    assert [(row["index"], row["path"]) for row in rows] == [(str(index), "") for index in range(4)]
