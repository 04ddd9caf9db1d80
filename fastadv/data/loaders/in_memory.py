"""Assembles training batches from a data set that is resident in device memory."""

import torch
from torch import Tensor

from fastadv.data.batch_sampler import BatchSampler, DeviceEpochIndices
from fastadv.data.dataset import Batch
from fastadv_kernels import assemble_batch


class InMemoryLoader:
    def __init__(self, sampler: BatchSampler, device: torch.device) -> None:
        self._sampler = sampler
        self._images = sampler.dataset.read_pixels().contiguous().to(device)
        self._labels = sampler.dataset.labels.to(device)
        self._epoch_indices = DeviceEpochIndices(sampler, device)

    def prepare(self, batch_index: int) -> None:
        self._epoch_indices.prepare(batch_index)

    def get_batch(self, batch_index: Tensor, key: Tensor, stream: int) -> Batch:
        table = self._epoch_indices.table
        sample_indices = table.index_select(0, (batch_index % len(table)).view(1))[0]
        images = assemble_batch(self._images, sample_indices, key, stream, self._sampler.padding, self._sampler.flip)
        return Batch(images, self._labels.index_select(0, sample_indices))

    def close(self) -> None:
        pass
