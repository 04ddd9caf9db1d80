"""Finds the image and the label among the columns of a table or the keys of a dict."""

import functools
import re
from collections.abc import Iterable, Sequence

from fastadv.errors import require

IMAGE_FIELDS = ("pixel_values", "image", "images", "img", "jpg", "jpeg", "png", "webp", "input", "inputs", "x")
PATH_FIELDS = ("path", "image_path", "img_path", "file_path", "file", "file_name", "image_file", "image_name", "image")
LABEL_FIELDS = ("label", "labels", "fine_label", "target", "targets", "cls", "class", "class_name", "category", "y")


def _normalize_field(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name).casefold())


def match_fields(names: Iterable[str], accepted_names: Sequence[str]) -> list[str]:
    """Return the `names` that are accepted, regardless of case and separators, in the order of `accepted_names`."""
    ranks = {_normalize_field(name): rank for rank, name in enumerate(accepted_names)}
    matches = [name for name in names if _normalize_field(name) in ranks]
    return sorted(matches, key=lambda name: ranks[_normalize_field(name)])


@functools.lru_cache(64)
def find_field(names: tuple[str, ...], accepted_names: tuple[str, ...], role: str, source: str) -> str:
    """Return the first match. `role` and `source` describe the field and its container in the error message."""
    matches = match_fields(names, accepted_names)
    require(
        matches,
        f"Cannot find the {role} among the fields of {source}: {', '.join(map(str, names))}. "
        f"Name it one of: {', '.join(accepted_names)}.",
    )
    return matches[0]
