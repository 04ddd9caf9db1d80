"""64-bit hashes of image content. Runs store them, so their values must not change between versions."""

import hashlib

import numpy as np

_QUANTIZATION_TOLERANCE = 1e-3


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def hash_pixels(pixels: np.ndarray) -> int:
    """Hash an HWC image. 8-bit values hash equally as uint8 and as floats, and gray as one channel and as three."""
    if pixels.dtype.kind == "f":
        scaled = pixels * 255
        rounded = scaled.round()
        if np.abs(scaled - rounded).max() < _QUANTIZATION_TOLERANCE:
            pixels = rounded.astype(np.uint8)
    if all((pixels[..., channel] == pixels[..., 0]).all() for channel in range(1, pixels.shape[-1])):
        pixels = pixels[..., :1]
    return hash_bytes(str(pixels.shape).encode() + pixels.tobytes())
