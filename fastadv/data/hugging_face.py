"""Loads Hugging Face data sets and their parquet files. Images stay encoded in memory-mapped Arrow tables."""

import glob
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastadv.console import log_info
from fastadv.data.dataset import Splits
from fastadv.data.embedded_files import EmbeddedFile
from fastadv.data.fields import IMAGE_FIELDS, LABEL_FIELDS, PATH_FIELDS, find_field, match_fields
from fastadv.data.image_folder import LoadOptions
from fastadv.data.labeled_records import Records, load_records, merge_lone_train_split
from fastadv.data.shard_files import drop_unused_shards, get_common_directory, group_shards
from fastadv.errors import InputError, require, summarize_error

_UNLABELED = -1


@dataclass(frozen=True)
class _ImageColumn:
    name: str
    table: Any
    """A `datasets.Dataset` of this column alone, in Arrow format."""
    directory: Path
    """Where relative paths in the column start."""


@dataclass(frozen=True, slots=True)
class _Cell(EmbeddedFile):
    column: _ImageColumn
    row: int

    def read_bytes(self) -> bytes:
        value = self.column.table[self.row].column(0)[0].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            return (self.column.directory / value).read_bytes()
        require(isinstance(value, bytes), "its cell holds neither an encoded image nor a path")
        return value

    def __str__(self) -> str:
        return f"{self.column.name}/{self.row}"


def is_hugging_face_dataset(data: Any) -> bool:
    # An instance exists only if the library is imported already. A user's own module may have the same name.
    library = sys.modules.get("datasets.arrow_dataset")
    return library is not None and isinstance(data, library.Dataset)


def _list_columns(dataset: Any, feature_type: str) -> list[str]:
    return [name for name, feature in dataset.features.items() if type(feature).__name__ == feature_type]


def has_image_column(data: Any) -> bool:
    """Whether `data` is a `datasets.Dataset` of encoded images, without a transform that must run on them."""
    return is_hugging_face_dataset(data) and data.format["type"] != "custom" and bool(_list_columns(data, "Image"))


def _find_column(dataset: Any, feature_type: str, accepted_names: tuple[str, ...], role: str, source: str) -> str:
    """The feature type identifies a column where it can, and otherwise the name does."""
    names = _list_columns(dataset, feature_type)
    if len(names) == 1:
        return names[0]
    return find_field(tuple(names or dataset.column_names), accepted_names, f"{role} column", source)


def _find_label_column(dataset: Any, source: str) -> str:
    # A ClassLabel with another name, beside a plain `label` column, is an attribute such as the domain.
    named_columns = match_fields(dataset.column_names, LABEL_FIELDS)
    return named_columns[0] if named_columns else _find_column(dataset, "ClassLabel", LABEL_FIELDS, "label", source)


def get_label_names(dataset: Any) -> list[str] | None:
    """Return the class names of a Dataset that is read item by item, where the label is found by its key."""
    named_columns = match_fields(dataset.column_names, LABEL_FIELDS)
    return getattr(dataset.features[named_columns[0]], "names", None) if named_columns else None


def _append_rows(records: Records, dataset: Any, name: str, directory: Path) -> None:
    table = dataset.with_format("arrow")
    image_column = _find_column(dataset, "Image", IMAGE_FIELDS + PATH_FIELDS, "image", name)
    label_column = _find_label_column(dataset, name)
    classes = getattr(dataset.features[label_column], "names", None)
    require(
        not records.paths or records.classes == classes, f"{name} has other class names than the rest of its split."
    )
    labels = table.select_columns(label_column)[:].column(0).to_pylist()
    unlabeled_count = labels.count(None) + labels.count(_UNLABELED)
    if labels and unlabeled_count == len(labels):
        log_info(f"Ignoring {name}, whose images have no labels.")
        return
    require(not unlabeled_count, f"{name} has {unlabeled_count:,} image(s) without a label. Filter them out.")
    require(
        all(isinstance(label, int | str) for label in labels),
        f"The column {label_column} of {name} must hold one class name or index per image.",
    )
    column = _ImageColumn(name, table.select_columns(image_column), directory)
    records.paths += [_Cell(column, row) for row in range(len(labels))]
    records.labels += map(str, labels)
    records.classes = classes


def _drop_empty_splits(records_by_split: dict[str, Records]) -> dict[str, Records]:
    return {split: records for split, records in records_by_split.items() if records.paths}


def read_hugging_face_datasets(datasets_by_split: Mapping[str, Any], options: LoadOptions) -> Splits:
    records_by_split = {split: Records() for split in datasets_by_split}
    for split, dataset in datasets_by_split.items():
        _append_rows(records_by_split[split], dataset, split, Path())
    source = Path("datasets.Dataset")
    return load_records(source, source, _drop_empty_splits(records_by_split), options)


def _open_parquet(path: Path, cache_directory: Path) -> Any:
    """Parquet is read by row group, so `datasets` converts it once to Arrow, which is read by row."""
    try:
        from datasets import Dataset
    except ImportError as error:
        raise InputError("Reading parquet needs Hugging Face's datasets: pip install 'fastadv[datasets]'.") from error
    try:
        return Dataset.from_parquet(glob.escape(str(path)), cache_dir=str(cache_directory))
    except Exception as error:  # datasets and pyarrow raise many exception types on corrupt files.
        raise InputError(f"Cannot read {path} as parquet: {summarize_error(error.__cause__ or error)}") from error


def _index_shards(shards_by_split: dict[str, list[Path]], cache_directory: Path) -> dict[str, Records]:
    records_by_split = {}
    for split, split_shards in shards_by_split.items():
        records_by_split[split] = Records()
        for shard in split_shards:
            _append_rows(records_by_split[split], _open_parquet(shard, cache_directory), str(shard), shard.parent)
    return _drop_empty_splits(records_by_split)


def read_parquet_shards(source: Path, shards: list[Path], cache_directory: Path, options: LoadOptions) -> Splits:
    shards_by_split = group_shards(shards)
    used_shards = drop_unused_shards(shards_by_split, options)
    records_by_split = _index_shards(used_shards, cache_directory)
    if records_by_split.keys() == {"train"} and used_shards != shards_by_split:
        # The other splits have no labels, so the test images are in the training shards.
        records_by_split = _index_shards({"train": shards_by_split["train"]}, cache_directory)
    return load_records(source, get_common_directory(shards), merge_lone_train_split(records_by_split), options)
