"""Atomic file writes: a write either completes or leaves the previous file."""

import json
import os
from pathlib import Path
from typing import Any

from fastadv.errors import require


def require_new_file(path: Path) -> None:
    require(not path.exists(), f"{path} exists, and nothing is ever overwritten. Choose another name.")
    require(path.parent.is_dir(), f"The directory {path.parent} does not exist.")


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def to_json(document: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, document: Any) -> None:
    write_atomically(path, (to_json(document, indent=2) + "\n").encode())


def get_cache_directory(name: str) -> Path:
    """Return the path of fastadv's cache `name` in the user's cache directory. It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fastadv" / name
