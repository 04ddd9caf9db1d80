"""Image files with the interface of an NHWC tensor, decoded on demand."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fastadv.data.decoding import UINT16_MAX, DecodeRequest, ImageMetadata, decode_image, map_in_threads
from fastadv.data.host_memory import require_host_memory
from fastadv.data.resize_rule import ResizeRule
from fastadv.data.transforms import to_grayscale


@dataclass(frozen=True)
class Crops:
    boxes: np.ndarray
    """Top, left, bottom and right of each crop, in source pixels."""
    flips: np.ndarray
    """Whether each crop is flipped horizontally."""


def compute_crops(
    source_sizes: np.ndarray,
    size: tuple[int, int],
    uniforms: np.ndarray | None = None,
    min_area: float = 1.0,
    *,
    flip: bool = False,
) -> Crops:
    """Return the largest center crops with the aspect ratio of `size`, or random crops if `uniforms` is given.

    `source_sizes` has the height and width of each image. `uniforms` has four values in [0, 1) per image: area,
    vertical offset, horizontal offset and flip.
    """
    if uniforms is None:
        uniforms = np.full((len(source_sizes), 4), 0.5)
    max_crop_sizes = np.multiply(size, (source_sizes / size).min(1, keepdims=True))
    areas = min_area + (1 - min_area) * uniforms[:, :1]
    crop_sizes = (max_crop_sizes * np.sqrt(areas)).round().clip(1, source_sizes)
    relative_offsets = uniforms[:, 1:3] if min_area < 1 else 0.5
    offsets = ((source_sizes - crop_sizes) * relative_offsets).round()
    boxes = np.hstack([offsets, offsets + crop_sizes]).astype(np.float32)
    return Crops(boxes, flip & (uniforms[:, 3] < 0.5))


@dataclass(frozen=True)
class ImageFiles:
    paths: np.ndarray
    """One `ImagePath` per file."""
    metadata: np.ndarray
    """One record of `METADATA_DTYPE` per file."""
    size: tuple[int, int]
    channels: int = 3
    use_dali: bool = False
    white_level: int = UINT16_MAX
    """The value of a 16-bit file that maps to 255."""
    resize_rule: ResizeRule | None = None
    """Replaces the crop and the resize."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: slice | Tensor) -> "ImageFiles":
        selection = indices.numpy() if isinstance(indices, Tensor) else indices
        return replace(self, paths=self.paths[selection], metadata=self.metadata[selection])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), *self.size, self.channels

    def compute_crops(self, uniforms: np.ndarray | None = None, min_area: float = 1.0, *, flip: bool = False) -> Crops:
        source_sizes = np.stack([self.metadata["height"], self.metadata["width"]], axis=1)
        return compute_crops(source_sizes, self.size, uniforms, min_area, flip=flip)

    def build_requests(self, crops: Crops) -> list[DecodeRequest]:
        columns = zip(self.paths, self.metadata.tolist(), crops.boxes.tolist(), crops.flips.tolist(), strict=True)
        return [
            DecodeRequest(path, ImageMetadata(*record), box, flip, self.size, self.white_level, self.resize_rule)
            for path, record, box, flip in columns
        ]

    def convert_from_rgb(self, pixels: Tensor) -> Tensor:
        return pixels if self.channels == 3 else to_grayscale(pixels)

    def read_pixels(self, crops: Crops | None = None) -> Tensor:
        require_host_memory(
            len(self) * math.prod(self.size) * 3,
            f"{len(self):,} decoded images of {self.size[0]}x{self.size[1]}",
            "Lower --image-size or --batch-size, or stream the files with --loader torch.",
        )
        requests = self.build_requests(crops or self.compute_crops())
        if self.use_dali:
            return self.convert_from_rgb(self._decode_with_dali(requests))
        pixels = np.empty((len(self), *self.size, 3), np.uint8)

        def decode_row(row: int) -> None:
            pixels[row] = decode_image(requests[row])

        map_in_threads(decode_row, range(len(self)), torch.get_num_threads())
        return self.convert_from_rgb(torch.from_numpy(pixels))

    def _decode_with_dali(self, requests: list[DecodeRequest]) -> Tensor:
        from fastadv.data.dali_pipeline import decode_batches  # DALI is an optional dependency.

        return next(decode_batches([requests], self.metadata, self.size, torch.device("cpu")))
