"""Converts one image to a model's input, with the functions that read image files for evaluation."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fastadv.data.dataset import ImageDataset
from fastadv.data.decoding import UINT16_MAX, convert_to_rgb, resize_image
from fastadv.data.image_files import compute_crops
from fastadv.data.resize_rule import ResizeRule
from fastadv.data.transforms import LUMA_WEIGHTS, to_float, to_grayscale
from fastadv.errors import InputError, require
from fastadv.types import Shape


def get_white_level(dataset: ImageDataset) -> int:
    """Return the value of a 16-bit file that `dataset` reads as white."""
    return getattr(dataset.images, "white_level", UINT16_MAX)


def preprocess_image(
    image: Image.Image, shape: Shape, white_level: int = UINT16_MAX, resize_rule: ResizeRule | None = None
) -> Tensor:
    """Return float32 pixels in [0, 1] with the CHW `shape`. `image` is not modified."""
    require(isinstance(image, Image.Image), f"preprocess takes a PIL image, not a {type(image).__name__}.")
    channels, height, width = shape
    require(channels in (1, 3), f"The model takes {channels} channels, but images are read with 1 or 3.")
    upright = ImageOps.exif_transpose(image)
    # A copy has no format, by which a 16-bit PGM is recognized.
    upright.format = image.format
    try:
        rgb_image = convert_to_rgb(upright, white_level)
    except InputError as error:
        raise InputError(f"The image cannot be converted to RGB: {error}.") from None
    crops = compute_crops(np.array([[rgb_image.height, rgb_image.width]]), (height, width))
    pixels = torch.from_numpy(np.array(resize_image(rgb_image, crops.boxes[0].tolist(), (height, width), resize_rule)))
    if channels == 1:
        pixels = to_grayscale(pixels)
    return to_float(pixels).permute(2, 0, 1).contiguous()


def describe_preprocessing(shape: Shape, white_level: int) -> dict[str, Any]:
    """Return the steps of `preprocess_image` without a resize rule, for a program that does not import fastadv."""
    channels, height, width = shape
    return {
        "exif_transpose": True,
        "white_level": white_level,
        "crop": "center",
        "height": height,
        "width": width,
        "interpolation": "bilinear",
        "antialias": True,
        "channels": channels,
        "luma_weights": LUMA_WEIGHTS if channels == 1 else None,
        "divisor": 255,
        "layout": "NCHW",
    }
