"""Loads images that a table or a set of shards lists with a label and a split."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fastadv.data.arrays import MAX_CLASSES
from fastadv.data.class_matching import merge_split_classes
from fastadv.data.dataset import Splits
from fastadv.data.directory_scan import Listing
from fastadv.data.embedded_files import ImagePath
from fastadv.data.image_folder import LabeledPaths, LoadOptions, label_files, load_image_files
from fastadv.errors import require

_SPLITS = ("train", "val", "test", "all")
_INDEX_PATTERN = re.compile(r"([0-9]+)(\.0*)?")
"""A spreadsheet may write the integer 3 as 3.0."""


@dataclass
class Records:
    """The images of one split."""

    paths: list[ImagePath] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    """Class names, or class indices as text."""
    classes: list[str] | None = None
    """If the source declares them, the names that the indices in `labels` refer to."""


def _parse_indices(labels: Iterable[str], source: Path) -> dict[str, int] | None:
    """Return the class index of each distinct label, or None if the labels are names."""
    indices = {}
    for label in sorted(set(labels)):
        require(
            not re.fullmatch(r"-[0-9]+(\.0*)?", label),
            f"{source} has the label {label}. Number the classes from 0, and remove unlabeled images.",
        )
        if not (match := _INDEX_PATTERN.fullmatch(label)) or int(match[1]) >= MAX_CLASSES:
            return None
        indices[label] = int(match[1])
    return indices


def _group_by_label(records: Records, source: Path) -> Listing:
    listing: Listing = {}
    for path, label in zip(records.paths, records.labels, strict=True):
        listing.setdefault(label, []).append(path)
    spellings: dict[str, str] = {}
    for label in listing:
        other_label = spellings.setdefault(label.casefold(), label)
        # Single letters are exempt, since a data set of characters has both cases as classes.
        require(
            other_label == label or len(label) == 1,
            f"{source} has the labels {other_label!r} and {label!r}. Spell them alike, or rename one.",
        )
    return dict(sorted(listing.items()))


def _index_files(
    records_by_split: dict[str, Records], indices: dict[str, int], source: Path
) -> tuple[list[str], dict[str, LabeledPaths]]:
    default_classes = [str(index) for index in range(max(indices.values()) + 1)]
    classes, label_maps = merge_split_classes(
        {split: records.classes or default_classes for split, records in records_by_split.items()}
    )
    files_by_split = {}
    for split, records in records_by_split.items():
        labels = np.array([indices[label] for label in records.labels])
        class_count = len(label_maps[split])
        require(labels.max() < class_count, f"{source} has the label {labels.max()}, but names {class_count} classes.")
        files = LabeledPaths(np.array(records.paths, dtype=object), np.array(label_maps[split])[labels])
        files_by_split[split] = files[files.labels.argsort(kind="stable")]
    return classes, files_by_split


def load_records(source: Path, root: Path, records_by_split: dict[str, Records], options: LoadOptions) -> Splits:
    """Named labels are numbered in sorted order, as class directories are. `root` is as in `load_image_files`."""
    records_by_split = {split: records_by_split[split] for split in _SPLITS if split in records_by_split}
    require(
        records_by_split and all(records.paths for records in records_by_split.values()),
        f"{source} has a split without labeled images." if records_by_split else f"{source} has no labeled images.",
    )
    indices = _parse_indices((label for records in records_by_split.values() for label in records.labels), source)
    if indices is not None:
        return load_image_files(root, *_index_files(records_by_split, indices, source), options)
    listings = {split: _group_by_label(records, source) for split, records in records_by_split.items()}
    return replace(load_image_files(root, *label_files(listings), options), from_directories=True)


def merge_lone_train_split[Value](values_by_split: dict[str, Value]) -> dict[str, Value]:
    """As in a directory, a train split alone is unsplit data, from which a test split is taken."""
    return {"all": values_by_split["train"]} if values_by_split.keys() == {"train"} else values_by_split


def sort_records(records: Records, sort_keys: Sequence[str]) -> Records:
    """Return `records` in a directory's order, so that the figures do not depend on the order of rows or shards."""
    # A separator sorts before every other character, as when directories are listed level by level.
    keys = [key.replace("/", "\0") for key in sort_keys]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return Records([records.paths[row] for row in order], [records.labels[row] for row in order], records.classes)
