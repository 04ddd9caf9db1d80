"""Image directories with mixed formats and layouts load like canonical ones, on every loader."""

import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fastadv
from fastadv.cli import main
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.image_folder import LoadOptions
from fastadv.data.loaders.factory import make_loader
from fastadv.data.sources import load_splits
from fastadv.errors import InputError
from fastadv_kernels.rng import make_key
from tests.helpers import CPU, LOADERS, make_smooth_image, write_image_folder

RESIZE_OPTIONS = LoadOptions(size=(24, 24))


def save_rotated(image, path, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **options)


def convert_to_palette(image):
    """Lossless, which `quantize` does not guarantee."""
    palette, index = np.unique(np.asarray(image).reshape(-1, 3), axis=0, return_inverse=True)
    result = Image.fromarray(index.reshape(image.size[::-1]).astype(np.uint8))
    result.putpalette(palette.tobytes())
    return result


HIGH_QUALITY_JPEG = {"quality": 100, "subsampling": 0}
SAVE_FUNCTIONS = {
    "UPPER.PNG": lambda image, path: image.save(path, "PNG"),
    "café au lait.png": lambda image, path: image.save(path),
    "grey.png": lambda image, path: image.convert("L").save(path),
    "grey with alpha.png": lambda image, path: image.convert("LA").save(path),
    "grey 16.png": lambda image, path: Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(path),
    "grey 16.tif": lambda image, path: Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(path),
    "palette.png": lambda image, path: convert_to_palette(image).save(path),
    "alpha.png": lambda image, path: image.convert("RGBA").save(path),
    "cmyk.jpg": lambda image, path: image.convert("CMYK").save(path, **HIGH_QUALITY_JPEG),
    "rotated.jpg": lambda image, path: save_rotated(image, path, **HIGH_QUALITY_JPEG),
    "rotated.png": save_rotated,
    "rotated.tif": save_rotated,
    "rotated.webp": lambda image, path: save_rotated(image, path, lossless=True),
    "a.gif": lambda image, path: convert_to_palette(image).save(path),
    "a.bmp": lambda image, path: image.save(path),
    "a.tiff": lambda image, path: image.save(path),
    "a.webp": lambda image, path: image.save(path, lossless=True),
    "png content.jpg": lambda image, path: image.save(path, "PNG"),
    "no suffix": lambda image, path: image.save(path, "PNG"),
    "scan.dat": lambda image, path: image.save(path, "PNG"),
}


def load_images_by_label(root, loader):
    data = load_splits(root, options=RESIZE_OPTIONS).train
    batch_loader = make_loader(loader, BatchSampler(data, len(data), 0), CPU)
    batch_loader.prepare(0)
    images, labels = batch_loader.get_batch(torch.tensor(0), make_key(0, "cpu"), 0)
    batch_loader.close()
    return images[labels.argsort()]


@pytest.mark.parametrize("loader", LOADERS)
def test_every_format_decodes_like_rgb_png(tmp_path, loader):
    for index, (name, save_image) in enumerate(SAVE_FUNCTIONS.items()):
        image = (
            make_smooth_image(index, 30 + 3 * index, 60)
            .quantize()
            .convert("L" if "grey" in name else "RGB")
            .convert("RGB")
        )
        for root, split in (("mixed", "Train"), ("mixed", "valid"), ("canonical", "train"), ("canonical", "test")):
            directory = tmp_path / root / split / f"{index:02}"
            directory.mkdir(parents=True)
            if root == "mixed":
                save_image(image, directory / name)
            else:
                image.save(directory / "a.png")
    for ignored_file in (
        ".DS_Store",
        "Train/00/Thumbs.db",
        "Train/00/._a.jpg",
        "Train/00/notes.txt",
        "Train/.cache/a.png",
        "Train/__MACOSX/a.jpg",
    ):
        path = tmp_path / "mixed" / ignored_file
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"not an image")
    mixed = load_images_by_label("mixed", loader)
    canonical = load_images_by_label("canonical", loader)
    reference = load_images_by_label("canonical", "resident")
    # DALI leaves the formats that it does not support to Pillow, which also resizes them.
    errors = torch.minimum((mixed - canonical).abs().amax((1, 2, 3)), (mixed - reference).abs().amax((1, 2, 3)))
    for name, error in zip(SAVE_FUNCTIONS, errors, strict=True):
        assert 255 * error <= (3.01 if name in ("cmyk.jpg", "rotated.jpg") else 0), name
    assert 255 * (canonical - reference).abs().mean() < 0.5


def test_class_missing_from_one_split_keeps_label_indices():
    write_image_folder("data/train", {"a": 2, unicodedata.normalize("NFD", "é"): 2, "z": 2})
    write_image_folder("data/val", {"b": 1, "é": 1})
    splits = load_splits("data")
    assert splits.classes == ["a", "b", "z", "é"]
    assert [sorted(part.labels.tolist()) for part in (splits.train, splits.test)] == [[0, 0, 2, 2, 3, 3], [1, 3]]


@pytest.mark.parametrize("data_root", ["data", "data/train"])
def test_unsplit_directory_gets_stratified_test_split(data_root):
    write_image_folder(data_root, {"bus": 40, "train": 10})
    first, second = (load_splits("data") for _ in range(2))
    assert first.test.labels.bincount().tolist() == [8, 2] and first.classes == ["bus", "train"]
    assert first.test_files == second.test_files and not set(first.train.images.paths) & set(first.test.images.paths)


def test_evaluation_excludes_training_files():
    write_image_folder("data", {"a": 20, "b": 20})
    run = fastadv.train("normal", data="data", model="compact", epochs=20, batch_size=8, device="cpu")
    write_image_folder("data", {"a": 40}, suffix="bmp")
    shutil.copytree("data", "moved")
    write_image_folder("unseen", {"b": 3}, suffix="jpg")
    sample_counts = [fastadv.evaluate(run, data, suite="quick").n for data in (None, "moved", "unseen")]
    assert [*sample_counts, fastadv.evaluate(fastadv.load(run), "data", eps=0.01, suite="quick").n] == [8, 8, 3, 8]
    for name in run.test_files:
        Path("data", name).unlink()
    with pytest.raises(InputError, match="no longer has the test images"):
        fastadv.evaluate(run, suite="quick")


def test_corrupt_files_are_named_and_skipped_only_on_request(capsys):
    write_image_folder("data/train", {"a": 20, "b": 20}, suffix="jpg")
    write_image_folder("data/test", {"a": 2, "b": 2})
    content = Path("data/train/a/0.jpg").read_bytes()
    Path("data/train/a/cut.jpg").write_bytes(content[:-40])
    Path("data/test/b/empty.png").touch()
    command = ["train", "normal", "--data", "data", "--model", "compact", "--epochs", "9", "--out", "run"]
    assert main(command) == 2 and not Path("run").exists()
    message = capsys.readouterr().err
    assert "cut.jpg" in message and "empty.png" in message and "--skip-corrupt" in message
    main([*command, "--skip-corrupt"])
    assert fastadv.Run.open("run").summary["skipped_files"] == 2
    assert fastadv.evaluate("run", suite="quick").n == 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [9000, 10_000, 60_000])
def test_oversized_image_is_rejected_from_header(size):
    write_image_folder("data", {"a": 5, "b": 5})
    content = Path("data/a/0.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", size, size) + content[24:29]
    Path("data/a/huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge\.png: it has more than 80,000,000 pixels"):
        load_splits("data")


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["."], "no class directories"),
        (["train", "test"], "no class directories"),
        (["training_set", "test_set"], "no class directories"),
        (["train/a", "val/a", "valid/a"], "mean the same"),
    ],
)
def test_ambiguous_layout_is_rejected(directories, message):
    for directory in directories:
        write_image_folder("data", {directory: 5})
    with pytest.raises(InputError, match=message):
        load_splits("data")


def test_symlink_cycle_adds_no_duplicates():
    write_image_folder("data", {"a": 5, "b": 5})
    Path("data/a/again").symlink_to(Path("data/a").absolute())
    splits = load_splits("data")
    assert len(splits.train) + len(splits.test) == 10


@pytest.mark.parametrize(
    ("train_directory", "test_directory"),
    [
        ("training_set", "test_set"),
        ("TrainData", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/pets/train", "archive/pets/test"),
    ],
)
def test_split_directories_are_not_classes(train_directory, test_directory):
    write_image_folder(Path("data", train_directory), {"cat": 3, "dog": 4})
    write_image_folder(Path("data", test_directory), {"cat": 1, "dog": 2})
    splits = load_splits("data")
    assert splits.classes == ["cat", "dog"]
    assert [dataset.labels.bincount().tolist() for dataset in (splits.train, splits.test)] == [[3, 4], [1, 2]]


def test_class_name_containing_a_split_name_is_a_class():
    write_image_folder("data", {"beaker/lab": 5, "test_tube/lab": 5})
    assert load_splits("data").classes == ["beaker", "test_tube"]
