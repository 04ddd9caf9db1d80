"""The options that restrict an evaluation's threat model beyond its norm and eps."""

from dataclasses import dataclass, field, replace

import torch

from fastadv.attacks.constraints import Constraints
from fastadv.attacks.pixel_mask import PixelMask
from fastadv.attacks.quantization import LEVEL_TOLERANCE, MAX_LEVEL
from fastadv.attacks.threat_model import AttackNorm
from fastadv.data.dataset import ImageDataset
from fastadv.data.lazy_images import LazyImages
from fastadv.errors import require
from fastadv.evaluation.mask_files import load_mask
from fastadv.types import Shape

_CONVERSION_CHUNK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class ThreatConfig:
    mask: str | None = field(default=None, metadata={"accepts_objects": True})
    """An image file that is white where pixels may change, and black elsewhere. With linf, --eps 1 gives a patch."""
    quantize: bool = False
    """Round adversarial images to 8 bits, and count only those that are still misclassified."""
    target: str | None = field(default=None, metadata={"accepts_objects": True})
    """A class name or index. An attack succeeds only if the model predicts that class."""

    def require_unrestricted(self, attack_name: str) -> None:
        """Refuse the restrictions, for an attack that cannot honor them."""
        for flag, is_set in (("--mask", self.mask is not None), ("--quantize", self.quantize)):
            require(not is_set, f"{attack_name} does not support {flag}. Use --suite standard, or leave out {flag}.")

    def load_constraints(self, norm: AttackNorm, shape: Shape, device: torch.device) -> Constraints:
        """`shape` is that of the attacked images."""
        mask = None
        if self.mask is not None:
            mask = PixelMask.from_tensor(load_mask(self.mask, shape[1:]).to(device))
        return Constraints(norm, mask, self.quantize)


def convert_to_8_bit(data: ImageDataset) -> ImageDataset:
    """Return `data` with uint8 pixels. Rounding other values would score images that the user did not supply."""
    if isinstance(data.images, LazyImages):
        data = replace(data, images=data.read_pixels())
    if not isinstance(data.images, torch.Tensor) or data.images.dtype == torch.uint8:
        return data
    chunks = []
    for pixels in data.images.split(_CONVERSION_CHUNK_SIZE):
        levels = (pixels * MAX_LEVEL).round()
        error = (pixels * MAX_LEVEL - levels).abs().max().item()
        require(
            error <= LEVEL_TOLERANCE,
            f"--quantize needs 8-bit images, but a pixel value is {error:.2g} levels from a multiple of 1/255. "
            "Give uint8 images, as in (images * 255).round().byte(), or leave out --quantize.",
        )
        chunks.append(levels.byte())
    return replace(data, images=torch.cat(chunks))
