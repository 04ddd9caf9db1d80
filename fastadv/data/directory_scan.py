"""Finds the splits, classes and image files in a directory."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fastadv.console import log_info
from fastadv.data.decoding import open_image
from fastadv.data.embedded_files import ImagePath
from fastadv.errors import require

Listing = dict[str, list[ImagePath]]
"""Maps each class name to its file paths."""

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_IGNORED_NAMES = ("__MACOSX", "@eaDir")
IMAGE_SUFFIXES = tuple(
    "." + suffix for suffix in "jpg jpeg jpe jfif png gif bmp tif tiff webp ppm pgm pbm jp2 avif heic heif jxl".split()
)


def normalize_filename(name: str) -> str:
    """Normalize to Unicode NFC, since macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _IGNORED_NAMES]
    return sorted(visible, key=lambda entry: normalize_filename(entry.name))


def _is_image(entry: os.DirEntry[str]) -> bool:
    """A file with an image suffix always counts, so that a corrupt one is reported instead of ignored."""
    if not entry.is_file():
        return entry.is_symlink() and not entry.is_dir() and entry.name.lower().endswith(IMAGE_SUFFIXES)
    if entry.name.lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        open_image(entry.path).close()
    except Exception:  # Notes, label files and thumbnail caches raise many exception types.
        return False
    return True


def walk_images(directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real_path := os.path.realpath(directory)) not in ancestors:
        for entry in _list_entries(directory):
            if entry.is_dir():
                yield from walk_images(entry.path, ancestors | {real_path})
            elif _is_image(entry):
                yield entry.path


def _scan_classes(directory: str | Path) -> Listing:
    listing: Listing = {}
    unlabeled_count = 0
    for entry in _list_entries(directory):
        if not entry.is_dir():
            unlabeled_count += _is_image(entry)
        elif files := list(walk_images(entry.path)):
            listing.setdefault(normalize_filename(entry.name), []).extend(files)
    if unlabeled_count:
        log_info(f"Ignoring {unlabeled_count:,} image(s) directly in {directory}, which have no class directory.")
    return listing


def _list_directories(directory: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _list_entries(directory) if entry.is_dir()]


def identify_split(name: str, *, exact: bool) -> str | None:
    """Unless `exact`, the split's name may be one word of `name`, as in training_set, seg_test or val2017."""
    words = [name] if exact else re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = {word.lower() if exact else re.sub(r"(set|data|dataset)$", "", word.lower()) for word in words}
    splits = [split for split, split_names in _SPLIT_NAMES.items() if stems.intersection(split_names)]
    return splits[0] if len(splits) == 1 else None


def _find_split_directories(root: Path) -> dict[str, Path]:
    # `train` with only images in it is a class name, and `test` with only images has no labels.
    names = [entry.name for entry in _list_directories(root)]
    names = [name for name in names if identify_split(name, exact=False) and _list_directories(root / name)]
    exact_names = [name for name in names if identify_split(name, exact=True)]
    # A single inexact name, such as test_tube, is a class.
    if exact_names or len({identify_split(name, exact=False) for name in names}) < 2:
        names = exact_names
    directories = {}
    for split in _SPLIT_NAMES:
        matches = [name for name in names if identify_split(name, exact=False) == split]
        require(len(matches) < 2, f"{root} has {' and '.join(matches)}, which mean the same split. Keep one.")
        if matches:
            directories[split] = root / matches[0]
    return directories


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend through single directories that contain only directories, as extracting an archive creates."""
    children = _list_directories(directory)
    if len(children) != 1 or children[0].is_symlink() or identify_split(children[0].name, exact=True):
        return directory
    entries = _list_entries(children[0].path)
    if not any(entry.is_dir() for entry in entries) or any(map(_is_image, entries)):
        return directory
    inner_directory = _skip_wrapper_directories(Path(children[0].path))
    return inner_directory if len(_list_directories(inner_directory)) > 1 else directory


def scan_directory(root: Path) -> tuple[Path, dict[str, Listing]]:
    """Return the data root and its splits. Unsplit class directories, even inside `train`, have the key `all`."""
    root = _skip_wrapper_directories(root)
    listings = {}
    class_roots = {}
    ignored_names = [entry.name for entry in _list_directories(root)]
    for split, directory in _find_split_directories(root).items():
        is_nested = [entry.name for entry in _list_directories(directory)] == [directory.name]
        class_roots[split] = directory / directory.name if is_nested else directory
        if listing := _scan_classes(class_roots[split]):
            listings[split] = listing
            ignored_names.remove(directory.name)
    if listings and ignored_names:
        log_info(f"Ignoring {', '.join(ignored_names)} in {root}: only train, val and test with classes are read.")
    if set(listings) == {"train"}:
        return class_roots["train"], {"all": listings["train"]}
    if listings:
        return root, listings
    listing = _scan_classes(root)
    remedy = "Put each class's images in a separate directory, as in train/cats/1.jpg or cats/1.jpg."
    require(listing, f"{root} has no class directories with images. {remedy}")
    implied_splits = {identify_split(name, exact=len(listing) == 1) for name in listing}
    are_splits = None not in implied_splits and len(implied_splits) == len(listing)
    require(not are_splits, f"The splits in {root} ({', '.join(listing)}) have no class directories. {remedy}")
    return root, {"all": listing}
