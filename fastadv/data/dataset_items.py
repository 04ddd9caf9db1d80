"""Converts the items of a Dataset, which are pairs or dicts holding tensors, arrays or PIL images."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import default_collate

from fastadv.data.arrays import convert_labels, make_dataset
from fastadv.data.content_hash import hash_pixels
from fastadv.data.dataset import ImageDataset, SourceInfo
from fastadv.data.decoding import convert_to_rgb, resize_image
from fastadv.data.fields import IMAGE_FIELDS, LABEL_FIELDS, find_field
from fastadv.data.image_files import compute_crops
from fastadv.data.image_folder import LoadOptions, infer_default_size, require_decodable_channels
from fastadv.data.transforms import to_grayscale
from fastadv.errors import InputError, require, summarize_error

ITEM_FORMAT = "Each item of the data must be (image, class index) or a dict of them, with tensors of one size"


@contextlib.contextmanager
def report_item_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (TypeError, RuntimeError, ValueError, KeyError) as error:
        raise InputError(f"{ITEM_FORMAT}: {summarize_error(error)}") from error


def unpack_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label of an item, or the images and the labels of a batch."""
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    if not isinstance(item, Mapping):
        raise InputError(f"{ITEM_FORMAT}, but one is a {type(item).__name__}.")
    keys = tuple(item)
    image_key = find_field(keys, IMAGE_FIELDS, "image", "an item")
    label_key = find_field(keys, LABEL_FIELDS, "label", "an item")
    return item[image_key], item[label_key]


def collate_items(items: Sequence[Any]) -> tuple[Any, Any]:
    """Like `default_collate`, but PIL images stay in a list, and other fields are dropped."""
    images, labels = map(list, zip(*map(unpack_item, items), strict=True))
    if isinstance(images[0], Image.Image):
        return images, default_collate(labels)
    if isinstance(images[0], list):  # `default_collate` would transpose nested lists.
        return torch.tensor(images), default_collate(labels)
    return default_collate(images), default_collate(labels)


def are_pil_images(images: Any) -> bool:
    return isinstance(images, list | tuple) and len(images) > 0 and isinstance(images[0], Image.Image)


def _copy_as_rgb(image: Image.Image) -> Image.Image:
    require(
        not image.mode.startswith(("I", "F")),
        f"A PIL image has the mode {image.mode}, whose white level is unknown. Convert it to a tensor in [0, 1].",
    )
    # `convert_to_rgb` alone would rotate the caller's image in place.
    return convert_to_rgb(ImageOps.exif_transpose(image))


def _convert_pil_images(images: Sequence[Image.Image], labels: np.ndarray, options: LoadOptions) -> ImageDataset:
    """Give the pixels that the same images give as files."""
    require_decodable_channels(options)
    images = [_copy_as_rgb(image) for image in images]
    source_sizes = [(image.height, image.width) for image in images]
    size = options.size or infer_default_size(source_sizes)
    boxes = compute_crops(np.array(source_sizes), size).boxes.tolist()
    resized = [resize_image(image, box, size, options.resize_rule) for image, box in zip(images, boxes, strict=True)]
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in resized]))
    if options.channels == 1:
        pixels = to_grayscale(pixels)
    hashes = np.array([hash_pixels(np.asarray(image)) for image in images], np.uint64)
    source = SourceInfo(compute_median_size(source_sizes), hashes)
    return ImageDataset(pixels, torch.from_numpy(convert_labels(labels, "labels")), source)


def convert_batch(batch: Any, options: LoadOptions, *, is_excerpt: bool) -> ImageDataset:
    images, labels = unpack_item(batch)
    labels = torch.as_tensor(labels)
    if labels.ndim == 0:  # With batch_size=None, a loader yields single samples.
        images, labels = collate_items([(images, labels)])
    if are_pil_images(images):
        return _convert_pil_images(images, labels.numpy(force=True), options)
    dataset = make_dataset(torch.as_tensor(images), labels, is_excerpt=is_excerpt)
    return dataset.convert_images(options.size, options.channels)


def fix_size(options: LoadOptions, example: ImageDataset) -> LoadOptions:
    """If `example` was converted, return options that convert other images to the same size."""
    return replace(options, size=example.shape[1:]) if example.source else options


def compute_median_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    heights, widths = zip(*sizes, strict=True)
    return statistics.median_low(heights), statistics.median_low(widths)


def concatenate_chunks(chunks: Sequence[ImageDataset]) -> ImageDataset:
    """Concatenate in-memory `chunks`, which must agree in shape and dtype."""
    if len(chunks) == 1:
        return chunks[0]
    for chunk in chunks:
        require_same_format(chunk, chunks[0])
    source = None
    if any(chunk.source for chunk in chunks):
        source_size = compute_median_size([chunk.get_source_size() for chunk in chunks])
        source = SourceInfo(source_size, np.concatenate([chunk.compute_content_hashes() for chunk in chunks]))
    pixels = torch.cat([chunk.read_pixels() for chunk in chunks])
    return ImageDataset(pixels, torch.cat([chunk.labels for chunk in chunks]), source)


def require_same_format(chunk: ImageDataset, example: ImageDataset) -> None:
    formats = [f"{dataset.read_pixels().dtype} of shape {dataset.shape}" for dataset in (example, chunk)]
    require(formats[0] == formats[1], f"{ITEM_FORMAT} and dtype, but they are {' and '.join(formats)}.")
