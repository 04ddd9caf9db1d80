import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastadv
from fastadv.cli import main
from fastadv.data.class_matching import is_imagenet_layout
from fastadv.data.dataset import Splits
from fastadv.errors import InputError
from fastadv.models.factory import build_model
from fastadv.models.weights import load_weights
from fastadv.training.setup import prepare_job
from tests.helpers import make_random_dataset

OPTIONS = {"eps": 0.01, "attack": "fgsm", "device": "cpu"}


def build_color_model(num_classes=20):
    """Logits 7, 3 and 12 are the means of the red, green and blue channels."""
    head = nn.Linear(3, num_classes, bias=False)
    head.weight.data = torch.eye(20)[:num_classes, [7, 3, 12]]
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@pytest.fixture(autouse=True)
def _write_images():
    # The second image of "red" is more red than green, but its largest logit is blue's, which no class maps to.
    for name, colors in {"red": [(200, 0, 0), (100, 0, 200)], "green": [(0, 200, 0), (9, 90, 0)]}.items():
        Path("data", name).mkdir(parents=True)
        for index, color in enumerate(colors):
            Image.fromarray(np.full((4, 4, 3), color, np.uint8)).save(f"data/{name}/{index}.png")


@pytest.mark.parametrize("class_map", ["red=7, green=3", {"Red": 7, "green": np.int64(3)}, Path("map.json")], ids=str)
def test_prediction_is_argmax_over_all_logits(class_map):
    Path("map.json").write_text(json.dumps({"red": 7, "green": 3, "blue": 12}))
    result = fastadv.evaluate(build_color_model(), "data", class_map=class_map, **OPTIONS)
    assert {entry["name"].lower(): entry["clean_accuracy"] for entry in result.per_class} == {"red": 0.5, "green": 1}


def test_head_size_comes_from_weights_only_with_class_map(capsys):
    torch.save(build_color_model().state_dict(), "weights.pt")
    Path("colors.py").write_text(
        "from torch import nn\n"
        "def build(num_classes):\n"
        "    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes, bias=False))\n"
    )
    command = "eval --model colors.py:build --weights weights.pt --data data --eps 0.01 --attack fgsm --json".split()
    assert main(command) == 2
    assert "of another shape" in capsys.readouterr().err
    assert main([*command, "--class-map", "red=7,green=3"]) == 0
    assert json.loads(capsys.readouterr().out)["clean_accuracy"] == 0.75


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        ("red=7", "no index for the data's classes green"),
        ("red=7,green=20", "has 20 outputs"),
        ("red=7,green=-1", "one integer"),
        ({"red": 7, "green": [3, 4]}, "one integer"),
        ({"red": 7, "green": True}, "one integer"),
        ("red=7,green=3,red=1", "twice"),
        ("red=7,green", "not NAME=INDEX"),
        ("absent.json", "cannot read"),
        ({}, "empty"),
        ([7, 3], "takes a dict"),
    ],
)
def test_invalid_class_map_is_refused(class_map, message):
    with pytest.raises(InputError, match=message):
        fastadv.evaluate(build_color_model(), "data", class_map=class_map, **OPTIONS)


def test_wordnet_directories_are_positional_only_if_complete():
    names = [f"n{index:08}" for index in range(1000)]
    assert is_imagenet_layout(Splits(None, None, names), 1000)
    for other_names in (names[:10], names[::-1], [name[1:] for name in names]):
        assert not is_imagenet_layout(Splits(None, None, other_names), 1000)


def test_training_replaces_only_a_head_of_another_size(capsys):
    source = build_model("compact", (3, 8, 8), 10)
    torch.save(source.state_dict(), "weights.pt")
    network = prepare_job(
        "sads", "compact", make_random_dataset(20), {"weights": "weights.pt", "device": "cpu"}
    ).model.network
    *backbone, _, bias = network.parameters()
    assert len(bias) == 4
    torch.testing.assert_close(backbone, list(source.parameters())[:-2])
    assert "has 10 outputs" in capsys.readouterr().err

    def build_mlp(width, class_count):
        return nn.Sequential(nn.Linear(3, width), nn.Linear(width, class_count))

    with pytest.raises(InputError, match="of another shape"):
        load_weights(build_mlp(4, 4), build_mlp(6, 10).state_dict(), "file", new_head_size=4)
