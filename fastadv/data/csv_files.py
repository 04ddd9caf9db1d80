"""Loads a CSV file of image paths, labels and optional splits."""

import codecs
import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fastadv.console import log_warning
from fastadv.data.dataset import Splits
from fastadv.data.directory_scan import identify_split, normalize_filename
from fastadv.data.fields import LABEL_FIELDS, PATH_FIELDS, find_field, match_fields
from fastadv.data.image_folder import LoadOptions
from fastadv.data.labeled_records import Records, load_records, merge_lone_train_split, sort_records
from fastadv.errors import InputError, require

CSV_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t"
_SPLIT_FIELDS = ("split", "subset", "set", "partition")


class _Row(NamedTuple):
    line_number: int
    path: str
    label: str
    split: str


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text: {error}. Save it as "CSV UTF-8".') from error


def _parse_lines(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that has content."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error


def _parse_table(path: Path) -> Iterator[tuple[int, list[str]]]:
    # Excel names the delimiter on a first line such as "sep=;".
    text = re.sub(r'\A"?sep=."?(?=[\r\n])', "", _read_text(path))

    def count_header_cells(delimiter: str) -> int:
        _, header = next(_parse_lines(text, delimiter, path), (0, []))
        return sum(map(bool, header))

    return _parse_lines(text, max(_DELIMITERS, key=count_header_cells), path)


def _find_column(header: list[str], accepted_names: tuple[str, ...], role: str, path: Path) -> int:
    name = find_field(tuple(header), accepted_names, f"{role} column", f"the header row of {path}")
    matches = match_fields(header, accepted_names)
    require(len(matches) == 1, f"{path} has several {role} columns: {', '.join(matches)}. Rename all but one.")
    return header.index(name)


def _parse_split(name: str, location: str) -> str:
    split = identify_split(name, exact=True)
    if split is None:
        raise InputError(f"{location} has the split {name!r}. Use train, val or test.")
    return split


def _read_rows(path: Path) -> Iterator[_Row]:
    lines = _parse_table(path)
    _, header = next(lines, (0, []))
    require(header, f"{path} is empty. It needs a header row such as: path,label,split.")
    path_column = _find_column(header, PATH_FIELDS, "path", path)
    label_column = _find_column(header, LABEL_FIELDS, "label", path)
    split_column = _find_column(header, _SPLIT_FIELDS, "split", path) if match_fields(header, _SPLIT_FIELDS) else None
    source = str(path)
    for line_number, cells in lines:
        location = f"{source}, line {line_number}"
        require(
            not any(cells[len(header) :]),
            f"{location} has more cells than the header. Quote any value that contains the delimiter.",
        )
        cells += [""] * (len(header) - len(cells))
        require(cells[path_column], f"{location} has no path.")
        require(cells[label_column], f"{location} has no label.")
        split = "all" if split_column is None else _parse_split(cells[split_column], location)
        yield _Row(line_number, cells[path_column], normalize_filename(cells[label_column]), split)


def _resolve_path(directory: str, listed_path: str) -> str:
    """A file written on Windows separates directories by backslashes."""
    # pathlib takes several times as long for each row.
    return os.path.normpath(os.path.join(directory, listed_path.replace("\\", "/")))  # noqa: PTH118


def _index_rows_by_file(path: Path) -> dict[str, _Row]:
    directory = str(path.parent)
    rows: dict[str, _Row] = {}
    repeat_count = 0
    for row in _read_rows(path):
        first_row = rows.setdefault(_resolve_path(directory, row.path), row)
        if first_row is not row:
            require(
                (first_row.label, first_row.split) == (row.label, row.split),
                f"{path} lists {row.path} on lines {first_row.line_number} and {row.line_number}, "
                "with different labels or splits. Keep one.",
            )
            repeat_count += 1
    if repeat_count:
        log_warning(f"Ignoring {repeat_count:,} row(s) of {path} that repeat an earlier one.")
    return rows


def _require_some_file(image_paths: Sequence[str], path: Path) -> None:
    if image_paths and not any(map(os.path.exists, image_paths)):
        raise InputError(
            f"None of the files in {path} exists, such as {image_paths[0]}. "
            "Relative paths start at the CSV file's directory."
        )


def read_csv(path: Path, options: LoadOptions) -> Splits:
    rows = _index_rows_by_file(path)
    _require_some_file(list(rows), path)
    records_by_split: dict[str, Records] = {}
    for image_path, row in rows.items():
        records = records_by_split.setdefault(row.split, Records())
        records.paths.append(image_path)
        records.labels.append(row.label)
    sorted_records = {
        split: sort_records(records, list(map(str, records.paths))) for split, records in records_by_split.items()
    }
    return load_records(path, path.parent, merge_lone_train_split(sorted_records), options)
