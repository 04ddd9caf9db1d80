"""Reading and writing weight files. Nothing is ever unpickled unsafely."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fastadv.atomic_io import write_atomically
from fastadv.console import log_info
from fastadv.errors import InputError, require, summarize_error

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_TRAINING_ONLY_KEY = re.compile(r"(^|[._])(loss|criterion|metrics?|n_averaged)([._]|$)")
"""Entries that a training wrapper stores beside the model, and that do not affect its output."""


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write a safetensors file atomically, with each value of `metadata` encoded as JSON."""
    # safetensors rejects tensors that share memory, such as tied weights.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(copies, {key: json.dumps(value) for key, value in metadata.items()}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a file that `save_tensors` wrote. The tensors are copies, so the file is not left memory-mapped."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
            return {name: file.get_tensor(name).clone() for name in file.keys()}, metadata  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged or is not a fastadv file: {summarize_error(error)}") from error


def _strip_wrapper_prefixes(name: str) -> str:
    while name.startswith(_WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name.replace("._orig_mod.", ".")


def _remove_common_prefix(
    state: Mapping[str, Tensor], required_names: Sequence[str], origin: object
) -> Mapping[str, Tensor]:
    """If `state` belongs to a wrapper that holds the network as an attribute, return the network's entries."""
    if not required_names or all(name in state for name in required_names):
        return state
    first_name = required_names[0]
    candidates = [name.removesuffix(first_name) for name in state if name.endswith(f".{first_name}")]
    prefixes = [prefix for prefix in candidates if all(prefix + name in state for name in required_names)]
    if not prefixes:
        return state
    keys = [prefix.removesuffix(".") for prefix in prefixes]
    require(len(keys) == 1, f"{origin} holds several state dicts: {', '.join(keys)}. Select one with --weights-key.")
    prefix = prefixes[0]
    # Dropping a wrapper's normalization layer unnoticed would give a wrong accuracy.
    other_names = [name for name in state if not name.startswith(prefix) and not _TRAINING_ONLY_KEY.search(name)]
    require(
        not other_names,
        f"{origin} holds the model under {keys[0]!r}, and also {', '.join(other_names[:5])}. To load the model alone, "
        f"give --weights-key {keys[0]}, with --mean and --std if those entries normalize its input.",
    )
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _match_names(expected: Mapping[str, Tensor], state: Mapping[str, Tensor], origin: object) -> dict[str, Tensor]:
    """Return `state` with the names that `expected` uses, and without a training wrapper's own entries."""
    names_by_bare_name = {_strip_wrapper_prefixes(name): name for name in expected}
    required_names = [name for name in names_by_bare_name if not name.endswith("num_batches_tracked")]
    state = {_strip_wrapper_prefixes(name): tensor for name, tensor in state.items()}
    state = _remove_common_prefix(state, required_names, origin)
    return {
        names_by_bare_name.get(name, name): tensor
        for name, tensor in state.items()
        if name in names_by_bare_name or not _TRAINING_ONLY_KEY.search(name)
    }


def _list_resized_names(expected: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> list[str]:
    return [
        name
        for name, tensor in expected.items()
        if name in state
        and isinstance(tensor, Tensor)
        and not nn.parameter.is_lazy(tensor)
        and state[name].shape != tensor.shape
    ]


def _find_resized_head(expected: Mapping[str, Tensor], state: Mapping[str, Tensor], class_count: int) -> list[str]:
    """Return the entries whose shapes differ, if all have one row per class and differ only in their row count.

    A resized hidden layer does not qualify, since it also changes the column count of the next layer.
    """
    names = _list_resized_names(expected, state)
    row_counts = {(class_count,), (1,)} if class_count == 2 else {(class_count,)}
    is_head = all(
        expected[name].shape[:1] in row_counts
        and state[name].dim()
        and state[name].shape[1:] == expected[name].shape[1:]
        for name in names
    )
    return names if is_head else []


def infer_head_size(network: nn.Module, state: Mapping[str, Tensor], origin: object, class_count: int) -> int:
    """Return the output count of the head in `state`. `network` was built for `class_count` classes."""
    expected = network.state_dict()
    state = _match_names(expected, state, origin)
    head_names = _find_resized_head(expected, state, class_count)
    return len(state[head_names[0]]) if head_names else class_count


def load_weights(
    network: nn.Module, state: Mapping[str, Tensor], origin: object, *, new_head_size: int | None = None
) -> None:
    """Load every weight or none. `origin` names the source of `state` in error messages.

    With `new_head_size`, the class count of `network`, it keeps its own head if the one in `state` has another size.
    """
    expected = network.state_dict()
    state = _match_names(expected, state, origin)
    head_names = _find_resized_head(expected, state, new_head_size) if new_head_size else []
    old_head_size = len(state[head_names[0]]) if head_names else None
    state |= {name: expected[name] for name in head_names}
    mismatches = {
        "missing": [name for name in expected if name not in state and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in state if name not in expected],
        "of another shape": [
            f"{name} {tuple(state[name].shape)}, not {tuple(expected[name].shape)}"
            for name in _list_resized_names(expected, state)
        ],
    }
    description = "; ".join(
        f"{len(names)} {category} (first: {names[0]})" for category, names in mismatches.items() if names
    )
    require(
        not description,
        f"The weights in {origin} do not fit this model: {description}. Check --model and the class count.",
    )
    network.load_state_dict(state, strict=False)
    if head_names:
        log_info(
            f"The head in {origin} has {old_head_size:,} outputs, and the data has {new_head_size:,} classes. "
            f"Newly initialized: {', '.join(head_names)}."
        )


def hash_weights(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
