"""Pixel values of unusual image files, through Pillow and through DALI."""

import os
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastadv.data.decoding import get_thread_count
from fastadv.data.image_folder import LoadOptions
from fastadv.data.sources import load_splits
from fastadv.errors import InputError
from tests.helpers import make_smooth_image, needs_dali, write_image_folder

GRADIENT = np.arange(256, dtype=np.uint8).reshape(16, 16)
DECODERS = [pytest.param(False, id="pillow"), pytest.param(True, id="dali", marks=needs_dali)]


@pytest.fixture
def class_directory():
    directory = Path("data/a")
    directory.mkdir(parents=True)
    return directory


def load_files(size=None, *, use_dali=False):
    files = load_splits("data", options=LoadOptions(size=size, test_only=True)).test.images
    return replace(files[torch.from_numpy(files.paths.argsort())], use_dali=use_dali)


def write_png(path, rows, size, bit_depth, color_type):
    chunks = [
        b"IHDR" + struct.pack(">2I5B", size, size, bit_depth, color_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    encoded = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


@pytest.mark.parametrize("use_dali", DECODERS)
@pytest.mark.parametrize(("foreground", "expected"), [(0, 255 - GRADIENT), (255, GRADIENT)], ids=["black", "white"])
def test_transparent_background_contrasts_with_foreground(class_directory, foreground, expected, use_dali):
    Image.fromarray(np.dstack([np.full_like(GRADIENT, foreground)] * 3 + [GRADIENT])).save(class_directory / "0.png")
    assert np.array_equal(load_files(use_dali=use_dali).read_pixels()[0, ..., 0], expected)


@pytest.mark.parametrize("use_dali", DECODERS)
@pytest.mark.parametrize(("bit_depth", "suffix"), [(8, "png"), (10, "tif"), (12, "png"), (16, "png"), (16, "pgm")])
def test_16_bit_files_share_the_white_level_of_their_bit_depth(class_directory, bit_depth, suffix, use_dali):
    expected = np.stack([GRADIENT, GRADIENT // 32])
    for index, pixels in enumerate(expected):
        samples = (pixels / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
        Image.fromarray(samples).save(class_directory / f"{index}.{suffix}")
    assert np.array_equal(load_files(use_dali=use_dali).read_pixels()[..., 0], expected)


def test_12_bit_color_png_is_rejected(class_directory):
    samples = np.dstack([GRADIENT.astype(int) * 16] * 3).astype(">u2")
    write_png(class_directory / "0.png", samples, 16, bit_depth=16, color_type=2)
    with pytest.raises(InputError, match="only 12 bits"):
        load_files()


@pytest.mark.parametrize(("bit_depth", "packed_byte"), [(2, 0b01010101), (4, 0x55)])
def test_low_bit_depth_png_is_decoded_by_pillow(class_directory, bit_depth, packed_byte):
    write_png(class_directory / "0.png", np.full((8, bit_depth), packed_byte, np.uint8), 8, bit_depth, color_type=0)
    files = load_files()
    assert files.metadata["needs_transcoding"].all()
    assert files.read_pixels().unique().tolist() == [85]


@pytest.mark.parametrize("use_dali", DECODERS)
def test_unusual_jpeg_headers_decode_upright(class_directory, use_dali):
    image = make_smooth_image(0, 60, 90)
    image.save(class_directory / "0.jpg", quality=95)
    content = (class_directory / "0.jpg").read_bytes()
    (class_directory / "stray.jpg").write_bytes(content.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    rotated.save(class_directory / "xmp.jpg", quality=95, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    long_exif = b"Exif\0\0MM" + struct.pack(">HIHHHIII", 42, 8, 1, 274, 4, 1, 6, 0)
    rotated.save(class_directory / "long.jpg", quality=95, exif=long_exif)
    files = load_files((20, 30), use_dali=use_dali)
    assert files.metadata["needs_transcoding"].tolist() == [False, True, True, True]
    expected = np.asarray(image.resize((30, 20), Image.Resampling.BILINEAR), float)
    assert np.abs(files.read_pixels().numpy() - expected).mean((1, 2, 3)).max() < 1.5


@needs_dali
def test_dali_output_is_independent_of_chunk_size(monkeypatch):
    from fastadv.data import dali_pipeline

    write_image_folder("data", {"a": 7}, side=40, suffix="jpg")
    files = load_files((8, 16), use_dali=True)
    expected = files.read_pixels()
    monkeypatch.setattr(dali_pipeline, "_MAX_CHUNK_BYTES", 3 * 40 * 40 * 3)
    assert dali_pipeline.choose_chunk_size(files.metadata) == 3
    assert torch.equal(files.read_pixels(), expected)


@pytest.mark.parametrize("use_dali", DECODERS)
def test_file_changed_after_validation_is_named(use_dali):
    write_image_folder("data", {"a": 3}, suffix="jpg")
    files = load_files(use_dali=use_dali)
    Path("data/a/1.jpg").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"1\.jpg"):
        files.read_pixels()
    Path("data/a/1.jpg").unlink()
    with pytest.raises(InputError, match=r"1\.jpg"):
        files.read_pixels()


def test_ranks_divide_the_cpus_under_torchrun(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert get_thread_count() == 16
