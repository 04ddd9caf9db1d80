"""Streams training batches from the host into static buffers, which a CUDA graph can read."""

import os
import sys
from collections.abc import Callable, Generator
from functools import partial

import torch
from torch import Tensor

from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.dataset import Batch
from fastadv.data.image_files import ImageFiles
from fastadv.data.lazy_images import LazyImages
from fastadv.data.workers import WorkerOptions, map_in_workers
from fastadv_kernels import assemble_batch

StreamFactory = Callable[[BatchSampler, int, torch.device], Generator[Tensor, None, None]]
"""Opens a generator of NHWC batches that starts at the given batch index."""
_MAX_WORKERS = 16


def _read_batch(sampler: BatchSampler, batch_index: int) -> Tensor:
    images = sampler.dataset.images[sampler.get_sample_indices(batch_index)]
    if isinstance(images, ImageFiles):
        return images.read_pixels(sampler.sample_crops(images, batch_index))
    if isinstance(images, LazyImages):
        return images.reader.read_training_draw(images.rows, sampler.seed, batch_index)
    return images


def _select_workers(sampler: BatchSampler) -> WorkerOptions:
    images = sampler.dataset.images
    if isinstance(images, LazyImages):
        return images.reader.workers
    # Spawned workers would run the user's script again, so platforms without fork decode in threads.
    if not isinstance(images, ImageFiles) or sys.platform != "linux":
        return WorkerOptions()
    cpus_per_rank = len(os.sched_getaffinity(0)) // sampler.distributed_context.world_size
    return WorkerOptions(min(max(cpus_per_rank, 1), _MAX_WORKERS))


def stream_with_torch(sampler: BatchSampler, start_index: int, device: torch.device) -> Generator[Tensor, None, None]:
    batch_indices = range(start_index, sys.maxsize)
    pin_memory = device.type == "cuda"
    return map_in_workers(partial(_read_batch, sampler), batch_indices, _select_workers(sampler), pin_memory=pin_memory)


class StreamingLoader:
    def __init__(self, sampler: BatchSampler, device: torch.device, open_stream: StreamFactory) -> None:
        self._sampler = sampler
        self._open_stream = open_stream
        example = sampler.dataset[:1].read_pixels()
        self._images = example.new_zeros((sampler.local_batch_size, *example.shape[1:]), device=device)
        self._labels = torch.zeros(sampler.local_batch_size, dtype=torch.int64, device=device)
        self._stream: Generator[Tensor, None, None] | None = None
        self._loaded_index: int | None = None

    def prepare(self, batch_index: int) -> None:
        if batch_index == self._loaded_index:
            return
        if self._stream is None or batch_index - 1 != self._loaded_index:
            self.close()
            self._stream = self._open_stream(self._sampler, batch_index, self._images.device)
        self._images.copy_(next(self._stream), non_blocking=True)
        self._labels.copy_(
            self._sampler.dataset.labels[self._sampler.get_sample_indices(batch_index)], non_blocking=True
        )
        self._loaded_index = batch_index

    def get_batch(self, batch_index: Tensor, key: Tensor, stream: int) -> Batch:
        # Image files are flipped while decoding.
        flip = self._sampler.flip and not isinstance(self._sampler.dataset.images, ImageFiles)
        sample_indices = torch.arange(len(self._images), device=self._images.device)
        images = assemble_batch(self._images, sample_indices, key, stream, self._sampler.padding, flip)
        return Batch(images, self._labels)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None
        self._loaded_index = None
