"""Chooses and builds a loader."""

import functools
import importlib
import math
from typing import Literal

import torch

from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.dataset import ImageDataset
from fastadv.data.image_files import ImageFiles
from fastadv.data.lazy_images import LazyImages
from fastadv.data.loaders.base import Loader
from fastadv.data.loaders.in_memory import InMemoryLoader
from fastadv.data.loaders.streaming import StreamingLoader, stream_with_torch
from fastadv.errors import require
from fastadv.types import MAX_SMALL_IMAGE_SIZE

LoaderName = Literal["resident", "dali", "torch"]
_MAX_DECODED_BYTES = 2**30
_MAX_GPU_MEMORY_FRACTION = 0.3


@functools.cache
def has_dali() -> bool:
    try:
        importlib.import_module("nvidia.dali")
    except ImportError:
        return False
    return True


def require_dali() -> None:
    require(has_dali(), "DALI is not installed. On Linux: pip install 'fastadv[dali]'. Or use --loader torch.")


def select_default_loader(dataset: ImageDataset, device: torch.device, crop_scale: float) -> LoaderName:
    if isinstance(dataset.images, LazyImages):
        return "torch"
    element_count = math.prod(dataset.images.shape)
    if isinstance(dataset.images, ImageFiles):
        if max(dataset.shape[1:]) <= MAX_SMALL_IMAGE_SIZE and element_count <= _MAX_DECODED_BYTES and crop_scale == 1:
            return "resident"
        return "dali" if has_dali() else "torch"
    if device.type != "cuda":
        return "resident"
    max_bytes = _MAX_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    return "resident" if element_count * dataset.images.element_size() <= max_bytes else "torch"


def make_loader(name: LoaderName, sampler: BatchSampler, device: torch.device) -> Loader:
    images = sampler.dataset.images
    if name == "resident":
        require(
            not (isinstance(images, LazyImages) and images.reader.is_random),
            "--loader resident would run the Dataset's random transforms only once. Use --loader torch.",
        )
        return InMemoryLoader(sampler, device)
    # A Dataset decodes its own images, which leaves no work for DALI.
    if name == "torch" or isinstance(images, LazyImages):
        return StreamingLoader(sampler, device, stream_with_torch)
    require_dali()
    from fastadv.data.loaders.dali import stream_with_dali

    return StreamingLoader(sampler, device, stream_with_dali)
