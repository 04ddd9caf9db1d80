"""Reads images and labels from arrays in common layouts and dtypes, and rejects ambiguous input."""

import itertools
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastadv.data.dataset import ImageDataset, Splits
from fastadv.data.host_memory import require_host_memory
from fastadv.errors import InputError, require, summarize_error

_PIXEL_RANGE_TOLERANCE = 1e-4
MAX_CLASSES = 100_000
_CHANNEL_COUNTS = (1, 2, 3, 4)
_NPZ_SPLIT_NAMES = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_NPZ_ROLE_NAMES = {"x": ("x", "images", "data"), "y": ("y", "labels", "targets")}
_NPZ_KEYS = {"classes": "classes", "class_names": "classes"} | {
    key: f"{role}_{split}"
    for split, split_names in _NPZ_SPLIT_NAMES.items()
    for role, role_names in _NPZ_ROLE_NAMES.items()
    for words in itertools.product(role_names, split_names)
    for key in ("_".join(words), "_".join(reversed(words)))
}
"""Maps each accepted array name, such as MedMNIST's train_images, to its standard name."""
_NPZ_ERRORS = (
    OSError,
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
    MemoryError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def require_pixel_range(min_value: float, max_value: float, name: str) -> None:
    require(np.isfinite([min_value, max_value]).all(), f"{name} contains NaN or infinite pixels.")
    remedy = (
        "Divide by 255"
        if min_value >= 0 and max_value > 2
        else "Undo the normalisation and give it as mean and std instead"
    )
    require(
        min_value >= -_PIXEL_RANGE_TOLERANCE and max_value <= 1 + _PIXEL_RANGE_TOLERANCE,
        f"{name} runs from {min_value:.4g} to {max_value:.4g}, but float pixels must lie in [0, 1]. {remedy}.",
    )


def _convert_to_nhwc(images: np.ndarray, name: str, *, channels_first: bool) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    require(images.ndim == 4, f"{name} has shape {images.shape}. Images must be NHW, NHWC or NCHW.")
    fits_nchw = images.shape[1] in _CHANNEL_COUNTS
    fits_nhwc = images.shape[3] in _CHANNEL_COUNTS
    if channels_first and (fits_nchw or not fits_nhwc):
        return images.transpose(0, 2, 3, 1)
    require(
        fits_nchw != fits_nhwc,
        f"{name} has shape {images.shape}, which could be NCHW or NHWC. One axis must have 1 to 4 channels.",
    )
    return images.transpose(0, 2, 3, 1) if fits_nchw else images


def _convert_pixels(images: np.ndarray, name: str, *, is_excerpt: bool) -> np.ndarray:
    require(images.dtype.kind in "buif", f"{name} contains {images.dtype} values. Use uint8, or floats in [0, 1].")
    if images.dtype.kind in "bf":
        images = images.astype(np.float32, copy=False)
        require_pixel_range(images.min(), images.max(), name)
        return images.clip(0, 1)
    min_value = images.min()
    max_value = images.max()
    require(
        min_value >= 0 and max_value <= 255,
        f"{name} runs from {min_value} to {max_value}, but integer pixels must lie in 0..255.",
    )
    require(
        is_excerpt or max_value != 1,
        f"{name} contains only 0 and 1, so white could be 1 or 255. Use floats in [0, 1], or 0..255.",
    )
    return images.astype(np.uint8, copy=False)


def convert_labels(labels: np.ndarray, name: str) -> np.ndarray:
    require(labels.dtype.kind in "buif", f"{name} contains {labels.dtype} values. Labels must be class indices from 0.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = ((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all()
        require(is_one_hot, f"{name} has shape {labels.shape} but is not one-hot. Give one class index per image.")
        labels = labels.argmax(1)
    require(labels.ndim in (1, 2), f"{name} has shape {labels.shape}. Labels must be flat, a column or one-hot.")
    labels = labels.reshape(-1).astype(np.float64)
    is_valid = (labels >= 0) & (labels < MAX_CLASSES) & (labels == labels.round())
    if not is_valid.all():
        raise InputError(
            f"{name} contains the label {labels[~is_valid][0]:g}. Use integers from 0 to {MAX_CLASSES - 1}."
        )
    return labels.astype(np.int64)


def _to_numpy(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if values.is_floating_point():
        values = values.float()
    return values.numpy(force=True)


def make_dataset(
    images: Any, labels: Any, names: tuple[str, str] = ("images", "labels"), *, is_excerpt: bool = False
) -> ImageDataset:
    """A tensor whose shape fits both layouts is read as NCHW. `names` label the two arrays in error messages.

    `is_excerpt` means that the images are too few to show whether white is 1 or 255.
    """
    images_name, labels_name = names
    channels_first = isinstance(images, torch.Tensor)
    images = _to_numpy(images)
    require(images.size > 0, f"{images_name} is empty.")
    images = _convert_to_nhwc(images, images_name, channels_first=channels_first)
    images = _convert_pixels(images, images_name, is_excerpt=is_excerpt)
    labels = convert_labels(_to_numpy(labels), labels_name)
    require(
        len(images) == len(labels),
        f"{images_name} has {len(images)} images but {labels_name} has {len(labels)} labels.",
    )
    return ImageDataset(torch.from_numpy(np.require(images, requirements=["C", "W"])), torch.from_numpy(labels))


def make_splits(
    datasets: Mapping[str, ImageDataset],
    classes: list[str] | None = None,
    skipped_count: int = 0,
    test_files: Sequence[str] = (),
) -> Splits:
    """Without a test split, the validation split becomes the test split and is not used for model selection."""
    shapes = {name: dataset.shape for name, dataset in datasets.items()}
    require(len(set(shapes.values())) == 1, f"The splits have different channels, height or width: {shapes}.")
    class_count = 1 + max(int(dataset.labels.max()) for dataset in datasets.values())
    classes = classes or [str(label) for label in range(class_count)]
    require(
        class_count <= len(classes), f"The labels reach {class_count - 1}, but only {len(classes)} classes are named."
    )
    if "test" in datasets:
        return Splits(datasets.get("train"), datasets["test"], classes, datasets.get("val"), skipped_count, test_files)
    return Splits(datasets.get("train"), datasets.get("val"), classes, None, skipped_count, test_files)


def _load_arrays(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the arrays in `_NPZ_KEYS`, in any case, by standard name, and the names of all arrays in the file."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        names = [name for name in members if name.lower() in _NPZ_KEYS]
        # Where an array has its standard name, those with other names are auxiliary data.
        standard_names = {name.lower() for name in names} & set(_NPZ_KEYS.values())
        used_members = {
            name: members[name]
            for name in names
            if name.lower() in standard_names or _NPZ_KEYS[name.lower()] not in standard_names
        }
        byte_count = sum(member.file_size for member in used_members.values())
        require_host_memory(byte_count, "its arrays", "Give an image directory, which is streamed.")
        for name, member in used_members.items():
            key = _NPZ_KEYS[name.lower()]
            require(key not in arrays, f"it has two arrays for {key}. Keep one.")
            with archive.open(member) as file:
                arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays, list(members)


def _decode_class_names(names: np.ndarray) -> list[str]:
    if names.dtype.kind == "S":
        names = np.strings.decode(names, "utf-8", "replace")
    return names.astype(str).ravel().tolist()


def read_npz(path: Path) -> Splits:
    require(
        path.suffix != ".npy",
        f"{path} is a single array. Save images and labels with np.savez, as x_train and y_train.",
    )
    try:
        arrays, array_names = _load_arrays(path)
    except _NPZ_ERRORS as error:
        raise InputError(f"Cannot read {path} as an .npz of plain arrays: {summarize_error(error)}") from error
    contents = f"It contains: {', '.join(array_names)}."
    datasets = {}
    for split in ("train", "val", "test"):
        names = f"x_{split}", f"y_{split}"
        if arrays.keys() & names:
            for name in names:
                require(name in arrays, f"{path} has no {name}. {contents}")
            datasets[split] = make_dataset(arrays[names[0]], arrays[names[1]], names)
    require(
        datasets,
        f"{path} needs x_train, y_train, x_test and y_test, or train_images and the like. {contents}",
    )
    return make_splits(datasets, _decode_class_names(arrays["classes"]) if "classes" in arrays else None)
