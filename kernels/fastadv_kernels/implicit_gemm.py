"""The main loop of an NHWC convolution as a matrix product: a row is a pixel, and the reduction is (tap, channel)."""

from __future__ import annotations

from typing import NamedTuple

from fastadv_kernels.dispatch import count_blocks, jit, round_up_to_power_of_two, tl


class Tile(NamedTuple):
    block_rows: int
    block_columns: int
    block_reduction: int
    num_warps: int
    num_stages: int

    @property
    def name(self) -> str:
        return f"{self.block_rows}x{self.block_columns}x{self.block_reduction}"


_NARROW_TILES = (Tile(256, 64, 64, 8, 3), Tile(128, 64, 64, 4, 3), Tile(64, 64, 64, 4, 4))
_WIDE_TILES = (Tile(128, 128, 64, 8, 4), Tile(64, 128, 64, 4, 4), Tile(64, 64, 64, 4, 4))
"""Largest first. A larger tile loads less for each product, and a smaller one gives more programs."""
_MIN_PROGRAM_COUNT = 96
"""With fewer programs than this, a data-center GPU has idle multiprocessors."""


def list_tiles(column_count: int, reduction_size: int, element_size: int) -> list[Tile]:
    """Every tile that suits a product with these weights, whatever its row count."""
    if element_size == 4:  # fp32 products use no tensor cores, and hold their operands in registers.
        return [Tile(64, 32, 16, 4, 2)]
    max_columns = max(16, round_up_to_power_of_two(column_count))
    max_reduction = max(16, round_up_to_power_of_two(reduction_size))
    if reduction_size % 8:  # Unaligned operands are gathered one element at a time, with an address register each.
        return [Tile(64, min(64, max_columns), min(32, max_reduction), 4, 2)]
    tiles = _WIDE_TILES if max_columns >= 128 else _NARROW_TILES
    return [
        tile._replace(
            block_columns=min(tile.block_columns, max_columns), block_reduction=min(tile.block_reduction, max_reduction)
        )
        for tile in tiles
    ]


def shortlist_tiles(tiles: list[Tile], row_count: int, column_count: int) -> list[Tile]:
    """The largest two tiles that fill a GPU, or else the smallest two. Each one that is timed must be compiled."""
    filling = [
        tile
        for tile in tiles
        if count_blocks(row_count, tile.block_rows) * count_blocks(column_count, tile.block_columns)
        >= _MIN_PROGRAM_COUNT
    ]
    return filling[:2] if len(filling) > 1 else tiles[-2:]


@jit
def split_reduction_index(start: int, channel_count: tl.constexpr, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tap and the channel of each of `block` reduction indices from `start`."""
    lanes = tl.arange(0, block)
    if channel_count % block == 0:
        # One tap for the whole block keeps its index arithmetic scalar.
        taps = tl.zeros([block], tl.int32) + start // channel_count
        channels = tl.multiple_of(start % channel_count, block) + lanes
    else:
        taps = (start + lanes) // channel_count
        channels = (start + lanes) % channel_count
    return taps, channels


@jit
def load_patches(
    source: tl.tensor,
    samples: tl.tensor,
    ys: tl.tensor,
    xs: tl.tensor,
    y_offsets: tl.tensor,
    x_offsets: tl.tensor,
    channels: tl.tensor,
    in_bounds: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    channel_count: tl.constexpr,
) -> tl.tensor:
    """Rows (`samples`, `ys`, `xs`) by reduction indices (`y_offsets`, `x_offsets`, `channels`), with zero padding."""
    y = ys[:, None] + y_offsets[None, :]
    x = xs[:, None] + x_offsets[None, :]
    in_image = in_bounds & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    row_offsets = ((samples * height + ys) * width + xs) * channel_count
    tap_offsets = (y_offsets * width + x_offsets) * channel_count + channels
    return tl.load(source + row_offsets[:, None] + tap_offsets[None, :], mask=in_image, other=0.0)


@jit
def multiply_accumulate(patches: tl.tensor, weights: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    # Triton's default would round fp32 operands to TF32.
    return tl.dot(patches, weights, accumulator, input_precision="ieee")
