"""The stored format of a run."""

import io
import itertools
import json
import os
import shlex
import time
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tomli_w
import torch
from torch import Tensor, nn

from fastadv.atomic_io import to_json, write_atomically, write_json
from fastadv.console import log_warning
from fastadv.distributed import get_distributed_context
from fastadv.errors import InputError, make_unknown_choice_error, require, summarize_error
from fastadv.methods import METHODS, Method
from fastadv.models.factory import IN_MEMORY, build_model, is_user_code
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.weights import load_weights, read_tensors, save_tensors

FORMAT_VERSION = 1
PICTURE_COUNT = 10
"""Images in each row of pictures."""
WEIGHT_FILES = {"best": "model.safetensors", "last": "last.safetensors"}
_TRAINING_HASHES_FILE = "training_images.npy"


def require_known_format(version: object, path: Path) -> None:
    require(isinstance(version, int), f"{path} has format_version {version!r}, which must be a whole number.")
    require(
        version == FORMAT_VERSION,
        f"{path} has format version {version}, and this fastadv reads version {FORMAT_VERSION}. Upgrade fastadv.",
    )


@contextmanager
def name_damaged_file(path: Path) -> Iterator[None]:
    """Convert an error in parsing `path` to an InputError that names the file."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, EOFError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {summarize_error(error)}).") from error


def read_json(path: Path) -> Any:
    with name_damaged_file(path):
        return json.loads(path.read_bytes())


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from error
    require_known_format(config.pop("format_version", FORMAT_VERSION), path)
    return config


def require_explicit_model(recorded: str, model: object, origin: Path) -> None:
    """Files can come from anyone, so a name inside one never causes an import."""
    if model is not None or not is_user_code(recorded):
        return
    if recorded == IN_MEMORY:
        raise InputError(f"{origin} was trained on a module that was passed as an object. Pass model=... again.")
    raise InputError(
        f"{origin} specifies model={recorded!r}, which imports user code. "
        f"Pass --model {shlex.quote(recorded)} (in Python, model=...) if you trust that code."
    )


def _is_stub_file(path: Path) -> bool:
    """Return whether `path` is a file without results, which a kill during `Run.create` can leave."""
    return path.name in (".lock", ".config.toml.partial") or (path.name == "metrics.jsonl" and not path.stat().st_size)


def require_empty_directory(directory: Path) -> None:
    if not directory.exists() or (directory.is_dir() and all(map(_is_stub_file, directory.iterdir()))):
        return
    message = f"{directory} exists and is not an empty directory. Choose another --out."
    if Run(directory).config_path.is_file():
        message += f" To continue that run: {Run(directory).resume_command}"
    raise InputError(message)


def _make_default_directory(name: str) -> Path:
    parent = Path("runs")
    require(parent.is_dir() or not parent.exists(), "'runs' is a file, so the run cannot go there. Give --out.")
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    directory = parent / stem
    for attempt in itertools.count(2):
        try:
            directory.mkdir(parents=True)
            break
        except FileExistsError:
            directory = parent / f"{stem}-{attempt}"
    return directory


def _encode_config(config: Mapping[str, Any]) -> bytes:
    try:
        return tomli_w.dumps({"format_version": FORMAT_VERSION, **config}).encode()
    except UnicodeEncodeError as error:
        line = error.object[: error.start].rpartition("\n")[2]
        raise InputError(
            f"A path is not valid UTF-8, so config.toml cannot record it ({line}...). Rename it."
        ) from None


@dataclass(frozen=True)
class Run:
    """A run directory. `fastadv.train` returns one."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        directory = Path(path).expanduser()
        require((directory / "config.toml").is_file(), f"{directory} is not a run directory: it has no config.toml.")
        return cls(directory)

    @classmethod
    def create(cls, output_directory: Path | None, name: str, config: Mapping[str, Any]) -> "Run":
        content = _encode_config(config)
        run = cls(output_directory or _make_default_directory(name))
        require_empty_directory(run.path)
        run.path.mkdir(parents=True, exist_ok=True)
        # Of two processes that both found the directory empty, the second finds the first one's config.
        with filelock.FileLock(run.path / ".lock"):
            require_empty_directory(run.path)
            write_atomically(run.config_path, content)
        return run

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_atomically(self.config_path, _encode_config(config))

    def discard_if_unstarted(self) -> None:
        """Delete config.toml if the directory holds no result, so that `--out` can be used again."""
        if all(path == self.config_path or _is_stub_file(path) for path in self.path.iterdir()):
            self.config_path.unlink()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """The operating system releases the lock when the process dies, however it dies."""
        lock = filelock.FileLock(self.path / ".lock")

        def try_acquire() -> None:
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise InputError(f"Another process is training in {self.path}. Stop it first.") from None

        get_distributed_context().run_on_primary(try_acquire)
        try:
            yield
        finally:
            lock.release()

    def require_resumable(self) -> None:
        has_weights = any((self.path / filename).exists() for filename in WEIGHT_FILES.values())
        require(
            self.checkpoint_path.exists() or not has_weights,
            f"{self.path} has trained weights, but neither summary.json nor a checkpoint. Resuming would overwrite "
            "the weights. Restore summary.json; `fastadv eval` and `fastadv export` work without it.",
        )

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.config_path)

    @property
    def needs_model(self) -> bool:
        return is_user_code(self.config.get("model", IN_MEMORY))

    @property
    def resume_command(self) -> str:
        return f"fastadv resume {shlex.quote(str(self.path))}"

    @property
    def config_path(self) -> Path:
        return self.path / "config.toml"

    @property
    def summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def test_files_path(self) -> Path:
        return self.path / "test_files.json"

    @property
    def test_files(self) -> list[str]:
        """The test images of an image directory that had no splits of its own."""
        return read_json(self.test_files_path) if self.test_files_path.exists() else []

    @property
    def training_image_hashes(self) -> np.ndarray | None:
        """None for a run that recorded none."""
        path = self.path / _TRAINING_HASHES_FILE
        if not path.exists():
            return None
        with name_damaged_file(path):
            return np.load(path)

    def save_pictures(self, step: int, stage: str, pictures: Mapping[str, Tensor]) -> None:
        (self.path / "stages").mkdir(exist_ok=True)
        save_tensors(self.path / "stages" / f"{step:09}.safetensors", pictures, {"stage": stage})

    @property
    def pictures(self) -> dict[str, dict[str, Tensor]]:
        """The method's `pictures` at the end of each stage."""
        stages = (read_tensors(path) for path in sorted(self.path.glob("stages/*.safetensors")))
        return {metadata["stage"]: tensors for tensors, metadata in stages}

    @property
    def summary(self) -> dict[str, Any]:
        if not self.summary_path.is_file():
            self.require_resumable()
            raise InputError(f"{self.path} has not finished. Run: {self.resume_command}")
        return read_json(self.summary_path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        # What follows the last newline is empty, or a line that a kill truncated.
        with name_damaged_file(self.metrics_path):
            *lines, remainder = self.metrics_path.read_text().split("\n")
            if remainder and self.summary_path.exists():
                raise EOFError("the last line of a finished run is incomplete")
            return [json.loads(line) for line in lines]

    def initialize_files(self, test_files: Sequence[str], training_image_hashes: np.ndarray) -> None:
        self.metrics_path.write_bytes(b"")
        buffer = io.BytesIO()
        np.save(buffer, training_image_hashes)
        write_atomically(self.path / _TRAINING_HASHES_FILE, buffer.getvalue())
        if test_files:
            write_json(self.test_files_path, test_files)

    def sync_metrics(self) -> int:
        """Flush metrics.jsonl to disk and return its length in bytes."""
        with self.metrics_path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def truncate_metrics(self, byte_count: int) -> None:
        os.truncate(self.metrics_path, min(byte_count, self.sync_metrics()))

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        with self.metrics_path.open("a") as file:
            file.write(to_json(record) + "\n")

    def save_weights(self, checkpoint: str, state: Mapping[str, Tensor], model: NormalizedModel, step: int) -> None:
        metadata = {"format_version": FORMAT_VERSION, "step": step, "shape": model.shape, "classes": model.classes}
        metadata["network_shape"] = model.network_shape
        metadata["white_level"] = model.white_level
        save_tensors(self.path / WEIGHT_FILES[checkpoint], state, metadata | model.preprocessing)

    def load(self, model: str | nn.Module | None = None, checkpoint: str = "best") -> NormalizedModel:
        if checkpoint not in WEIGHT_FILES:
            raise make_unknown_choice_error("checkpoint", checkpoint, WEIGHT_FILES)
        recorded = self.config.get("model", IN_MEMORY)
        path = self.path / WEIGHT_FILES[checkpoint]
        require_explicit_model(recorded, model, self.path)
        require(path.is_file(), f"{self.path} has no {path.name}: the run failed or is unfinished.")
        state, metadata = read_tensors(path)
        require_known_format(metadata.get("format_version"), path)
        if not self.summary_path.exists() and self.checkpoint_path.exists():
            log_warning(f"{self.path} has not finished. These are its weights from step {metadata['step']}.")
        shape = tuple(metadata["shape"])
        classes = metadata["classes"]
        if isinstance(model, NormalizedModel):
            model = model.network
        network_shape = tuple(metadata.get("network_shape", shape))
        network = build_model(recorded if model is None else model, network_shape, len(classes))
        device = next(network.parameters()).device
        network = METHODS.get(self.config.get("method", ""), Method).adapt(
            network, torch.zeros(2, *network_shape, device=device)
        )
        load_weights(network, state, path)
        loaded = NormalizedModel(network, shape, classes, metadata["mean"], metadata["std"], network_shape)
        loaded.white_level = metadata.get("white_level", loaded.white_level)
        loaded.test_files = self.test_files
        loaded.training_image_hashes = self.training_image_hashes
        return loaded.to(device).eval()
