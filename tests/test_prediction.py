"""`predict`, `preprocess` and the export's metadata must all give the pixels that evaluation reads."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fastadv
from fastadv.cli import main
from fastadv.data.image_folder import LoadOptions
from fastadv.data.preprocessor import describe_preprocessing, preprocess_image
from fastadv.data.sources import load_splits
from fastadv.errors import InputError
from fastadv.prediction import predict
from tests.helpers import make_smooth_image


def write_varied_images(root, count):
    """Sizes, formats, color modes and orientations vary. The class `dark` has darker images."""
    generator = np.random.default_rng(0)
    for index in range(count):
        name = ("dark", "light")[index % 2]
        noise = generator.integers(100 + 155 * (index % 2), size=(*generator.integers(9, 70, 2), 4), dtype=np.uint8)
        mode, suffix = [("RGB", "jpg"), ("RGBA", "png"), ("L", "png"), ("P", "gif"), ("CMYK", "jpg")][index % 5]
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 1 + index % 8
        Path(root, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).convert(mode).save(Path(root, name, f"{index}.{suffix}"), exif=exif)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prediction")
    write_varied_images(directory / "data", 60)
    options = {"model": "slim", "image_size": (12, 16), "eps": 0.02, "epochs": 2, "batch_size": 8, "device": "cpu"}
    return fastadv.train("normal", data=directory / "data", out=directory / "run", **options)


def load_documented_function():
    page = (Path(__file__).parents[1] / "docs" / "own-models.md").read_text()
    namespace = {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def prep" in code), namespace)
    return namespace["preprocess"]


@pytest.mark.parametrize("shape", [(3, 12, 16), (1, 21, 8), (3, 80, 80)])
def test_preprocess_equals_evaluation_pixels(shape):
    write_varied_images("data", 40)
    test_set = load_splits("data", options=LoadOptions(size=shape[1:], channels=shape[0], test_only=True)).test
    preprocess_as_documented = load_documented_function()
    for path, expected in zip(test_set.paths, test_set.to_batch().images, strict=True):
        with Image.open(path) as image:
            exif = dict(image.getexif())
            assert torch.equal(preprocess_image(image, shape), expected)
            assert dict(image.getexif()) == exif
            if not image.has_transparency_data:
                documented = preprocess_as_documented(image, describe_preprocessing(shape, 65535))
                # A luma that ends in .5 can round either way, depending on the order of its sum.
                np.testing.assert_allclose(documented, expected, atol=1.001 / 255 if shape[0] == 1 else 0, rtol=0)


def test_predict_agrees_with_evaluation(run, capsys):
    fastadv.evaluate(run, attack="fgsm", per_sample="samples.csv", device="cpu")
    with Path("samples.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    paths = [row["path"] for row in rows]
    assert main(["predict", str(run.path), *paths, "--json", "--batch-size", "5"]) == 0
    model = fastadv.load(run)
    pixels = load_splits(run.config["data"], options=LoadOptions(size=(12, 16))).test.to_batch().images
    assert json.loads(capsys.readouterr().out) == [
        {"path": row["path"], "class": row["prediction"], "probability": pytest.approx(probability, abs=1e-5)}
        for row, probability in zip(rows, model(pixels).softmax(1).amax(1).tolist(), strict=True)
    ]


def test_predict_lists_directories_and_reports_bad_input(run, capsys):
    Path("images/nested").mkdir(parents=True)
    Path("empty").mkdir()
    make_smooth_image(0, 20, 30).save("images/nested/a.png")
    Path("images/notes.txt").write_text("text")
    assert main(["predict", str(run.path), "images"]) == 0
    assert re.fullmatch(r"images/nested/a\.png\t(dark|light)\t[01]\.\d{4}\n", capsys.readouterr().out)
    Path("images/broken.jpg").write_text("text")
    assert [item.path for item in predict(run, "images", skip_corrupt=True, batch_size=1)] == ["images/nested/a.png"]
    for paths, message in [
        ("images", "broken.jpg"),
        ("absent.png", "not exist"),
        ("empty", "no image"),
        ([], "at least"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(run, paths)


def test_preprocess_uses_white_level_of_training_images():
    generator = np.random.default_rng(0)
    for index in range(20):
        Path("data", str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(4096, size=(8, 8), dtype=np.uint16)).save(f"data/{index % 2}/{index}.png")
    model = fastadv.load(fastadv.train("normal", data="data", model="compact", eps=0.01, epochs=1, device="cpu"))
    pixels = model.preprocess(Image.fromarray(np.full((8, 8), 819, np.uint16)))
    assert torch.equal(pixels, torch.full((3, 8, 8), 51) / 255)


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_export_evaluates_as_its_run(run, suffix):
    path = fastadv.export(run, format=suffix).path
    options = {"data": run.config["data"], "attack": "pgd", "steps": 3, "device": "cpu"}
    result = fastadv.evaluate(model=str(path), **options)
    expected = fastadv.evaluate(run, **options)
    assert (result.n, result.eps, result.per_class) == (expected.n, expected.eps, expected.per_class)
    if suffix == "pt2":
        extra_files = {"preprocessing": ""}
        torch.export.load(path, extra_files=extra_files)
        image = make_smooth_image(0, 33, 21)
        pixels = load_documented_function()(image, json.loads(extra_files["preprocessing"]))
        assert np.array_equal(pixels, fastadv.load(run).preprocess(image))
