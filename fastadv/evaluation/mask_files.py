"""Converts an image file or an array to a boolean pixel mask, and refuses one whose meaning is ambiguous."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from torch.nn.functional import max_pool2d

from fastadv.data.decoding import open_image
from fastadv.data.transforms import to_grayscale
from fastadv.errors import InputError, require, summarize_error

_COLOR_TOLERANCE = 0.25
"""Compression noise, as a fraction of the foreground color's largest channel."""
_MAX_BLENDED_FRACTION = 0.25
"""Of all pixels. Antialiasing blends the two colors along the mask's outline."""
_REMEDY = "Save it in white where pixels may change, and in black elsewhere."


def _read_pixels(path: Path, name: str) -> Tensor:
    """Return HWC values of any scale, composited on black."""
    require(path.is_file(), f"{name} does not exist.")
    try:
        with open_image(str(path)) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith(("I", "F")):
                # Pillow's conversion to RGBA clips 16-bit values at 255, and truncates floats.
                return torch.from_numpy(np.array(image, np.float32))[..., None]
            rgba = torch.from_numpy(np.array(image.convert("RGBA"), np.float32)) / 255
    except Exception as error:  # Pillow raises many types for a damaged file.
        raise InputError(f"{name} cannot be read as an image: {summarize_error(error)}") from None
    color, alpha = rgba.split(3, dim=2)
    pixels = color * alpha
    is_black_with_transparency = alpha.min() < alpha.max() and pixels.max() == 0
    require(
        not is_black_with_transparency,
        f"{name} has only black and transparent pixels, and either could be the marked ones. {_REMEDY}",
    )
    return pixels


def _dilate(is_selected: Tensor) -> Tensor:
    return max_pool2d(is_selected[None].float(), 3, stride=1, padding=1)[0].bool()


def _binarize(pixels: Tensor, name: str) -> Tensor:
    """Return where the HWC `pixels` have the foreground color. There must be one, on a black background."""
    pixels = pixels / pixels.max()
    # JPEG stores luma at full resolution, and color at half.
    luma = (to_grayscale(pixels) if pixels.shape[2] == 3 else pixels)[..., 0]
    is_selected = luma > luma.max() / 2
    foreground = pixels[is_selected].median(0).values
    deviation = (pixels - is_selected[..., None] * foreground).abs().amax(2)
    is_blended = deviation > _COLOR_TOLERANCE * foreground.max()
    is_outline = _dilate(is_selected) & _dilate(~is_selected)
    require(
        not (is_blended & ~is_outline).any() and is_blended.float().mean() <= _MAX_BLENDED_FRACTION,
        f"{name} is ambiguous, since it is not a single color on a black background. {_REMEDY}",
    )
    return is_selected


def _convert_array(array: object, size: tuple[int, int]) -> Tensor:
    """Return HWC values with one channel, from an array in HW, CHW, HWC or 1CHW layout."""
    try:
        values = array.detach().cpu().float() if isinstance(array, Tensor) else torch.tensor(np.array(array, "f"))
    except (TypeError, ValueError):
        raise InputError(f"mask must be a path, a tensor or an array, not {type(array).__name__}.") from None
    shape = tuple(values.shape)
    if values.dim() == 4 and len(values) == 1:
        values = values[0]
    if values.dim() == 3 and shape[-2:] != size and shape[:2] == size:
        values = values.movedim(2, 0)
    require(
        values.dim() in (2, 3) and values.shape[-2:] == size,
        f"mask has shape {shape}, but must have the height and width of the attacked images, {size}.",
    )
    planes = values.reshape(-1, *size)
    require(
        set(planes.unique().tolist()) - {0} in (set(), {1}, {255}),
        "mask must be boolean, or hold only 0 and 1, or 0 and 255.",
    )
    require((planes == planes[0]).all(), "mask differs between channels or images, but one mask applies to them all.")
    return planes[0, ..., None]


def load_mask(source: object, size: tuple[int, int]) -> Tensor:
    """Return the boolean mask of height and width `size` that `source`, a path or an array, selects."""
    if isinstance(source, str | os.PathLike):
        name = f"--mask {source}"
        pixels = _read_pixels(Path(source).expanduser(), name)
    else:
        name = "mask"
        pixels = _convert_array(source, size)
    height, width, _ = pixels.shape
    require(
        (height, width) == size,
        f"{name} is {height}x{width} pixels, but the attacked images are {size[0]}x{size[1]} (height x width).",
    )
    require((pixels.isfinite() & (pixels >= 0)).all(), f"{name} has negative or non-finite values.")
    require(pixels.max() > 0, f"{name} is empty: all of its values are zero, so no pixel could change.")
    return _binarize(pixels, name)
