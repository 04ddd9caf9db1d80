"""Everything that limits a perturbation, apart from the value of eps."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.attacks.pixel_mask import PixelMask
from fastadv.attacks.quantization import quantize_images
from fastadv.attacks.threat_model import NORM_ORDERS, AttackNorm, ThreatModel
from fastadv.rng import CounterRng
from fastadv.types import Shape


@dataclass(frozen=True)
class Constraints:
    norm: AttackNorm
    mask: PixelMask | None = None
    """None lets every pixel change."""
    quantize: bool = False
    """Whether adversarial images are rounded to 8 bits. The clean images must be 8-bit too."""

    def get_max_eps(self, shape: Shape) -> float:
        """Return the eps beyond which the ball contains no further image."""
        channels, height, width = shape
        pixel_count = self.mask.pixel_count if self.mask else height * width
        return math.pow(channels * pixel_count, 1 / NORM_ORDERS[self.norm])

    def build_threat(self, eps: Tensor, rng: CounterRng) -> ThreatModel:
        return ThreatModel(self.norm, eps, rng, self.mask)

    def round_images(self, images: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Return the images that are scored for an attack's iterates `images`: one or more blocks like `clean`."""
        if not self.quantize:
            return images
        return torch.cat([quantize_images(block, clean, eps, self.norm) for block in images.split(len(clean))])
