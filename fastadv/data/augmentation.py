"""Color jitter, Cutout and CutMix, as capturable functions of NHWC float pixels and one row of parameters per image."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastadv.data.dataset import Batch
from fastadv_kernels.layout import materialize_tensor
from fastadv_kernels.rng import draw_uniform

AugmentationName = Literal["crop", "flip", "cutout", "cutmix", "color-jitter"]
_UNIFORM_COUNTS = (4, 2, 3)
"""Per image, for jitter, Cutout and CutMix. Each has its own columns, so enabling one does not change another."""
_HUE_STRENGTH_RATIO = 0.25


def _compute_luma(pixels: Tensor) -> Tensor:
    if pixels.shape[3] == 1:
        return pixels
    # Python scalars, since a CUDA graph cannot capture the upload of a weight vector.
    red, green, blue = pixels.split(1, dim=3)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _blend_pixels(pixels: Tensor, base: Tensor, factors: Tensor) -> Tensor:
    return torch.lerp(base, pixels, factors).clamp(0, 1)


def _rotate_hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Convert to HSV and back, with hue in sixths of a turn."""
    red, green, blue = pixels.split(1, dim=3)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    scaled_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = torch.where(value == red, green - blue, scaled_hue)
    hue = scaled_hue / chroma.clamp(min=1e-12) + 6 * turns
    channels = []
    for channel_hue in (0, 2, 4):
        opposite_distance = ((hue - channel_hue) % 6 - 3).abs()
        channels.append(value - chroma * (2 - opposite_distance).clamp(0, 1))
    return torch.cat(channels, dim=3)


def jitter_colors(pixels: Tensor, offsets: Tensor) -> Tensor:
    """Scale brightness, contrast and saturation by 1 plus the first three `offsets`, then rotate hue by the fourth."""
    brightness, contrast, saturation, hue = offsets[:, :, None, None, None].unbind(1)
    pixels = (pixels * (1 + brightness)).clamp(0, 1)
    pixels = _blend_pixels(pixels, _compute_luma(pixels).mean((1, 2, 3), keepdim=True), 1 + contrast)
    if pixels.shape[3] == 1:
        return pixels
    pixels = _blend_pixels(pixels, _compute_luma(pixels), 1 + saturation)
    return _rotate_hue(materialize_tensor(pixels), _HUE_STRENGTH_RATIO * hue)


def _build_interval_mask(length: int, centers: Tensor, extents: Tensor | int) -> Tensor:
    """`centers` are fractions of `length`, and `extents` are in pixels. The interval is clipped at the borders."""
    starts = (centers * length).long() - extents // 2
    positions = torch.arange(length, device=centers.device)
    return (positions >= starts) & (positions < starts + extents)


def _build_box_mask(pixels: Tensor, centers: Tensor, heights: Tensor | int, widths: Tensor | int) -> Tensor:
    rows = _build_interval_mask(pixels.shape[1], centers[:, :1], heights)
    columns = _build_interval_mask(pixels.shape[2], centers[:, 1:], widths)
    return rows[:, :, None, None] & columns[:, None, :, None]


def apply_cutout(pixels: Tensor, centers: Tensor, size: float) -> Tensor:
    """Zero a box of `size` times the height and width (DeVries and Taylor, 2017). `centers` is N x 2, in [0, 1)."""
    height, width = (max(1, round(size * length)) for length in pixels.shape[1:3])
    return pixels.masked_fill(_build_box_mask(pixels, centers, height, width), 0)


def apply_cutmix(pixels: Tensor, probabilities: Tensor, centers: Tensor, areas: Tensor) -> tuple[Tensor, Tensor]:
    """Paste a box from each image's partner, and mix `probabilities` by its clipped area (Yun et al., 2019).

    Rows 2k and 2k + 1 are partners, so no pair spans two ranks. The last row of an odd batch is its own partner.
    """
    partners = (torch.arange(len(pixels), device=pixels.device) ^ 1).clamp(max=len(pixels) - 1)
    heights, widths = (2 * (areas.sqrt() * length / 2).long() for length in pixels.shape[1:3])
    mask = _build_box_mask(pixels, centers, heights, widths)
    pasted_fractions = mask.flatten(1).float().mean(1, keepdim=True)
    mixed_pixels = torch.where(mask, pixels.index_select(0, partners), pixels)
    return mixed_pixels, torch.lerp(probabilities, probabilities.index_select(0, partners), pasted_fractions)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The operations that follow the loader's crop and flip. None disables one."""

    jitter_strength: float | None = None
    cutout_size: float | None = None
    cutmix_class_count: int | None = None

    def augment_batch(self, batch: Batch, key: Tensor, stream: int) -> Batch:
        if self == Augmentation():
            return batch
        # Inductor would otherwise inline the random number hash into the expression of every pixel.
        pixels = materialize_tensor(batch.images.permute(0, 2, 3, 1))
        labels = batch.labels
        uniforms = materialize_tensor(draw_uniform(key, stream, len(pixels), sum(_UNIFORM_COUNTS)))
        jitter_uniforms, cutout_uniforms, cutmix_uniforms = uniforms.split(list(_UNIFORM_COUNTS), dim=1)
        if self.jitter_strength:
            pixels = jitter_colors(pixels, self.jitter_strength * (2 * jitter_uniforms - 1))
        if self.cutout_size:
            pixels = apply_cutout(pixels, cutout_uniforms, self.cutout_size)
        if self.cutmix_class_count:
            # `one_hot` reads the labels on the host to validate them.
            one_hot = (labels[:, None] == torch.arange(self.cutmix_class_count, device=labels.device)).float()
            pixels, labels = apply_cutmix(pixels, one_hot, cutmix_uniforms[:, :2], cutmix_uniforms[:, 2:])
        return Batch(materialize_tensor(pixels).permute(0, 3, 1, 2), labels)
