"""Decodes image files with Pillow, the reference that every loader must match."""

import io
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageStat

from fastadv.data.content_hash import hash_bytes, hash_pixels
from fastadv.data.embedded_files import ImagePath, read_file
from fastadv.data.resize_rule import ResizeRule
from fastadv.errors import InputError, require, summarize_error

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
"""An allowlist, because Pillow decodes some other formats with external programs."""
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_START_OF_SCAN = 0xDA
_JPEG_SEGMENT_MARKERS = frozenset(range(0xC0, 0xFF)) - frozenset(range(0xD0, 0xDA))
_PNG_BIT_DEPTH_OFFSET = 24
_MIN_LIGHT_FOREGROUND_LUMA = 224
UINT16_MAX = 2**16 - 1


class ImageTooLargeError(InputError):
    pass


class ImageMetadata(NamedTuple):
    height: int
    width: int
    checksum: int
    """CRC-32 of the file, for the data fingerprint."""
    content_hash: int
    """Of the file for a JPEG, which is not decoded at full size; otherwise of the pixels."""
    needs_transcoding: bool
    """Whether DALI would reject the file or decode it differently from Pillow."""
    max_16_bit_value: int = 0
    """0 unless the file has 16-bit samples."""
    is_16_bit_color: bool = False
    """Pillow reads only the high byte of such a file."""


METADATA_DTYPE = np.dtype(list(zip(ImageMetadata._fields, ("i4", "i4", "u4", "u8", "?", "u2", "?"), strict=True)))


class DecodeRequest(NamedTuple):
    path: ImagePath
    metadata: ImageMetadata
    box: Sequence[float]
    """Top, left, bottom and right of the crop, after EXIF orientation."""
    flip: bool
    size: tuple[int, int]
    """Output height and width."""
    white_level: int
    resize_rule: ResizeRule | None = None
    """Replaces the crop and the resize."""


def get_thread_count() -> int:
    """torchrun sets OMP_NUM_THREADS=1, so under it each rank takes its fraction of the node's CPUs instead."""
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return torch.get_num_threads()
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cpu_count // int(os.environ["LOCAL_WORLD_SIZE"]), 1)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Pillow and file reads release the GIL. Items are chunked, since a task costs more than a small image."""
    if thread_count == 1:
        return [function(item) for item in items]
    chunk_size = max(1, min(len(items) // thread_count, 256))

    def map_chunk(start: int) -> list[Result]:
        return [function(item) for item in items[start : start + chunk_size]]

    with ThreadPoolExecutor(thread_count) as pool:
        chunks = pool.map(map_chunk, range(0, len(items), chunk_size))
        return [result for chunk in chunks for result in chunk]


def open_image(source: str | io.BytesIO) -> Image.Image:
    Image.init()
    return Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN])


def _is_16_bit_gray(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _composite_on_background(image: Image.Image) -> Image.Image:
    """The background is white, or black if the visible pixels are nearly white themselves."""
    foreground = image.convert("RGBA")
    alpha = foreground.getchannel("A")
    is_light = alpha.getbbox() is not None and (
        ImageStat.Stat(foreground.convert("L"), alpha).mean[0] >= _MIN_LIGHT_FOREGROUND_LUMA
    )
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, foreground)


def convert_to_rgb(image: Image.Image, white_level: int = UINT16_MAX) -> Image.Image:
    """Apply the orientation and transparency, and convert to 8-bit RGB. `white_level` scales 16-bit gray images."""
    ImageOps.exif_transpose(image, in_place=True)
    if _is_16_bit_gray(image):  # Pillow's own conversion clips these at 255.
        levels = (np.asarray(image) * (255 / white_level)).round().clip(0, 255)
        image = Image.fromarray(levels.astype(np.uint8))
    require(image.mode not in ("I", "F"), "it has 32-bit pixels, whose white level is unknown")
    if image.has_transparency_data:
        image = _composite_on_background(image)
    return image.convert("RGB")


def _has_contiguous_segments(content: bytes) -> bool:
    """Whether a JPEG's header has no stray bytes between its segments. Pillow skips them, and DALI fails."""
    offset = 2
    while offset + 4 <= len(content) and content[offset] == 0xFF and content[offset + 1] in _JPEG_SEGMENT_MARKERS:
        if content[offset + 1] == _JPEG_START_OF_SCAN:
            return True
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return False


def _get_orientation(image: Image.Image) -> int:
    """From EXIF or XMP. Decoders parse these differently, so DALI never applies an orientation itself."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _inspect_jpeg(image: Image.Image, content: bytes) -> ImageMetadata:
    orientation = _get_orientation(image)
    height, width = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
    is_supported = orientation == 1 and image.mode in ("RGB", "L") and _has_contiguous_segments(content)
    image.draft(None, (1, 1))
    convert_to_rgb(image)
    return ImageMetadata(height, width, zlib.crc32(content), hash_bytes(content), needs_transcoding=not is_supported)


def _inspect_other_format(image: Image.Image, content: bytes) -> ImageMetadata:
    png_bit_depth = content[_PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else None
    # On a GPU, DALI rescales 2-bit and 4-bit PNGs twice.
    is_supported = (
        (image.format == "BMP" or png_bit_depth == 8)
        and image.mode in ("RGB", "L")
        and not image.has_transparency_data
        and _get_orientation(image) == 1
    )
    pixels = np.asarray(convert_to_rgb(image))
    is_16_bit_color = png_bit_depth == 16 and not _is_16_bit_gray(image)
    max_16_bit_value = 0
    if is_16_bit_color:
        max_16_bit_value = int(pixels.max()) << 8 | 0xFF
    elif _is_16_bit_gray(image):
        pixels = np.asarray(image).astype("<u2")[..., None]
        max_16_bit_value = int(pixels.max())
    return ImageMetadata(
        height=pixels.shape[0],
        width=pixels.shape[1],
        checksum=zlib.crc32(content),
        content_hash=hash_pixels(pixels),
        needs_transcoding=not is_supported,
        max_16_bit_value=max_16_bit_value,
        is_16_bit_color=is_16_bit_color,
    )


def inspect_image(path: ImagePath) -> ImageMetadata:
    """Decode the entire file, since a truncated file has a valid header."""
    try:
        content = read_file(path)
        with open_image(io.BytesIO(content)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format in _JPEG_FORMATS:
                return _inspect_jpeg(image, content)
            return _inspect_other_format(image, content)
    except Image.DecompressionBombError:
        raise ImageTooLargeError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise InputError("it is not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        raise InputError(summarize_error(error)) from error


def resize_image(
    image: Image.Image, box: Sequence[float], size: tuple[int, int], resize_rule: ResizeRule | None = None
) -> Image.Image:
    """`box` is the top, left, bottom and right of the crop. `resize_rule` replaces it."""
    if resize_rule:
        return resize_rule.resize_image(image, size)
    top, left, bottom, right = box
    return image.resize(size[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom))


def decode_image(request: DecodeRequest) -> np.ndarray:
    """Return the cropped, resized and flipped image as HWC RGB."""
    try:
        with open_image(io.BytesIO(read_file(request.path))) as image:
            rgb_image = convert_to_rgb(image, request.white_level)
            pixels = np.asarray(resize_image(rgb_image, request.box, request.size, request.resize_rule))
    except (OSError, ValueError) as error:
        raise InputError(f"{request.path} was modified or deleted: {summarize_error(error)}") from error
    return pixels[:, ::-1] if request.flip else pixels
