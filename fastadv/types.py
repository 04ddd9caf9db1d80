"""Image shapes, which several packages share."""

from collections.abc import Sequence

Shape = tuple[int, int, int]
"""Channels, height, width."""
MAX_SMALL_IMAGE_SIZE = 64
"""Larger images are treated as photographs: they are streamed, randomly cropped, and get an ImageNet stem."""


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
