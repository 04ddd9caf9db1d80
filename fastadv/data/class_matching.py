"""Matches class names between splits, and between a data set and a model."""

import json
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastadv.data.dataset import ImageDataset, Splits
from fastadv.errors import InputError, require, summarize_error

_MAX_LISTED_CLASSES = 12
_MAX_SINGLE_DIGIT_CLASSES = 10
"""Up to this count, numbered classes have the same order as text and as numbers."""
_REMEDY = "Pass --classes with the data's class names in the order of the model's outputs"
_MAP_REMEDY = "give each class's logit index with --class-map NAME=INDEX"
_IMAGENET_CLASS_COUNT = 1000
_WORDNET_ID = re.compile(r"n\d{8}")


def format_classes(classes: Sequence[str]) -> str:
    listed = ", ".join(classes[:_MAX_LISTED_CLASSES])
    if len(classes) > _MAX_LISTED_CLASSES:
        return f"{listed} and {len(classes) - _MAX_LISTED_CLASSES:,} more"
    return listed


def has_default_names(classes: Sequence[str]) -> bool:
    """Whether each class is named after its index, as the classes of unnamed labels are."""
    return all(name == str(index) for index, name in enumerate(classes))


def _are_integers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _normalize_name(name: str) -> str:
    if name.isdecimal():
        return str(int(name))
    return re.sub(r"(?<=\w)[ _-](?=\w)", " ", name.casefold())


def match_names(names: Sequence[str], reference_names: Sequence[str]) -> dict[str, str]:
    """Map `names` to equal reference names, or to unique ones that differ in case, separators or leading zeros."""
    matches = {name: name for name in set(names) & set(reference_names)}
    unmatched = {name: _normalize_name(name) for name in names if name not in matches}
    candidates = [name for name in reference_names if name not in matches]
    candidates_by_key = {_normalize_name(name): name for name in candidates}
    name_counts = Counter(unmatched.values())
    candidate_counts = Counter(map(_normalize_name, candidates))
    for name, key in unmatched.items():
        if name_counts[key] == candidate_counts[key] == 1:
            matches[name] = candidates_by_key[key]
    return matches


def find_class_index(name_or_index: str, classes: Sequence[str], flag: str) -> int:
    """Where the classes are named by numbers, a number is a name and never an index."""
    if name := match_names([name_or_index], classes).get(name_or_index):
        require(classes.count(name) == 1, f"{flag} {name} names several of the model's outputs. Give an index.")
        return classes.index(name)
    require(
        name_or_index.isdecimal() and int(name_or_index) < len(classes) and not _are_integers(classes),
        f"{flag} {name_or_index} is not one of the model's classes: {format_classes(classes)}.",
    )
    return int(name_or_index)


def merge_split_classes(classes_by_split: dict[str, list[str]]) -> tuple[list[str], dict[str, list[int]]]:
    """Return the union of the splits' classes, and each split's indices into it. The first split sets the spelling."""
    first_split, *other_splits = classes_by_split
    classes = list(classes_by_split[first_split])
    indices_by_split = {first_split: list(range(len(classes)))}
    for split in other_splits:
        names = classes_by_split[split]
        if names == classes:
            indices_by_split[split] = list(range(len(classes)))
            continue
        matches = match_names(names, classes)
        new_names = [name for name in names if name not in matches]
        absent_stems = {_normalize_name(name).removesuffix("s") for name in set(classes) - set(matches.values())}
        has_plural_variant = any(_normalize_name(name).removesuffix("s") in absent_stems for name in new_names)
        require(
            matches and not has_plural_variant,
            f"The {split} split has the classes {format_classes(new_names)}, but the {first_split} split has "
            f"{format_classes(classes)}. Give each class the same name in every split.",
        )
        classes += new_names
        indices = {name: index for index, name in enumerate(classes)}
        indices_by_split[split] = [indices[matches.get(name, name)] for name in names]
    return classes, indices_by_split


def _parse_indices(data_classes: Sequence[str], class_count: int) -> list[int]:
    indices = [int(name) for name in data_classes]
    require(
        max(indices) < class_count,
        f"The labels reach {max(indices)}, but the model has only {class_count} classes, numbered from 0. {_REMEDY}.",
    )
    return indices


def _map_to_unnamed_outputs(data_classes: Sequence[str], output_count: int, *, from_directories: bool) -> list[int]:
    """Sorted directory names are torchvision's class order, which holds only if every class is present."""
    class_count = len(data_classes)
    positions = list(range(class_count))
    if not from_directories:
        return _parse_indices(list(map(str, positions)), output_count)
    if _are_integers(data_classes):
        numbers = [int(name) for name in data_classes]
        if class_count != output_count and max(numbers) < output_count <= _MAX_SINGLE_DIGIT_CLASSES:
            return numbers
        require(
            class_count != output_count or numbers == sorted(numbers),
            f"The class directories sort differently as text ({format_classes(data_classes)}) and as numbers, "
            f"so the order of the model's outputs is ambiguous. {_REMEDY}.",
        )
    require(
        class_count == output_count,
        f"The model has {output_count:,} outputs, but the data has {class_count:,} classes "
        f"({format_classes(data_classes)}). {_REMEDY}, including those that the data lacks, "
        f"or {_MAP_REMEDY}.",
    )
    return positions


def map_class_names(
    data_classes: Sequence[str], model_classes: Sequence[str] | int, *, from_directories: bool = False
) -> list[int]:
    """Return the model's output index for each of `data_classes`, or raise InputError with the remedy.

    `model_classes` is the model's class names, or its output count if it has none. `from_directories` means that the
    data's labels are only the sort order of directory names, so their position is not evidence of a class's index.
    """
    if isinstance(model_classes, int):
        return _map_to_unnamed_outputs(data_classes, model_classes, from_directories=from_directories)
    if list(data_classes) == list(model_classes):
        return list(range(len(data_classes)))
    matches = match_names(data_classes, model_classes)
    unmatched = [name for name in data_classes if name not in matches]
    if not unmatched:
        name_counts = Counter(model_classes)
        is_unambiguous = all(name_counts[name] == 1 for name in matches.values())
        require(is_unambiguous, "The model's class names repeat, so labels cannot be matched by name.")
        indices = {name: index for index, name in enumerate(model_classes)}
        return [indices[matches[name]] for name in data_classes]
    model_is_unnamed = has_default_names(model_classes)
    if _are_integers(data_classes) and (model_is_unnamed or not _are_integers(model_classes)):
        return _parse_indices(data_classes, len(model_classes))
    remedy = _REMEDY if model_is_unnamed else f"Rename or remove it, or {_MAP_REMEDY}"
    require(
        model_is_unnamed and not from_directories,
        f"The data has the class {unmatched[0]!r}, which is not among the model's: "
        f"{format_classes(model_classes)}. {remedy}.",
    )
    return _map_to_unnamed_outputs(data_classes, len(model_classes), from_directories=False)


def remap_labels(dataset: ImageDataset, splits: Splits, model_classes: Sequence[str] | int) -> ImageDataset:
    """Return `dataset`, which is one of `splits`, with the model's output indices as labels."""
    labels = dataset.labels
    data_classes = splits.classes
    has_names = not isinstance(model_classes, int) and not has_default_names(model_classes)
    if has_names and data_classes != model_classes:
        # The model need not know the classes that occur only in other splits.
        used_labels, labels = labels.unique(return_inverse=True)
        data_classes = [data_classes[label] for label in used_labels.tolist()]
    label_map = map_class_names(data_classes, model_classes, from_directories=splits.from_directories)
    return replace(dataset, labels=torch.tensor(label_map)[labels])


def is_imagenet_layout(splits: Splits, output_count: int) -> bool:
    """Whether the classes are one WordNet ID per output, sorted, which is the order of an ImageNet model's outputs."""
    is_complete = len(splits.classes) == output_count and output_count >= _IMAGENET_CLASS_COUNT
    return is_complete and splits.classes == sorted(splits.classes) and all(map(_WORDNET_ID.fullmatch, splits.classes))


def _read_class_map_file(path: Path) -> list[tuple[Any, Any]]:
    try:
        # Tuples of pairs keep a repeated key, and distinguish an object from an array.
        entries = json.loads(path.read_bytes(), object_pairs_hook=tuple)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--class-map takes NAME=INDEX pairs or a JSON file, and cannot read {path}: {summarize_error(error)}"
        ) from error
    require(isinstance(entries, tuple), f'{path} must hold one JSON object, such as {{"ants": 310, "bees": 309}}.')
    return list(entries)


def parse_class_map(class_map: Mapping[Any, int] | str | os.PathLike[str]) -> dict[str, int]:
    """Return the logit index of each class name, from a mapping, `name=index` pairs or the path of a JSON file."""
    require(
        isinstance(class_map, Mapping | str | os.PathLike),
        f"class_map takes a dict from class name to logit index, not a {type(class_map).__name__}.",
    )
    entries: list[tuple[Any, Any]] = []
    if isinstance(class_map, Mapping):
        entries = list(class_map.items())
    elif "=" not in os.fspath(class_map) or os.fspath(class_map).lower().endswith(".json"):
        entries = _read_class_map_file(Path(class_map).expanduser())
    else:
        for pair in os.fspath(class_map).split(","):
            name, separator, text = pair.rpartition("=")
            require(
                separator, f"--class-map has {pair!r}, which is not NAME=INDEX. Names with commas need a JSON file."
            )
            entries.append((name.strip(), text.strip()))
    indices: dict[str, int] = {}
    for name, index in entries:
        require(
            isinstance(index, str | numbers.Integral) and str(index).isdecimal(),
            f"--class-map maps {name} to {index!r}, but a logit index is one integer from 0.",
        )
        require(str(name) not in indices, f"--class-map has the class {name} twice.")
        indices[str(name)] = int(index)
    require(indices, "--class-map is empty.")
    return indices


def apply_class_map(
    dataset: ImageDataset, data_classes: Sequence[str], class_map: Mapping[str, int], output_names: Sequence[str]
) -> tuple[ImageDataset, list[str]]:
    """Return `dataset` with logit indices as labels, and `output_names` with the names that `class_map` gives."""
    names_by_index: dict[int, list[str]] = {}
    for name, index in class_map.items():
        require(
            index < len(output_names),
            f"--class-map maps {name} to {index}, but the model has {len(output_names):,} outputs, numbered from 0.",
        )
        names_by_index.setdefault(index, []).append(name)
    used_labels, labels = dataset.labels.unique(return_inverse=True)
    used_names = [data_classes[label] for label in used_labels.tolist()]
    matches = match_names(used_names, list(class_map))
    unmatched = [name for name in used_names if name not in matches]
    require(
        not unmatched,
        f"--class-map has no index for the data's classes {format_classes(unmatched)}. "
        f"It has: {format_classes(list(class_map))}.",
    )
    label_map = torch.tensor([class_map[matches[name]] for name in used_names])
    classes = ["/".join(names_by_index.get(index, [name])) for index, name in enumerate(output_names)]
    return replace(dataset, labels=label_map[labels]), classes
