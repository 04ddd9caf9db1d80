"""Loads labeled image files as splits, validating every file that will be used."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fastadv.console import log_info
from fastadv.data.arrays import make_splits
from fastadv.data.class_matching import merge_split_classes
from fastadv.data.dataset import ImageDataset, Splits
from fastadv.data.decoding import METADATA_DTYPE, inspect_image
from fastadv.data.directory_scan import Listing, normalize_filename, scan_directory
from fastadv.data.file_validation import infer_white_level, inspect_files
from fastadv.data.image_files import ImageFiles
from fastadv.data.resize_rule import ResizeRule
from fastadv.data.splitting import compute_stratified_order, split_order
from fastadv.errors import InputError, require

_MAX_DEFAULT_SIZE = 224
_MAX_SIZE = 4096
_TEST_FRACTION = 0.2
_MAX_TEST_IMAGES = 10_000
_MIN_SPLIT_IMAGES = 5
_SAMPLED_FILE_COUNT = 200
_MIN_LIMITED_FILE_COUNT = 256


@dataclass(frozen=True)
class LoadOptions:
    """How to read a data set."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    skip_corrupt: bool = False
    test_only: bool = False
    test_files: Sequence[str] = ()
    """For a directory without splits: the test files that a run recorded."""
    is_training_source: bool = False
    """Whether a run trained on this directory, which must then never be evaluated in full."""
    resize_rule: ResizeRule | None = None
    """For image files and PIL images: replaces the crop and the resize."""
    hold_out: bool = True
    """Whether a test split is taken from image files that have no splits."""
    limit: int | None = None
    """How many images of a split will be used. A Dataset, or test files, are read only as far as that needs."""
    in_memory: bool = False
    """Read every item of a Dataset into memory once, whatever its size, its transforms and `limit`."""


def parse_image_size(lengths: Sequence[int] | None) -> tuple[int, int] | None:
    """Return the height and width that --image-size specifies."""
    if lengths is None:
        return None
    is_valid = len(lengths) in (1, 2) and all(1 <= length <= _MAX_SIZE for length in lengths)
    require(is_valid, f"--image-size takes one size, or height,width, from 1 to {_MAX_SIZE:,} pixels.")
    return lengths[0], lengths[-1]


def require_decodable_channels(options: LoadOptions) -> None:
    require(options.channels in (None, 1, 3), "Image files are read with 1 or 3 channels. Change --channels.")


@dataclass(frozen=True)
class LabeledPaths:
    paths: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_listing(cls, listing: Listing, class_labels: np.ndarray) -> "LabeledPaths":
        paths = np.array([path for files in listing.values() for path in files], dtype=object)
        return cls(paths, np.repeat(class_labels, [len(files) for files in listing.values()]))

    def __getitem__(self, indices: np.ndarray) -> "LabeledPaths":
        return LabeledPaths(self.paths[indices], self.labels[indices])

    def get_relative_paths(self, root: Path) -> list[str]:
        prefix = os.path.join(root, "")  # noqa: PTH118
        return [normalize_filename(str(path).removeprefix(prefix)).replace(os.sep, "/") for path in self.paths]

    def find_files(self, root: Path, relative_paths: Sequence[str]) -> np.ndarray:
        """Return a mask of the files that are among `relative_paths`."""
        if not relative_paths:
            return np.zeros(len(self.paths), bool)
        path_set = set(relative_paths)
        return np.array([path in path_set for path in self.get_relative_paths(root)])


def label_files(listings: dict[str, Listing]) -> tuple[list[str], dict[str, LabeledPaths]]:
    """Return the classes, sorted as text like torchvision's, and the labeled files of each split."""
    classes, indices_by_split = merge_split_classes({split: list(listing) for split, listing in listings.items()})
    labels_by_name = {name: label for label, name in enumerate(sorted(classes))}
    labels = np.array([labels_by_name[name] for name in classes])
    files_by_split = {
        split: LabeledPaths.from_listing(listing, labels[indices_by_split[split]])
        for split, listing in listings.items()
    }
    return sorted(classes), files_by_split


def _sample_metadata(paths: np.ndarray) -> np.ndarray:
    records = []
    for path in paths[:: max(1, len(paths) // _SAMPLED_FILE_COUNT)]:
        with contextlib.suppress(InputError):
            records.append(inspect_image(path))
    return np.array(records, METADATA_DTYPE)


def infer_default_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the common image size, or else a square of the median shorter side, at most `_MAX_DEFAULT_SIZE`."""
    if len(set(sizes)) == 1 and max(sizes[0]) <= _MAX_DEFAULT_SIZE:
        return sizes[0]
    length = min(statistics.median_low([min(size) for size in sizes] or [1]), _MAX_DEFAULT_SIZE)
    return length, length


def _select_test_files(files: LabeledPaths, root: Path, options: LoadOptions) -> LabeledPaths:
    is_recorded = files.find_files(root, options.test_files)
    if is_recorded.any():
        log_info(f"Evaluating the {is_recorded.sum():,} images of {root} that the run did not train on.")
        return files[is_recorded]
    require(
        not options.is_training_source,
        f"{root} no longer has the test images that the run held back. Give unseen images with --data.",
    )
    log_info(f"{root} has no splits, so all of its {len(files.paths):,} images are evaluated.")
    return files


def _create_test_mask(files: LabeledPaths, metadata: np.ndarray, root: Path, options: LoadOptions) -> np.ndarray:
    file_count = len(files.paths)
    require(file_count >= _MIN_SPLIT_IMAGES, f"{root} has only {file_count} images, which is too few to split.")
    is_test = files.find_files(root, options.test_files)
    if not is_test.any():
        # The seed is fixed, so that all runs on one directory are evaluated on the same images.
        order = compute_stratified_order(files.labels, 0)
        # Unreadable files are not duplicates of each other.
        hashes = np.where(metadata["height"] > 0, metadata["content_hash"], np.arange(file_count, dtype=np.uint64))
        test_indices, _ = split_order(order, min(round(_TEST_FRACTION * file_count), _MAX_TEST_IMAGES), hashes)
        is_test[test_indices.numpy()] = True
    log_info(f"{root} has no test split, so {is_test.sum():,} of its {file_count:,} images are held out for testing.")
    return is_test


def _select_limited_files(files: LabeledPaths, limit: int) -> LabeledPaths | None:
    """Return the start of the test order, with a margin for images that are left out later, if that saves reading."""
    count = max(2 * limit, _MIN_LIMITED_FILE_COUNT)
    if count >= len(files.paths):
        return None
    limited_files = files[compute_stratified_order(files.labels, 0)[:count].numpy()]
    # The white level of 16-bit files depends on all of them.
    return None if _sample_metadata(limited_files.paths)["max_16_bit_value"].any() else limited_files


def read_image_folder(root: Path, options: LoadOptions) -> Splits:
    root, listings = scan_directory(root)
    classes, files_by_split = label_files(listings)
    return replace(load_image_files(root, classes, files_by_split, options), from_directories=True)


def load_image_files(
    root: Path, classes: list[str], files_by_split: dict[str, LabeledPaths], options: LoadOptions
) -> Splits:
    """The keys of `files_by_split` are train, val and test, in that order, or only `all`.

    A run records the files of a test split that is taken from `all` by their paths relative to `root`.
    """
    require_decodable_channels(options)
    if "all" in files_by_split and not options.hold_out:
        files_by_split = {"train": files_by_split["all"]}
    first_split_paths = next(iter(files_by_split.values())).paths
    is_unsplit = "all" in files_by_split
    if options.test_only and is_unsplit:
        files_by_split = {"test": _select_test_files(files_by_split["all"], root, options)}
    elif options.test_only and files_by_split.keys() != {"train"}:
        files_by_split = {"test": files_by_split.get("test") or files_by_split["val"]}

    limited_files = None
    if options.test_only and options.limit and "test" in files_by_split:
        limited_files = _select_limited_files(files_by_split["test"], options.limit)
    if limited_files:
        files_by_split = {"test": limited_files}

    files = LabeledPaths(
        np.concatenate([split_files.paths for split_files in files_by_split.values()]),
        np.concatenate([split_files.labels for split_files in files_by_split.values()]),
    )
    metadata = inspect_files(files.paths, skip_corrupt=options.skip_corrupt)
    split_names = np.repeat(list(files_by_split), [len(split_files.paths) for split_files in files_by_split.values()])
    if "all" in files_by_split:
        split_names = np.where(_create_test_mask(files, metadata, root, options), "test", "train")

    # The defaults come from the first split, so that `test_only` reads the images as training did.
    sampled_metadata = metadata[:0]
    if options.size is None or metadata["max_16_bit_value"].any():
        sampled_metadata = _sample_metadata(first_split_paths)
    images = ImageFiles(
        files.paths,
        metadata,
        size=options.size or infer_default_size(sampled_metadata[["height", "width"]].tolist()),
        channels=options.channels or 3,
        white_level=infer_white_level(np.concatenate([metadata, sampled_metadata])),
        resize_rule=options.resize_rule,
    )
    is_readable = metadata["height"] > 0
    datasets = _group_by_split(ImageDataset(images, torch.from_numpy(files.labels)), split_names, is_readable)
    if not limited_files:
        datasets = {split: _order_split(split, dataset) for split, dataset in datasets.items()}
    test_files = files[split_names == "test"].get_relative_paths(root) if is_unsplit else []
    return make_splits(datasets, classes, int((~is_readable).sum()), test_files)


def _group_by_split(dataset: ImageDataset, split_names: np.ndarray, is_readable: np.ndarray) -> dict[str, ImageDataset]:
    datasets = {}
    for split in np.unique(split_names).tolist():
        split_dataset = dataset[torch.from_numpy(np.flatnonzero((split_names == split) & is_readable))]
        require(len(split_dataset), f"No image of the {split} split can be read.")
        datasets[split] = split_dataset
    return datasets


def _order_split(split: str, dataset: ImageDataset) -> ImageDataset:
    """Files are sorted by class. Shuffle those that are scored, so that every prefix is stratified."""
    return dataset if split == "train" else dataset[dataset.compute_stratified_order(0)]
