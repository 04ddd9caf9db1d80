"""Loads `--extra-data` with the run's labels and image shape, and without any of its held-out images."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastadv.console import log_info, log_warning
from fastadv.data.class_matching import format_classes, has_default_names, remap_labels
from fastadv.data.dataset import ImageDataset, Splits
from fastadv.data.image_folder import LoadOptions
from fastadv.data.lazy_images import LazyImages
from fastadv.data.sources import load_splits
from fastadv.distributed import get_distributed_context
from fastadv.errors import InputError, require
from fastadv.training.config import TrainingConfig
from fastadv.training.data_splits import TrainingSplit


class ExtraSet(NamedTuple):
    dataset: ImageDataset
    content_hashes: np.ndarray


def _read_extra_splits(source: Any, train_set: ImageDataset, config: TrainingConfig) -> Splits:
    channels, height, width = train_set.shape
    options = LoadOptions((height, width), channels, config.skip_corrupt, hold_out=False)
    try:
        return load_splits(source, config.data_dir, options)
    except InputError as error:
        raise InputError(f"--extra-data: {error}") from error


def _match_classes(extra_splits: Splits, classes: list[str]) -> ImageDataset:
    if not extra_splits.train:
        raise InputError("--extra-data has no training images: a train directory, or x_train and y_train.")
    try:
        extra_set = remap_labels(extra_splits.train, extra_splits, classes)
    except InputError as error:
        raise InputError(
            f"--extra-data has the classes {format_classes(extra_splits.classes)}, but --data has "
            f"{format_classes(classes)}. Give each class of --extra-data a name from --data."
        ) from error
    if has_default_names(extra_splits.classes) != has_default_names(classes):
        log_warning("Only one of --data and --extra-data names its classes, so their labels are matched by index.")
    return extra_set


def _remove_held_out_images(dataset: ImageDataset, held_out_sets: Iterable[ImageDataset | None]) -> ExtraSet:
    if isinstance(dataset.images, LazyImages) and dataset.images.reader.is_random:
        log_warning(
            "extra_data has random transforms, so copies of validation or test images in it cannot be detected. "
            "To have it checked, remove the transforms and use augment=."
        )
    hashes = dataset.compute_content_hashes()
    held_out_hashes = np.concatenate([held_out.compute_content_hashes() for held_out in held_out_sets if held_out])
    is_held_out = np.isin(hashes, held_out_hashes)
    if not is_held_out.any():
        return ExtraSet(dataset, hashes)
    log_warning(
        f"Leaving out {is_held_out.sum():,} of the {len(dataset):,} images of --extra-data, "
        "which are validation or test images."
    )
    indices = np.flatnonzero(~is_held_out)
    return ExtraSet(dataset[torch.from_numpy(indices)], hashes[indices])


def load_extra_set(source: Any, splits: Splits, split: TrainingSplit, config: TrainingConfig) -> ExtraSet:
    """Return the training images of `source`. `splits` are those of --data, and `split` is the run's part of them."""
    dataset = _match_classes(_read_extra_splits(source, split.train_set, config), splits.classes)
    extra_set = _remove_held_out_images(dataset, [split.validation_set, splits.validation, splits.test])
    image_count = len(extra_set.dataset)
    batch_size = config.fit_batch_size(len(split.train_set), get_distributed_context().world_size)
    row_count = config.count_extra_rows(batch_size)
    require(
        0 < row_count < batch_size,
        f"--extra-fraction {config.extra_fraction} of a batch of {batch_size} is {row_count} images, but each "
        "source needs at least one. Change it, or raise --batch-size.",
    )
    require(
        image_count >= row_count,
        f"--extra-data has {image_count:,} usable images, but each batch takes {row_count}. Lower --extra-fraction.",
    )
    log_info(f"{row_count} of each batch's {batch_size} images come from {image_count:,} extra images.")
    return extra_set
