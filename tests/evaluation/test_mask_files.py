from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fastadv.errors import InputError
from fastadv.evaluation.mask_files import load_mask

SIZE = (20, 24)
EXPECTED = np.zeros(SIZE, bool)
EXPECTED[3:10, 5:14] = True
EXPECTED[15, 2:20] = True


def draw_mask(foreground, background, dtype=np.uint8):
    is_selected = EXPECTED[..., None] if np.ndim(foreground) else EXPECTED
    return Image.fromarray(np.where(is_selected, foreground, background).astype(dtype))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("1-bit.png", Image.fromarray(EXPECTED)),
        ("gray.png", draw_mask(255, 0)),
        ("labels.png", draw_mask(1, 0)),
        ("rgb.bmp", draw_mask((255, 255, 255), 0)),
        ("blue.png", draw_mask((0, 0, 255), 0)),
        ("palette.png", draw_mask((128, 0, 0), 0).quantize(2)),
        ("palette.gif", draw_mask(255, 0)),
        ("opaque.png", draw_mask((255, 255, 255, 255), (0, 0, 0, 255))),
        ("alpha.png", draw_mask((255, 255, 255, 255), (255, 255, 255, 0))),
        ("overlay.png", draw_mask((255, 0, 0, 90), 0)),
        ("16-bit.png", draw_mask(65535, 300, np.uint16)),
        ("16-bit-labels.png", draw_mask(1, 0, np.uint16)),
        ("float.tiff", draw_mask(1, 0, np.float32)),
        ("gray.jpg", draw_mask(255, 0)),
        ("rgb.jpg", draw_mask((255, 255, 255), 0)),
        ("green.jpg", draw_mask((0, 255, 0), 0)),
    ],
)
def test_mask_file_formats_give_the_same_mask(name, image):
    image.save(name)
    assert np.array_equal(load_mask(name, SIZE), EXPECTED)


def test_antialiased_outline_is_thresholded_at_half():
    image = Image.new("L", (96, 80))
    ImageDraw.Draw(image).ellipse((10, 10, 70, 60), fill=255)
    image = image.reduce(4)
    image.save("mask.png")
    assert np.array_equal(load_mask("mask.png", SIZE), np.asarray(image) > 127)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (draw_mask(0, 0), "is empty"),
        (draw_mask(255, 0).transpose(Image.Transpose.ROTATE_90), "is 24x20 pixels, but the attacked images are 20x24"),
        (draw_mask((0, 0, 0, 255), 0), "only black and transparent"),
        (draw_mask((255, 0, 0), 255), "is ambiguous"),
        (draw_mask((0, 0, 255), 255), "is ambiguous"),
        (draw_mask(255, 110), "is ambiguous"),
        (Image.linear_gradient("L").resize(SIZE[::-1]), "is ambiguous"),
        (Image.fromarray(np.random.default_rng(0).integers(256, size=SIZE, dtype=np.uint8)), "is ambiguous"),
    ],
)
def test_invalid_mask_file_is_refused(image, message):
    image.save("mask.png")
    with pytest.raises(InputError, match=f"--mask mask.png .*{message}"):
        load_mask("mask.png", SIZE)


def test_unreadable_mask_file_is_refused():
    with pytest.raises(InputError, match="does not exist"):
        load_mask("mask.png", SIZE)
    Path("mask.png").write_text("text")
    with pytest.raises(InputError, match="cannot be read as an image"):
        load_mask("mask.png", SIZE)


def test_array_layouts_give_the_same_mask():
    tensor = torch.from_numpy(EXPECTED)
    for array in (EXPECTED, 255 * EXPECTED[..., None].repeat(3, 2), tensor[None], tensor.float().expand(1, 3, -1, -1)):
        assert torch.equal(load_mask(array, SIZE), tensor)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (EXPECTED.T, "has shape"),
        (0.5 * EXPECTED, "must be boolean"),
        (np.stack([EXPECTED, ~EXPECTED]), "differs between channels"),
        (np.zeros(SIZE), "is empty"),
        ({}, "must be a path"),
    ],
)
def test_invalid_mask_array_is_refused(array, message):
    with pytest.raises(InputError, match=message):
        load_mask(array, SIZE)
