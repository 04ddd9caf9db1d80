"""Casts many weights or weight gradients in one launch, with an optional change of layout and scale for each row."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fastadv_kernels.dispatch import LAUNCH_OPTIONS, Kernel, count_blocks, jit, round_up_to_power_of_two, tl

MAX_TENSORS = 48
"""Their addresses are kernel arguments, so that a CUDA graph captures them."""
_TILE_SIZE = 2048


def _allocate(sources: list[Tensor], scales: list[Tensor], dtype: torch.dtype, to_nhwc: bool) -> list[Tensor]:
    return [
        torch.empty_like(
            source,
            dtype=dtype,
            memory_format=torch.channels_last if to_nhwc and source.dim() == 4 else torch.contiguous_format,
        )
        for source in sources
    ]


def compute_reference(sources: list[Tensor], scales: list[Tensor], dtype: torch.dtype, to_nhwc: bool) -> list[Tensor]:
    """`sources` share a dtype and a kernel area. `scales` is empty, or has one value per row for each source."""
    outputs = _allocate(sources, scales, dtype, to_nhwc)
    for out, source, scale in itertools.zip_longest(outputs, sources, scales):
        out.copy_(source if scale is None else source * scale.view(-1, *[1] * (source.dim() - 1)))
    return outputs


@jit
def cast_tensors_kernel(
    outputs: tl.tuple,
    sources: tl.tuple,
    scales: tl.tuple,
    layout: tl.tensor,
    tensor_count: tl.constexpr,
    tap_count: tl.constexpr,
    from_nhwc: tl.constexpr,
    to_nhwc: tl.constexpr,
    block_filters: tl.constexpr,
    block_taps: tl.constexpr,
) -> None:
    """A filter is the taps of one (row, channel) pair. A row of `layout` is described in `_build_layout`."""
    entry = layout + 4 * tl.program_id(0)
    tensor_index = tl.load(entry)
    out = outputs[0]
    source = sources[0]
    for index in tl.static_range(1, tensor_count):
        if tensor_index == index:
            out = outputs[index]
            source = sources[index]
    filters = tl.load(entry + 1) * block_filters + tl.arange(0, block_filters)[:, None]
    taps = tl.arange(0, block_taps)[None, :]
    in_filters = filters < tl.load(entry + 2)
    in_bounds = in_filters & (taps < tap_count)
    channel_count = tl.load(entry + 3)
    rows = filters // channel_count
    nchw_offsets = filters * tap_count + taps
    nhwc_offsets = filters + (rows * (tap_count - 1) + taps) * channel_count
    values = tl.load(source + (nhwc_offsets if from_nhwc else nchw_offsets), mask=in_bounds, other=0.0).to(tl.float32)
    if scales is not None:
        scale = scales[0]
        for index in tl.static_range(1, tensor_count):
            if tensor_index == index:
                scale = scales[index]
        values *= tl.load(scale + rows, mask=in_filters, other=0.0)
    tl.store(out + (nhwc_offsets if to_nhwc else nchw_offsets), values, mask=in_bounds)


def count_taps(shape: torch.Size) -> int:
    return shape[2] * shape[3] if len(shape) == 4 else 1


_layouts: dict[tuple[object, ...], Tensor] = {}
"""Never evicted, because a CUDA graph may hold a table's address."""


def _build_layout(shapes: list[torch.Size], block_filters: int) -> Tensor:
    """For each program: the tensor's index, the block's index in it, its filter count and its channel count."""
    entries = []
    for tensor_index, shape in enumerate(shapes):
        filter_count = shape.numel() // count_taps(shape)
        for block_index in range(count_blocks(filter_count, block_filters)):
            entries.append((tensor_index, block_index, filter_count, filter_count // shape[0]))
    return torch.tensor(entries, dtype=torch.int32)


def launch_kernel(sources: list[Tensor], scales: list[Tensor], dtype: torch.dtype, to_nhwc: bool) -> list[Tensor]:
    outputs = _allocate(sources, scales, dtype, to_nhwc)
    tap_count = count_taps(sources[0].shape)
    from_nhwc = tap_count > 1 and not all(source.is_contiguous() for source in sources)
    source_format = torch.channels_last if from_nhwc else torch.contiguous_format
    block_taps = round_up_to_power_of_two(tap_count)
    block_filters = max(1, _TILE_SIZE // block_taps)
    shapes = [source.shape for source in sources]
    key = (sources[0].device, block_filters, *shapes)
    if key not in _layouts:
        _layouts[key] = _build_layout(shapes, block_filters).to(sources[0].device)
    cast_tensors_kernel[(len(_layouts[key]),)](
        tuple(outputs),
        tuple(source.contiguous(memory_format=source_format) for source in sources),
        tuple(scale.contiguous() for scale in scales) or None,
        _layouts[key],
        len(sources),
        tap_count,
        from_nhwc,
        to_nhwc and tap_count > 1,
        block_filters,
        block_taps,
        **LAUNCH_OPTIONS,
    )
    return outputs


cast_tensors = Kernel("cast_tensors", compute_reference, launch_kernel, _allocate)
