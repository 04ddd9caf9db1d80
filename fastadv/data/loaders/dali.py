"""Streams training batches through DALI."""

import itertools
from collections.abc import Generator

import torch
from torch import Tensor

from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.dali_pipeline import decode_batches, transfer_batches
from fastadv.data.decoding import DecodeRequest
from fastadv.data.image_files import ImageFiles


def stream_with_dali(sampler: BatchSampler, start_index: int, device: torch.device) -> Generator[Tensor, None, None]:
    images = sampler.dataset.images
    batch_indices = itertools.count(start_index)
    if not isinstance(images, ImageFiles):
        pixels = sampler.dataset.read_pixels()
        arrays = (pixels[sampler.get_sample_indices(index)].contiguous().numpy() for index in batch_indices)
        yield from transfer_batches(arrays, sampler.local_batch_size, device)
        return

    def build_requests(batch_index: int) -> list[DecodeRequest]:
        files = images[sampler.get_sample_indices(batch_index)]
        return files.build_requests(sampler.sample_crops(files, batch_index))

    for pixels in decode_batches(map(build_requests, batch_indices), images.metadata, images.size, device):
        yield images.convert_from_rgb(pixels)
