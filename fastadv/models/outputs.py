"""Finds the logits in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastadv.errors import InputError, require
from fastadv.instrumentation.call_graph import iterate_tensors

_LOGIT_NAMES = ("logits", "logit")


def _to_matrix(tensor: Tensor, batch_size: int) -> Tensor | None:
    """Return `tensor` with one row per image, if only axes of size 1 have to be added or removed."""
    if tensor.dim() >= 2:
        if tensor.shape[0] != batch_size or sum(size != 1 for size in tensor.shape[1:]) > 1:
            return None
    elif batch_size != 1 and tensor.numel() != batch_size:
        return None
    if not tensor.is_floating_point():
        return None
    return tensor if tensor.dim() == 2 else tensor.reshape(batch_size, -1)


def list_logit_candidates(output: Any, batch_size: int) -> list[Tensor]:
    """Return the tensors in `output` that could be logits, in order, each with one row per image."""
    for name in _LOGIT_NAMES:
        named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(named, Tensor):
            output = named
            break
    if isinstance(output, Mapping):
        output = dict(output)
    matrices = (_to_matrix(tensor, batch_size) for tensor in iterate_tensors(output))
    return [matrix for matrix in matrices if matrix is not None]


def extract_logits(output: Any, batch_size: int, width: int | None) -> Tensor:
    """Return the first candidate with `width` columns. `width` is None if the trial passes failed."""
    # The common case reads one attribute, since every tensor method passes through the active interceptors.
    if isinstance(output, Tensor) and output.shape == (batch_size, width):
        return output
    candidates = list_logit_candidates(output, batch_size)
    if width is None and candidates:
        require(
            len(candidates) == 1 and candidates[0].shape[1] > 1,
            "Cannot identify the model's logits, because it fails on images that require a gradient or that are on "
            "the device of its weights. Make it return a single tensor with one logit for each class.",
        )
    for candidate in candidates:
        if width is None or candidate.shape[1] == width:
            return candidate
    description = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise InputError(
        f"The model returns {description} for {batch_size} images. It must return a float tensor of logits with one "
        "row per image: alone, in a tuple or dict, or as the attribute `logits`."
    )


def _is_computed_from(tensor: Tensor, source: Tensor) -> bool:
    pending: list[Any] = [tensor.grad_fn]
    visited = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return source.grad_fn in visited


def select_logit_width(candidates: list[Tensor], class_count: int | None) -> int:
    """Distinguish the logits from features that a model returns with them, by `class_count` or else by data flow."""
    widths = {candidate.shape[1] for candidate in candidates}
    if class_count in widths:
        return class_count
    final_widths = {
        source.shape[1]
        for source in candidates
        if not any(other.shape != source.shape and _is_computed_from(other, source) for other in candidates)
    }
    require(
        len(final_widths) == 1,
        f"The model returns tensors with {sorted(widths)} columns, and any of them could be the logits. "
        "Return the logits alone, or in a dict under the key 'logits'.",
    )
    return final_widths.pop()
