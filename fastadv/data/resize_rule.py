"""The resize and center crop that a published model was evaluated with."""

from dataclasses import dataclass, replace

from PIL import Image

_MAX_RESIZED_PIXELS = 200_000_000
"""Bounds the memory that an image with an extreme aspect ratio takes."""


@dataclass(frozen=True)
class ResizeRule:
    """Resize the whole image, then crop its center. fastadv's own default crops first."""

    resized_size: int | tuple[int, int]
    """The length of the shorter side, or else the height and width regardless of the aspect ratio."""
    interpolation: str = "bilinear"
    """The name of a member of `PIL.Image.Resampling`, in lower case."""
    floors_offset: bool = False
    """transformers rounds the crop offset down; torchvision and timm round it half to even."""

    def scale_size(self, size: tuple[int, int], new_size: tuple[int, int]) -> "ResizeRule":
        """Return the rule that crops the same fraction of an image to `new_size` as this one does to `size`."""
        if isinstance(self.resized_size, int):
            return replace(self, resized_size=max(new_size) * self.resized_size // max(size))
        height, width = self.resized_size
        return replace(self, resized_size=(new_size[0] * height // size[0], new_size[1] * width // size[1]))

    def resize_image(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Return `image` with the height and width `size`."""
        if isinstance(self.resized_size, int):
            height = self.resized_size * image.height // min(image.size)
            width = self.resized_size * image.width // min(image.size)
        else:
            height, width = self.resized_size
        if height * width > _MAX_RESIZED_PIXELS:
            raise ValueError(f"resizing its {image.height}x{image.width} pixels would give {height}x{width}")
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        top = self._compute_offset(height - size[0])
        left = self._compute_offset(width - size[1])
        return resized.crop((left, top, left + size[1], top + size[0]))

    def _compute_offset(self, margin: int) -> int:
        return margin // 2 if self.floors_offset else round(margin / 2)
