"""Parses the geometry arguments of convolutions and poolings."""

from collections.abc import Sequence
from typing import Any

Pair = tuple[int, int]
MAX_STEM_CHANNELS = 4


def to_pair(value: int | Sequence[int]) -> Pair:
    if isinstance(value, int):
        return value, value
    return value[0], value[-1]


def is_plain_convolution(padding: Any, dilation: Any, groups: int) -> bool:
    return groups == 1 and to_pair(dilation) == (1, 1) and not isinstance(padding, str)


def parse_pooling_arguments(
    kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, **_: Any
) -> tuple[Pair, Pair] | None:
    """Return the window and stride of a `max_pool2d` call, or None if it has padding, dilation or `ceil_mode`."""
    if to_pair(padding) != (0, 0) or to_pair(dilation) != (1, 1) or ceil_mode:
        return None
    return to_pair(kernel_size), to_pair(stride or kernel_size)
