"""Loads the `data` argument as splits."""

import contextlib
import os
import pickle
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fastadv.console import log_info
from fastadv.data.arrays import make_dataset, make_splits, read_npz
from fastadv.data.class_matching import merge_split_classes
from fastadv.data.csv_files import CSV_SUFFIXES, read_csv
from fastadv.data.dataset import ImageDataset, Splits
from fastadv.data.dataset_items import fix_size
from fastadv.data.directory_scan import identify_split
from fastadv.data.hugging_face import (
    has_image_column,
    is_hugging_face_dataset,
    read_hugging_face_datasets,
    read_parquet_shards,
)
from fastadv.data.image_folder import LoadOptions, read_image_folder
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.data.shard_files import COMPRESSED_SHARD_SUFFIXES, find_shards, is_glob
from fastadv.data.tar_shards import read_tar_shards
from fastadv.data.torch_datasets import find_base_datasets, get_class_names, has_pil_images, read_torch_dataset
from fastadv.distributed import get_distributed_context
from fastadv.errors import InputError, make_unknown_choice_error, require, summarize_error

_SPLIT_KEYS = ("train", "val", "test")
_SPLIT_KEYS_MESSAGE = "A dict of data takes the keys train, val and test."
_PATH_FORMS = ("DIRECTORY", "FILE.csv", "FILE.npz", "FILE.parquet", "FILE.tar")
_SAMPLE_PATH = Path(__file__).with_name("sample") / "fashion-mnist.npz"


def _get_cache_directory(data_dir: str | None) -> Path:
    return Path(data_dir or os.environ.get("FASTADV_DATA_DIR") or "~/.cache/fastadv/data").expanduser()


def _read_torchvision(name: str, cache_directory: Path) -> Splits:
    import torchvision  # A slow import, which other sources do not need.

    dataset_class = getattr(torchvision.datasets, str(NAMED_DATASETS[name].torchvision_class))
    split_arguments = ("train", "test") if name == "svhn" else (True, False)

    def download_splits() -> list[Any]:
        with contextlib.redirect_stdout(sys.stderr):
            return [dataset_class(cache_directory, split, download=True) for split in split_arguments]

    try:
        get_distributed_context().run_once_per_node(lambda: download_splits().clear())
        train, test = download_splits()
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"Cannot read or download {name} in {cache_directory}: {summarize_error(error)} "
            "Check the network, or point --data-dir at a copy in torchvision's layout."
        ) from error
    datasets = {
        split: make_dataset(part.data, part.labels if name == "svhn" else part.targets)
        for split, part in (("train", train), ("test", test))
    }
    classes = list(map(str, range(10))) if name in ("mnist", "svhn") else list(train.classes)
    return make_splits(datasets, classes)


def _is_array_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple | list | Mapping)


def _is_torch_data(data: Any) -> bool:
    return not _is_array_pair(data) and (isinstance(data, Dataset | DataLoader | list) or is_hugging_face_dataset(data))


def _read_object(data: Any, options: LoadOptions, *, is_training: bool) -> ImageDataset:
    if isinstance(data, ImageDataset):
        return data
    if _is_array_pair(data):
        return make_dataset(*data)
    require(
        _is_torch_data(data),
        f"Cannot use a {type(data).__name__} as data. Give a name, a path, (images, labels), a Dataset or DataLoader.",
    )
    return read_torch_dataset(data, options, is_training=is_training)


def _name_splits(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `data` by standard split name. A DatasetDict's other splits are ignored."""
    objects = {}
    for key, value in data.items():
        split = identify_split(str(key), exact=True)
        if split is None and is_hugging_face_dataset(value):
            log_info(f"Ignoring the split {key}: only train, val and test are read.")
            continue
        require(split and split not in objects, _SPLIT_KEYS_MESSAGE)
        objects[split] = value
    require(objects, _SPLIT_KEYS_MESSAGE)
    return {split: objects[split] for split in _SPLIT_KEYS if split in objects}


def _read_datasets(objects: Mapping[str, Any], options: LoadOptions) -> dict[str, ImageDataset]:
    datasets = {}
    for split, data in objects.items():
        is_unused = options.test_only and split != list(objects)[-1]
        if is_unused and _is_torch_data(data):
            continue
        datasets[split] = _read_object(data, options, is_training=split == "train")
        options = fix_size(options, datasets[split])
    return datasets


def _read_objects(objects: Mapping[str, Any], options: LoadOptions) -> Splits:
    """Read one object per split, and match their labels by name where the objects have `.classes`."""
    if all(map(has_image_column, objects.values())):
        return read_hugging_face_datasets(objects, options)
    datasets = _read_datasets(objects, options)
    if any(map(_is_torch_data, objects.values())):
        # Datasets were converted while they were read, and arrays beside them must match.
        datasets = {
            split: dataset.convert_images(options.size, options.channels) for split, dataset in datasets.items()
        }
    classes_by_split = {split: names for split, data in objects.items() if (names := get_class_names(data))}
    if not classes_by_split:
        return make_splits(datasets)
    classes, label_maps = merge_split_classes(classes_by_split)
    for split in label_maps.keys() & datasets.keys():
        labels = datasets[split].labels
        require(
            labels.max() < len(label_maps[split]),
            f"The {split} labels reach {int(labels.max())}, but only {len(label_maps[split])} classes are named.",
        )
        datasets[split] = replace(datasets[split], labels=torch.tensor(label_maps[split])[labels])
    base_datasets = [base for value in objects.values() for base in find_base_datasets(value)]
    return replace(make_splits(datasets, classes), from_directories=any(map(_is_dataset_folder, base_datasets)))


def _is_dataset_folder(dataset: Any) -> bool:
    """Whether `dataset` is torchvision's ImageFolder or DatasetFolder, with labels in its default order."""
    return (
        hasattr(dataset, "find_classes")
        and dataset.classes == sorted(dataset.classes)
        and dataset.target_transform is None
    )


def is_image_folder(data: Any) -> bool:
    """Whether `data` is the path of image files: a directory, a CSV file or shards."""
    if not isinstance(data, str | os.PathLike) or data in NAMED_DATASETS:
        return False
    path = Path(data).expanduser()
    return path.is_dir() or path.suffix.lower() in CSV_SUFFIXES or bool(find_shards(path))


def has_encoded_images(data: Any) -> bool:
    """Whether the images of `data` are decoded to a requested size, unlike arrays, which have a size of their own."""
    if isinstance(data, Mapping):
        return any(map(has_encoded_images, data.values()))
    return is_image_folder(data) or has_image_column(data) or (_is_torch_data(data) and has_pil_images(data))


def load_splits(data: Any, data_dir: str | None = None, options: LoadOptions | None = None) -> Splits:
    options = options or LoadOptions()
    splits = _read_splits(data, data_dir, options)
    requested = {"test": splits.test}
    if not options.test_only:
        requested |= {"train": splits.train, "validation": splits.validation}
    converted: dict[str, Any] = {
        split: dataset.convert_images(options.size, options.channels) for split, dataset in requested.items() if dataset
    }
    return replace(splits, **converted)


def _read_splits(data: Any, data_dir: str | None, options: LoadOptions) -> Splits:
    if isinstance(data, Splits):
        return data
    if isinstance(data, Mapping):
        return _read_objects(_name_splits(data), options)
    if not isinstance(data, str | os.PathLike):
        return _read_objects({"test" if options.test_only else "train": data}, options)
    if data == "sample":
        return read_npz(_SAMPLE_PATH)
    if data in NAMED_DATASETS:
        return _read_torchvision(str(data), _get_cache_directory(data_dir))
    path = Path(data).expanduser()
    if not (path.exists() or path.suffix or is_glob(path)) and len(path.parts) == 1:
        raise make_unknown_choice_error("data set", str(data), [*NAMED_DATASETS, *_PATH_FORMS])
    return _read_path(path, data_dir, options)


def _read_shards(source: Path, shards: list[Path], data_dir: str | None, options: LoadOptions) -> Splits:
    suffixes = {shard.suffix.lower() for shard in shards}
    require(len(suffixes) == 1, f"{source} has both .parquet and .tar files. Give a glob that matches one kind.")
    if suffixes == {".tar"}:
        return read_tar_shards(source, shards, options)
    return read_parquet_shards(source, shards, _get_cache_directory(data_dir) / "parquet", options)


def _read_path(path: Path, data_dir: str | None, options: LoadOptions) -> Splits:
    if shards := find_shards(path.absolute()):
        return _read_shards(path.absolute(), shards, data_dir, options)
    require(not is_glob(path), f"The glob {path} matches no .parquet or .tar file.")
    require(path.exists(), f"The data {path} does not exist.")
    if path.is_dir():
        return read_image_folder(path.absolute(), options)
    if path.suffix.lower() in CSV_SUFFIXES:
        return read_csv(path.absolute(), options)
    require(
        not path.name.lower().endswith(COMPRESSED_SHARD_SUFFIXES),
        f"{path} is compressed, so its images cannot be read in random order. Decompress or extract it.",
    )
    require(
        path.suffix.lower() in (".npz", ".npy") or _has_arrays(path),
        f"Cannot use {path} as data. Give a directory of class directories, a .csv of paths and labels, an .npz, "
        "Hugging Face .parquet files or WebDataset .tar shards (a file, a directory or a glob), "
        f"or one of: {', '.join(NAMED_DATASETS)}.",
    )
    return read_npz(path)


def _has_arrays(path: Path) -> bool:
    """Whether `path` is an .npz under another name."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())
