"""Resizing and channel conversion of NHWC tensors."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fastadv.data.host_memory import require_host_memory
from fastadv.errors import require

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def to_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def to_grayscale(pixels: Tensor) -> Tensor:
    luma = (pixels.float() @ torch.tensor(LUMA_WEIGHTS, device=pixels.device))[..., None]
    if pixels.dtype == torch.uint8:
        return luma.round().byte()
    return luma.clamp(0, 1)


def resize_images(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Center-crop to the aspect ratio of `size`, then resize, as image files are."""
    require_host_memory(
        len(pixels) * size[0] * size[1] * pixels.shape[3] * pixels.element_size(),
        f"{len(pixels):,} images resized to {size[0]}x{size[1]}",
        "Lower --image-size.",
    )
    scale = min(pixels.shape[1] / size[0], pixels.shape[2] / size[1])
    for axis, output_length in enumerate(size, 1):
        crop_length = max(1, round(output_length * scale))
        pixels = pixels.narrow(axis, (pixels.shape[axis] - crop_length) // 2, crop_length)
    resized = interpolate(pixels.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    if resized.is_floating_point():
        resized = resized.clamp(0, 1)
    return resized.permute(0, 2, 3, 1).contiguous()


def convert_channels(pixels: Tensor, channels: int) -> Tensor:
    source_channels = pixels.shape[3]
    require(
        {source_channels, channels} == {1, 3},
        f"Cannot convert {source_channels} channels to {channels}. Only 1 and 3 convert.",
    )
    if channels == 3:
        return pixels.expand(-1, -1, -1, 3)
    return to_grayscale(to_float(pixels))
