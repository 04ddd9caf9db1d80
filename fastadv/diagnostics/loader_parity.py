"""Compares DALI's batches with the torch loader's, on generated image files."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.image_folder import LoadOptions, read_image_folder
from fastadv.data.loaders.factory import make_loader
from fastadv_kernels.rng import make_key

_SUFFIXES = ("jpg", "jpg", "png", "bmp", "gif", "webp")
TOLERANCE = 2.0
"""The maximum mean absolute difference per image, in 8-bit levels. A wrong rotation, flip or crop exceeds 10."""


def _write_test_images(root: Path) -> None:
    rng = np.random.default_rng(0)
    for index, suffix in enumerate(_SUFFIXES * 2):
        image = Image.fromarray(rng.integers(256, size=(5, 6, 3), dtype=np.uint8))
        image = image.resize(rng.integers(70, 200, 2).tolist(), Image.Resampling.BICUBIC)
        exif = image.getexif()
        exif[ExifTags.Base.Orientation] = 1 if index < len(_SUFFIXES) else 2 + index % 7
        for split in ("train", "test"):
            class_directory = root / split / "ab"[index % 2]
            class_directory.mkdir(parents=True, exist_ok=True)
            image.save(class_directory / f"{index}.{suffix}", exif=exif)


def measure_loader_difference(device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as root:
        _write_test_images(Path(root))
        dataset = read_image_folder(Path(root), LoadOptions(size=(48, 40))).train
        assert dataset is not None
        batches = []
        sampler = BatchSampler(dataset, len(dataset), 0, flip=True, crop_scale=0.5)
        for loader in (make_loader("dali", sampler, device), make_loader("torch", sampler, device)):
            loader.prepare(0)
            batches.append(loader.get_batch(torch.tensor(0), make_key(0, device), 0).images)
            loader.close()
    return 255 * (batches[0] - batches[1]).abs().mean((1, 2, 3)).max().item()
