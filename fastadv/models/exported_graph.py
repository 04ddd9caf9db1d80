"""What the readers of .onnx and .pt2 files share: the input signature, the batch limits and fastadv's metadata."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.device import disable_tf32
from fastadv.errors import InputError, require, summarize_error
from fastadv.instrumentation.module_state import get_module_device
from fastadv.models.outputs import list_logit_candidates
from fastadv.models.published import ExportMetadata
from fastadv.types import Shape

METADATA_KEYS = ("classes", "eps", "norm")
_CHANNEL_COUNTS = (1, 2, 3, 4)
_REBATCHING_IMAGE_COUNT = 5
_REBATCHING_TOLERANCE = 1e-5
"""Relative to the largest output."""


@dataclass(frozen=True, kw_only=True)
class InputSignature:
    shape: Shape
    is_channels_last: bool
    """Whether the graph takes NHWC, as those from Keras do."""
    dtype: torch.dtype
    min_batch_size: int
    max_batch_size: int | None

    def split_batch(self, images: Tensor) -> list[Tensor]:
        """Return the graph's inputs. Only the last one is padded."""
        if self.is_channels_last:
            images = images.permute(0, 2, 3, 1)
        images = images.to(self.dtype).contiguous()
        chunks = list(images.split(self.max_batch_size)) if self.max_batch_size else [images]
        if (padding_count := self.min_batch_size - len(chunks[-1])) > 0:
            chunks[-1] = torch.cat([chunks[-1], images[:1].expand(padding_count, -1, -1, -1)])
        return chunks

    def run_graph(self, graph: Callable[[Tensor], Any], images: Tensor) -> list[Tensor]:
        """Return each output of `graph` that could be the logits, for a float32 NCHW batch of any size."""
        outputs = [list_logit_candidates(graph(chunk), len(chunk)) for chunk in self.split_batch(images)]
        return [torch.cat(parts)[: len(images)].float() for parts in zip(*outputs, strict=True)]


def resolve_image_shape(
    dimensions: Sequence[int | None], size: tuple[int, int] | None, path: Path
) -> tuple[Shape, bool]:
    """Return the CHW shape, and whether the input is NHWC. `dimensions` has None for each dynamic axis."""
    require(
        len(dimensions) == 4, f"{path} takes a tensor with {len(dimensions)} axes. It must take NCHW or NHWC images."
    )
    _, channels, height, width = dimensions
    is_channels_last = channels not in _CHANNEL_COUNTS and width in _CHANNEL_COUNTS
    if is_channels_last:
        _, height, width, channels = dimensions
    if size is None:
        if height is None or width is None:
            raise InputError(f"{path} takes images of any size. Give the size that it was trained on as --image-size.")
        size = (height, width)
    require(
        height in (None, size[0]) and width in (None, size[1]),
        f"{path} takes only images of {height or 'any'}x{width or 'any'} pixels. Omit or change --image-size.",
    )
    return (channels or 3, *size), is_channels_last


def parse_export_metadata(encoded: Mapping[str, str], path: Path) -> ExportMetadata | None:
    """Return None unless `fastadv export` wrote the file."""
    if not all(encoded.get(key) for key in METADATA_KEYS):
        return None
    try:
        return ExportMetadata(
            classes=list(map(str, json.loads(encoded["classes"]))),
            eps=float(json.loads(encoded["eps"])),
            norm=json.loads(encoded["norm"]),
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"The fastadv metadata of {path} is damaged: {summarize_error(error)}") from error


class ExportedGraph(nn.Module):
    """Calls `graph` with the layout, dtype and batch sizes of `signature`, for float32 NCHW batches of any size."""

    def __init__(self, graph: nn.Module, signature: InputSignature) -> None:
        super().__init__()
        self.graph = graph
        self.signature = signature

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.signature.run_graph(self.graph, images)


def try_rebatching(network: ExportedGraph, build_graph: Callable[[], nn.Module]) -> ExportedGraph:
    """Return the graph from `build_graph` without batch limits if it computes the same outputs, or else `network`.

    Most graphs fix the batch size only in their reshapes, and one pass per image is several times slower.
    """
    signature = replace(network.signature, min_batch_size=1, max_batch_size=None)
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(_REBATCHING_IMAGE_COUNT, *signature.shape, generator=generator).to(get_module_device(network))
    try:
        with torch.no_grad(), disable_tf32():
            rebatched = ExportedGraph(build_graph(), signature)
            expected = network(images)
            for count in (len(images), 1):
                for output, reference in zip(rebatched(images[:count]), expected, strict=True):
                    tolerance = _REBATCHING_TOLERANCE * reference.abs().max().item()
                    torch.testing.assert_close(output, reference[:count], rtol=0, atol=tolerance)
    except Exception:  # Any operator can depend on the batch size.
        return network
    return rebatched
