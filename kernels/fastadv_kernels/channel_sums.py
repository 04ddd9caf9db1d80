"""The per-channel sums of BatchNorm, in both directions, without atomics so that results are reproducible.

One launch writes partial sums, one per program. Each program of the next launch adds up those of its channels.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastadv_kernels.dispatch import LAUNCH_OPTIONS, count_blocks, jit, round_up_to_power_of_two, tl

_BLOCK_CHANNELS = 32
_BLOCK_ROWS = 256
_PROGRAM_COUNT = 256
"""About two programs for each multiprocessor of a data-center GPU."""
_MAX_PARTIALS = 128


class Partition(NamedTuple):
    """Launch arguments. Program (i, j) handles channel block i, and every `partial_count`-th row block from j."""

    row_count: int
    channel_count: int
    partial_count: int
    iteration_count: int
    block_rows: int
    block_channels: int
    num_warps: int = 8

    @property
    def grid(self) -> tuple[int, int]:
        return count_blocks(self.channel_count, self.block_channels), self.partial_count


def partition_rows(features: Tensor) -> Partition:
    channel_count = features.shape[1]
    row_count = features.numel() // channel_count
    row_blocks = count_blocks(row_count, _BLOCK_ROWS)
    partial_count = count_blocks(_PROGRAM_COUNT, count_blocks(channel_count, _BLOCK_CHANNELS))
    partial_count = round_up_to_power_of_two(min(partial_count, row_blocks, _MAX_PARTIALS))
    iteration_count = count_blocks(row_blocks, partial_count)
    return Partition(row_count, channel_count, partial_count, iteration_count, _BLOCK_ROWS, _BLOCK_CHANNELS)


@jit
def channel_sums_kernel(
    partials: tl.tensor,
    features: tl.tensor,
    centers: tl.tensor,
    gradient: tl.tensor,
    row_count: int,
    channel_count: tl.constexpr,
    partial_count: tl.constexpr,
    iteration_count: tl.constexpr,
    block_rows: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * block_channels + tl.arange(0, block_channels)
    in_channels = channels < channel_count
    center = tl.load(centers + channels, mask=in_channels, other=0.0).to(tl.float32)
    first = tl.zeros([block_rows, block_channels], tl.float32)
    second = tl.zeros([block_rows, block_channels], tl.float32)
    for iteration in range(iteration_count):
        rows = (iteration * partial_count + tl.program_id(1)) * block_rows + tl.arange(0, block_rows)[:, None]
        offsets = rows * channel_count + channels[None, :]
        in_bounds = (rows < row_count) & in_channels[None, :]
        centered = tl.load(features + offsets, mask=in_bounds, other=0.0).to(tl.float32) - center[None, :]
        if gradient is not None:
            factor = tl.load(gradient + offsets, mask=in_bounds, other=0.0).to(tl.float32)
        else:
            factor = tl.where(in_bounds, centered, 0.0)
        first += factor
        second += factor * centered
    pointers = partials + tl.program_id(1) * channel_count + channels
    tl.store(pointers, tl.sum(first, 0), mask=in_channels)
    tl.store(pointers + partial_count * channel_count, tl.sum(second, 0), mask=in_channels)


def compute_partial_sums(features: Tensor, centers: Tensor, gradient: Tensor | None, partition: Partition) -> Tensor:
    """Partial sums of f and of f * (features - centers), where f is `gradient`, or else features - centers."""
    partials = features.new_empty(2, partition.partial_count, partition.channel_count, dtype=torch.float32)
    channel_sums_kernel[partition.grid](partials, features, centers, gradient, **partition._asdict(), **LAUNCH_OPTIONS)
    return partials


@jit
def load_channel_sums(
    partials: tl.tensor, channels: tl.tensor, channel_count: tl.constexpr, partial_count: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pointers = partials + tl.arange(0, partial_count)[:, None] * channel_count + channels[None, :]
    in_bounds = (channels < channel_count)[None, :]
    first = tl.sum(tl.load(pointers, mask=in_bounds, other=0.0), 0)
    second = tl.sum(tl.load(pointers + partial_count * channel_count, mask=in_bounds, other=0.0), 0)
    return first, second
