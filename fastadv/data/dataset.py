"""Labelled images, in memory, in files or in a Dataset."""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastadv.data.content_hash import hash_pixels
from fastadv.data.host_memory import require_host_memory
from fastadv.data.image_files import ImageFiles
from fastadv.data.lazy_images import LazyImages
from fastadv.data.splitting import compute_stratified_order, select_representative_indices, split_order
from fastadv.data.transforms import convert_channels, resize_images, to_float
from fastadv.types import Shape

PARTIAL_READ_MARKER = "p"
"""Precedes the checksum in the fingerprint of a Dataset that was not read whole into memory."""


class Batch(NamedTuple):
    images: Tensor
    """Float32 NCHW pixels in [0, 1]."""
    labels: Tensor


@dataclass(frozen=True)
class SourceInfo:
    """Describes images that are not files as they were before any resizing or channel conversion."""

    size: tuple[int, int]
    hashes: np.ndarray

    def __getitem__(self, indices: slice | Tensor) -> "SourceInfo":
        return SourceInfo(self.size, self.hashes[indices.numpy() if isinstance(indices, Tensor) else indices])


@dataclass(frozen=True)
class ImageDataset:
    images: Tensor | ImageFiles | LazyImages
    """NHWC: uint8, or float32 in [0, 1]."""
    labels: Tensor
    source: SourceInfo | None = None
    source_paths: np.ndarray | None = None
    """The files from which in-memory images were read, if known."""
    source_indices: Tensor | None = None
    """Each image's index in the user's Dataset, if a limit selected a subset of it."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: slice | Tensor) -> "ImageDataset":
        source = self.source[indices] if self.source else None
        paths = self.source_paths
        if paths is not None:
            paths = paths[indices.numpy() if isinstance(indices, Tensor) else indices]
        source_indices = None if self.source_indices is None else self.source_indices[indices]
        return ImageDataset(self.images[indices], self.labels[indices], source, paths, source_indices)

    @property
    def paths(self) -> np.ndarray | None:
        """Each image's file, or None if the images did not come from one file each."""
        if isinstance(self.images, ImageFiles):
            return np.array([str(path) for path in self.images.paths], dtype=object)
        return self.source_paths

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.images.shape
        return channels, height, width

    def read_pixels(self) -> Tensor:
        return self.images if isinstance(self.images, Tensor) else self.images.read_pixels()

    def to_batch(self, device: torch.device | str = "cpu") -> Batch:
        require_host_memory(
            math.prod(self.images.shape) * torch.float32.itemsize,
            f"{len(self):,} float32 images of shape {self.shape}",
            "Lower --limit, --batch-size or --image-size.",
        )
        # Scale on the host: CUDA multiplies by the reciprocal, which differs in the last bit.
        pixels = to_float(self.read_pixels())
        return Batch(pixels.permute(0, 3, 1, 2).contiguous().to(device), self.labels.to(device))

    def convert_images(self, size: tuple[int, int] | None, channels: int | None) -> "ImageDataset":
        """Convert in-memory images to `size` and `channels`. Other images convert while they are read."""
        images = self.images
        if not isinstance(images, Tensor):
            return self
        if size not in (None, self.shape[1:]):
            images = resize_images(images, size)
        if channels not in (None, self.shape[0]):
            images = convert_channels(images, channels)
        if images is self.images:
            return self
        return replace(self, images=images, source=SourceInfo(self.get_source_size(), self.compute_content_hashes()))

    def get_source_size(self) -> tuple[int, int]:
        """Return the height and width before any resizing; for files, the median of each."""
        if isinstance(self.images, ImageFiles):
            heights = self.images.metadata["height"].tolist()
            widths = self.images.metadata["width"].tolist()
            return statistics.median_low(heights), statistics.median_low(widths)
        return self.source.size if self.source else self.shape[1:]

    def compute_content_hashes(self) -> np.ndarray:
        """Return one uint64 per image, which depends only on its content before any resizing or channel conversion."""
        if isinstance(self.images, ImageFiles):
            return self.images.metadata["content_hash"].copy()
        if self.source:
            return self.source.hashes.copy()
        return np.fromiter(map(hash_pixels, self.read_pixels().numpy(force=True)), np.uint64, len(self))

    def select_representative_indices(self, count: int) -> Tensor:
        """Return the first `count` indices if they represent the classes, or else a sorted stratified subset."""
        return select_representative_indices(self.labels.numpy(), count)

    def split_order(self, order: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Split the permutation `order` after about `count` indices, keeping duplicate images on one side."""
        return split_order(order, count, self.compute_content_hashes())

    def compute_stratified_order(self, seed: int) -> Tensor:
        return compute_stratified_order(self.labels.numpy(), seed)

    def compute_fingerprint(self) -> str:
        if isinstance(self.images, ImageFiles):
            content = np.append(self.images.metadata["checksum"], self.shape)
            if self.images.resize_rule:
                content = np.append(content, zlib.crc32(repr(self.images.resize_rule).encode()))
        elif isinstance(self.images, LazyImages):
            content = np.array(self.shape, np.uint64)
            if self.images.reader.is_reproducible:
                content = np.append(self.compute_content_hashes(), content)
        else:
            content = self.images.contiguous().numpy()
        label_checksum = zlib.crc32(self.labels.contiguous().numpy().data)
        is_partial = isinstance(self.images, LazyImages) or self.source_indices is not None
        marker = PARTIAL_READ_MARKER if is_partial else ""
        return f"{len(self)}-{marker}{zlib.crc32(content.data, label_checksum):08x}"


@dataclass(frozen=True)
class Splits:
    train: ImageDataset | None
    test: ImageDataset | None
    classes: list[str]
    validation: ImageDataset | None = None
    skipped: int = 0
    """The number of unreadable files that were skipped."""
    test_files: Sequence[str] = ()
    """The relative paths of the test files, if fastadv created the test split."""
    from_directories: bool = False
    """Whether the labels are the sort order of directory names, rather than indices that the source assigned."""
