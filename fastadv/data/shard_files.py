"""Finds the parquet or tar shards that a file, a directory or a glob names, and the split of each."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from fastadv.console import log_info
from fastadv.data.directory_scan import IMAGE_SUFFIXES, identify_split
from fastadv.data.image_folder import LoadOptions
from fastadv.errors import require

SHARD_SUFFIXES = (".parquet", ".tar")
COMPRESSED_SHARD_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MIN_CLASS_DIRECTORIES = 2


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def _is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES) and not name.startswith(".")


def _find_in_directory(directory: Path) -> list[Path]:
    """An image directory has no shards, even if the archive that it was extracted from lies in it."""
    shards: list[Path] = []
    class_directory_count = 0
    for parent, directory_names, file_names in directory.walk():
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        class_directory_count += any(name.lower().endswith(IMAGE_SUFFIXES) for name in file_names)
        if class_directory_count >= _MIN_CLASS_DIRECTORIES:
            return []
        shards += [parent / name for name in file_names if _is_shard(name)]
    return shards


def find_shards(path: Path) -> list[Path]:
    """Return an empty list if `path` names none."""
    if path.is_dir():
        return sorted(_find_in_directory(path))
    matches = [path]
    if is_glob(path):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    return sorted(match for match in matches if _is_shard(match.name) and match.is_file())


def get_common_directory(shards: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([shard.parent for shard in shards]))


def _identify_shard_split(shard: Path) -> str | None:
    return identify_split(shard.stem, exact=False) or identify_split(shard.parent.name, exact=True)


def group_shards(shards: Sequence[Path]) -> dict[str, list[Path]]:
    """A shard's split is a word of its name, as in train-00000.parquet, or else the name of its directory."""
    shards_by_split: dict[str, list[Path]] = {}
    for shard in shards:
        shards_by_split.setdefault(_identify_shard_split(shard) or "all", []).append(shard)
    if len(shards_by_split) > 1 and (unassigned := shards_by_split.pop("all", None)):
        log_info(f"Ignoring {len(unassigned):,} file(s) such as {unassigned[0]}: only train, val and test are read.")
    for split, split_shards in shards_by_split.items():
        directories = sorted({str(shard.parent) for shard in split_shards})
        require(
            split == "all" or len(directories) == 1,
            f"Several directories have {split} shards: {', '.join(directories)}. Give one of them as the data.",
        )
    return shards_by_split


def drop_unused_shards(shards_by_split: dict[str, list[Path]], options: LoadOptions) -> dict[str, list[Path]]:
    """An evaluation needs only one training shard, for the default image size."""
    if not options.test_only or "train" not in shards_by_split or len(shards_by_split) == 1:
        return shards_by_split
    return shards_by_split | {"train": shards_by_split["train"][:1]}
