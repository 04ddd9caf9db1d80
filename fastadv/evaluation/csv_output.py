"""Writes CSV files in which user-supplied text stays text when a spreadsheet opens them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastadv.atomic_io import require_new_file
from fastadv.console import log_warning
from fastadv.errors import InputError

Cell = str | int | float | None

_UNENCODABLE_PATTERN = re.compile("[\0\ud800-\udfff]")
_ESCAPED_BYTES = range(0xDC80, 0xDD00)
"""The code points with which Python represents the undecodable bytes of a file name."""
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_undecodable(text: str) -> str:
    r"""Return `text` with each undecodable byte, and NUL, written as in `\xe9`, so that it can be encoded as UTF-8."""

    def escape_character(match: re.Match[str]) -> str:
        code_point = ord(match[0])
        if code_point in _ESCAPED_BYTES:
            return f"\\x{code_point & 0xFF:02x}"
        return match[0].encode("unicode_escape").decode()

    return _UNENCODABLE_PATTERN.sub(escape_character, text)


def _escape_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = escape_undecodable(cell)
    # Spreadsheets can skip leading whitespace, and accept the full-width forms of the prefixes.
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(_FORMULA_PREFIXES)
    # A leading apostrophe is escaped too, so that removing one always restores the text.
    return f"'{text}" if is_formula or text.startswith("'") else text


def require_creatable_file(path: Path, flag: str) -> None:
    """Create and delete `path`, since permissions alone do not show a read-only mount or an invalid name."""
    try:
        require_new_file(path)
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        raise InputError(f"{flag}: cannot create {path}: {error.strerror}. Choose another path.") from None
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def _write_new_file(path: Path, content: bytes) -> Path:
    destination = path
    for suffix_number in itertools.count(2):
        try:
            file = destination.open("xb")
            break
        except FileExistsError:
            destination = path.with_stem(f"{path.stem}-{suffix_number}")
    try:
        with file:
            file.write(content)
    except BaseException:
        destination.unlink()
        raise
    return destination


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Path:
    """Return the path of the new file: `path`, or a numbered variant if `path` exists by now."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(columns)
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(map(_escape_cell, row) for row in rows)
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte order mark. ASCII needs none, and some parsers keep it in the first name.
    destination = _write_new_file(path, text.encode("ascii" if text.isascii() else "utf-8-sig"))
    if destination != path:
        log_warning(f"{path} exists, so the results are in {destination}.")
    return destination
