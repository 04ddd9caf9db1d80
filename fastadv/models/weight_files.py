"""Reads the file given as `--weights`: a state dict or a training checkpoint, from fastadv or any other program."""

import json
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from fastadv.errors import InputError, require, summarize_error
from fastadv.types import Shape

StateDict = Mapping[str, Tensor]
_LEGACY_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_METADATA_KEYS = ("format_version", "shape", "classes", "mean", "std")


@dataclass(frozen=True)
class WeightsMetadata:
    """What fastadv stores with a run's weights."""

    shape: Shape
    network_shape: Shape
    classes: list[str]
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Weights:
    state_dict: StateDict
    metadata: WeightsMetadata | None
    """None unless fastadv wrote the file."""


class _ObjectStub:
    """Is unpickled in place of any class or function that torch does not allow, so that its code never runs."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _DictStub:
    """The stub for a dict subclass. torch's unpickler sets items only on built-in dict types."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def _is_legacy_file(path: Path) -> bool:
    with path.open("rb") as file:
        return _LEGACY_MAGIC_NUMBER in file.read(32)


def _load_torch_file(path: Path) -> Any:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stubs: list[Any] = [(_DictStub if name.lower().endswith("dict") else _ObjectStub, name) for name in names]
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        if not isinstance(error, OSError) and _is_legacy_file(path):
            raise InputError(
                f"{path} is in the legacy format of torch before 1.6, which cannot be read without running its code. "
                "If you trust the file, convert it: torch.save(torch.load(FILE, weights_only=False), NEW_FILE)."
            ) from error
        raise InputError(
            f"Cannot read {path} as plain tensors, and nothing else is unpickled. Save `model.state_dict()` with "
            f"torch.save or as .safetensors. ({type(error).__name__})"
        ) from error


def _parse_metadata(encoded: Mapping[str, str]) -> WeightsMetadata | None:
    if not all(key in encoded for key in _METADATA_KEYS):
        return None
    return WeightsMetadata(
        shape=tuple(json.loads(encoded["shape"])),
        network_shape=tuple(json.loads(encoded.get("network_shape", encoded["shape"]))),
        classes=json.loads(encoded["classes"]),
        mean=tuple(json.loads(encoded["mean"])),
        std=tuple(json.loads(encoded["std"])),
    )


def _load_safetensors_file(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "pt") as file:
            state_dict = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return Weights(state_dict, _parse_metadata(file.metadata() or {}))
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged or is not a safetensors file: {summarize_error(error)}") from error


def _is_state_dict(mapping: Mapping[str, Any]) -> bool:
    values = [value for name, value in mapping.items() if not name.endswith("_extra_state")]
    if not all(isinstance(value, Tensor) for value in values):
        return False
    # This excludes dicts of scalar metrics and of RNG states.
    return any(value.is_floating_point() and value.dim() > 0 for value in values)


def _find_state_dicts(value: Any, key_path: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    """Yield each state dict with its dotted key. An optimizer's state has integer keys, and so is skipped."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return
    if _is_state_dict(value):
        yield ".".join(key_path), value
        return
    for name, item in value.items():
        yield from _find_state_dicts(item, (*key_path, name))


def _select_state_dict(content: Any, key: str | None, path: Path) -> StateDict:
    state_dicts = dict(_find_state_dicts(content))
    require(state_dicts, f"{path} holds no state dict, and nothing else is unpickled. Save `model.state_dict()`.")
    if key is None:
        require(
            len(state_dicts) == 1,
            f"{path} holds several state dicts: {', '.join(state_dicts)}. Select one with --weights-key.",
        )
        return next(iter(state_dicts.values()))
    if key in state_dicts:
        return state_dicts[key]
    prefix = f"{key}."
    if not any(name.startswith(prefix) for state_dict in state_dicts.values() for name in state_dict):
        # Error messages show keys without the prefix that DataParallel adds.
        prefix = f"module.{prefix}"
    matches = [
        {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        for state_dict in state_dicts.values()
        if any(name.startswith(prefix) for name in state_dict)
    ]
    choices = list(state_dicts)
    if len(state_dicts) == 1:
        choices += [name.partition(".")[0] for name in state_dicts[choices[0]] if "." in name]
    listing = ", ".join(list(dict.fromkeys(filter(None, choices)))[:20])
    require(len(matches) == 1, f"--weights-key {key} does not identify one state dict in {path}. It has: {listing}.")
    return matches[0]


def read_weights(path: Path, key: str | None = None) -> Weights:
    """`key` is the dotted key of a nested state dict, or the prefix of a submodule's entries in a state dict."""
    require(path.is_file(), f"The weights file {path} does not exist.")
    if path.suffix == ".safetensors":
        weights = _load_safetensors_file(path)
        return Weights(_select_state_dict(weights.state_dict, key, path), weights.metadata)
    return Weights(_select_state_dict(_load_torch_file(path), key, path), None)


def _format_values(values: Sequence[float]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def _resolve_statistic(
    flag: str, requested: Sequence[float] | None, stored: tuple[float, ...] | None
) -> tuple[float, ...] | None:
    if not requested:
        return stored
    if stored is None:
        require(
            max(requested) <= 1,
            f"{flag} {_format_values(requested)} is on the 0..255 scale, but pixels are in [0, 1]. "
            f"Divide it by 255: {flag} {_format_values([value / 255 for value in requested])}.",
        )
        return tuple(requested)
    # A single value applies to every channel.
    is_broadcastable = len(requested) == len(stored) or 1 in (len(requested), len(stored))
    require(
        is_broadcastable and torch.allclose(torch.tensor(requested).double(), torch.tensor(stored).double(), atol=1e-4),
        f"The weights were trained with {flag} {_format_values(stored)}, not {_format_values(requested)}. Omit {flag}.",
    )
    return stored


def resolve_normalization(
    mean: Sequence[float] | None, std: Sequence[float] | None, metadata: WeightsMetadata | None
) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    """Return the mean and std to normalize with, given the user's options and the metadata of `--weights`."""
    return (
        _resolve_statistic("--mean", mean, metadata.mean if metadata else None),
        _resolve_statistic("--std", std, metadata.std if metadata else None),
    )
