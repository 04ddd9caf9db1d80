"""Start-up time and memory against the image count: `python -m bench.dataset_scaling DIRECTORY 60000 600000`."""

import argparse
import io
import os
import resource
import tarfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from bench.results import RESULTS_DIRECTORY, Record, save_result
from bench.timing import Subprocess
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.loaders.factory import make_loader
from fastadv.data.sources import load_splits

_IMAGES_PER_GROUP = 1000
"""The images of a group are copies of one image, and have one class."""
_CLASS_COUNT = 10
_IMAGE_SIZE = 32


def _encode_image(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(256, size=(_IMAGE_SIZE, _IMAGE_SIZE, 3), dtype=np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG")
    return encoded.getvalue()


def write_image_files(root: Path, image_count: int) -> Path:
    """Write hard links to a few JPEGs, and one more image as the test split."""

    def write_image(path: Path, seed: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_encode_image(seed))

    write_image(root / "test" / "0" / "0.jpg", image_count)
    for start in range(0, image_count, _IMAGES_PER_GROUP):
        path = root / "train" / str(start // _IMAGES_PER_GROUP % _CLASS_COUNT) / f"{start}.jpg"
        write_image(path, start)
        for index in range(start + 1, start + _IMAGES_PER_GROUP):
            os.link(path, path.with_stem(str(index)))
    return root


def _write_shard(path: Path, label: int, image_count: int) -> None:
    contents = {"jpg": _encode_image(label), "cls": str(label).encode()}
    with tarfile.open(path, "w") as archive:
        for index in range(image_count):
            for extension, content in contents.items():
                member = tarfile.TarInfo(f"{index}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_shards(root: Path, image_count: int) -> Path:
    """Write hard links to one shard per class, and one more image as the test split."""
    root.mkdir(parents=True)
    _write_shard(root / "test.tar", 0, 1)
    for index in range(image_count // _IMAGES_PER_GROUP):
        path = root / f"train-{index}.tar"
        if index < _CLASS_COUNT:
            _write_shard(path, index, _IMAGES_PER_GROUP)
        else:
            os.link(root / f"train-{index % _CLASS_COUNT}.tar", path)
    return root


class NoiseDataset(Dataset[tuple[Tensor, int]]):
    """Stores nothing, and draws each item anew, as a random transform does."""

    def __init__(self, image_count: int) -> None:
        self._image_count = image_count

    def __len__(self) -> int:
        return self._image_count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.rand(3, _IMAGE_SIZE, _IMAGE_SIZE), index % _CLASS_COUNT


_FORMS = {
    "directory": write_image_files,
    "shards": write_shards,
    "dataset": lambda _root, image_count: NoiseDataset(image_count),
}


def _get_resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measure_epoch(data: Any) -> Record:
    initial_mb = _get_resident_mb()
    start_time = time.perf_counter()
    dataset = load_splits(data).train
    record: Record = {
        "start_up_seconds": time.perf_counter() - start_time,
        "start_up_mb": _get_resident_mb() - initial_mb,
        "mb_after_each_quarter": [],
    }
    sampler = BatchSampler(dataset, 128, 0)
    # A Dataset is read in this process under any loader, so that all of its memory is counted.
    loader = make_loader("dali", sampler, torch.device("cpu"))
    for quarter in np.array_split(range(sampler.batches_per_epoch), 4):
        for batch_index in quarter.tolist():
            loader.prepare(batch_index)
        record["mb_after_each_quarter"].append(_get_resident_mb() - initial_mb)
    loader.close()
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the generated files")
    parser.add_argument("image_counts", type=int, nargs="+")
    parser.add_argument("--form", choices=list(_FORMS), default="directory")
    arguments = parser.parse_args()
    records = {}
    for image_count in arguments.image_counts:
        data = _FORMS[arguments.form](arguments.directory / f"{arguments.form}-{image_count}", image_count)
        with Subprocess() as process:
            records[image_count] = process.call(measure_epoch, data)
    name = "dataset-scaling" if arguments.form == "directory" else f"dataset-scaling-{arguments.form}"
    save_result(RESULTS_DIRECTORY / f"{name}.json", {"files": records}, "cpu")


if __name__ == "__main__":
    main()
