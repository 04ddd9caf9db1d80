"""Converts model names, which can hold any character, to figure labels and file names."""

import functools
import re

from matplotlib import font_manager

from fastadv.evaluation.csv_output import escape_undecodable

_MAX_NAME_LENGTH = 40


def _shorten_name(name: str) -> str:
    """Keep both ends, since names often differ only in a suffix."""
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    half_length = _MAX_NAME_LENGTH // 2
    return f"{name[: half_length - 1]}\N{HORIZONTAL ELLIPSIS}{name[-half_length:]}"


@functools.cache
def _has_glyph(character: str) -> bool:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return bool(font.get_char_index(ord(character)))


def format_label(name: str, number: int | None = None) -> str:
    """Return text that Matplotlib draws literally. A character that its font lacks is written as a Python escape."""
    characters = [
        character if _has_glyph(character) else character.encode("unicode_escape").decode()
        for character in escape_undecodable(name)
    ]
    label = _shorten_name("".join(characters)).replace("$", r"\$")
    return label if number is None else f"{number}: {label}"


def format_file_prefix(name: str, number: int) -> str:
    """`number` keeps the prefixes of similar names distinct."""
    slug = re.sub(r"\W+", "-", _shorten_name(name)).strip("-")
    return f"run{number}-{slug}".rstrip("-")
