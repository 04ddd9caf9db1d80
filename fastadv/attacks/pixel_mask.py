"""The set of pixels that an attack may change."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class PixelMask:
    is_selected: Tensor
    """Boolean, height x width. It applies to every channel."""
    positions: Tensor
    """The (y, x) coordinates of each selected pixel, in fp32."""

    @classmethod
    def from_tensor(cls, is_selected: Tensor) -> "PixelMask":
        return cls(is_selected, is_selected.nonzero().float())

    @property
    def pixel_count(self) -> int:
        return len(self.positions)

    def compute_digest(self) -> str:
        return hashlib.sha256(self.positions.cpu().numpy().tobytes()).hexdigest()[:16]

    def select(self, inside: Tensor, outside: Tensor | float) -> Tensor:
        return torch.where(self.is_selected, inside, outside)
