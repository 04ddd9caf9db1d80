"""The images of a map-style Dataset with the interface of an NHWC tensor, read on demand."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fastadv.data.host_memory import require_host_memory
from fastadv.data.workers import WorkerOptions


class PixelReader(Protocol):
    @property
    def workers(self) -> WorkerOptions: ...

    @property
    def is_random(self) -> bool:
        """Whether the Dataset has random transforms."""

    @property
    def is_reproducible(self) -> bool:
        """Whether seeding the global generators makes an item's pixels repeat."""

    def read_fixed_draw(self, rows: np.ndarray) -> Tensor:
        """Return NHWC pixels that are the same on every call."""

    def read_training_draw(self, rows: np.ndarray, seed: int, batch_index: int) -> Tensor:
        """Return NHWC pixels, read in this process, with the random transforms of `seed` and `batch_index`."""


@dataclass(frozen=True)
class LazyImages:
    reader: PixelReader
    rows: np.ndarray
    """Which of the reader's images these are."""
    image_shape: tuple[int, ...]
    """Height, width and channels."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | Tensor) -> "LazyImages":
        return replace(self, rows=self.rows[indices.numpy() if isinstance(indices, Tensor) else indices])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def read_pixels(self) -> Tensor:
        require_host_memory(
            math.prod(self.shape) * torch.float32.itemsize,
            f"{len(self):,} images of the Dataset",
            "Lower --limit, or stream them with --loader torch.",
        )
        return self.reader.read_fixed_draw(self.rows)
