"""A batch of 128 from each loader, beside torchvision's ImageFolder in a DataLoader."""

import itertools
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from bench.timing import DEVICE
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.loaders.factory import has_dali, make_loader
from fastadv.data.sources import load_splits
from fastadv.device import measure_call_seconds, select_device
from fastadv_kernels.rng import make_key

BATCH_SIZE = 128
PREFETCHED_BATCH_COUNT = 6


def write_jpegs(root, size, file_count):
    """Write smooth shapes with noise, which compress about as photographs do."""
    generator = np.random.default_rng(0)
    for index in range(file_count + 2):
        shapes = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        noise = Image.fromarray(generator.integers(256, size=(*size[::-1], 3), dtype=np.uint8))
        split = "train" if index < file_count else "test"
        class_directory = root / split / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.blend(shapes.resize(size, Image.Resampling.BICUBIC), noise, 0.12)
        image.save(class_directory / f"{index}.jpg", quality=90)


def measure_batch_ms(load_batch, batch_count):
    measure_call_seconds(load_batch, PREFETCHED_BATCH_COUNT, DEVICE)
    return 1e3 * measure_call_seconds(load_batch, batch_count, DEVICE)


def measure_loader_ms(name, sampler, batch_count):
    device = select_device(DEVICE)
    loader = make_loader(name, sampler, device)
    batch_indices = itertools.count()
    key = make_key(0, device)

    def load_batch():
        batch_index = next(batch_indices)
        loader.prepare(batch_index)
        batch = loader.get_batch(torch.tensor(batch_index, device=device), key, 0)
        assert len(batch.images) == BATCH_SIZE

    milliseconds = measure_batch_ms(load_batch, batch_count)
    loader.close()
    return milliseconds


@pytest.mark.parametrize(
    ("name", "size", "file_count", "batch_count"), [("small", (32, 32), 2560, 100), ("photos", (500, 375), 256, 12)]
)
def test_loaders(benchmark, publish, tmp_path, name, size, file_count, batch_count):
    write_jpegs(tmp_path, size, file_count)
    loader_names = ["dali", "torch"] if has_dali() else ["torch"]
    if name == "photos":
        augmentation = {"crop_scale": 0.5}
        crop = transforms.RandomResizedCrop(224, (0.5, 1))
    else:
        augmentation = {"padding": 4}
        crop = transforms.RandomCrop(32, 4)
        loader_names.append("resident")
    sampler = BatchSampler(load_splits(tmp_path).train, BATCH_SIZE, 0, flip=True, **augmentation)
    transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    image_folder = datasets.ImageFolder(tmp_path / "train", transform)

    def measure_loaders():
        timings = {name: measure_loader_ms(name, sampler, batch_count) for name in loader_names}
        indices = list(range(file_count)) * 20
        batches = iter(DataLoader(image_folder, BATCH_SIZE, sampler=indices, num_workers=min(os.cpu_count(), 16)))
        timings["ImageFolder in a DataLoader"] = measure_batch_ms(lambda: next(batches)[0].to(DEVICE), batch_count)
        return timings

    benchmark.group = "loaders"
    publish(f"loaders-{name}", {"ms": benchmark.pedantic(measure_loaders)})
