"""Selects the samples and crops of each batch, so that all loaders yield the same batches."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastadv.data.dataset import ImageDataset
from fastadv.data.image_files import Crops, ImageFiles
from fastadv.distributed import SINGLE_PROCESS, DistributedContext


def _sample_balanced_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return at least `len(labels)` shuffled indices, equally many per class. Repeats are as few as possible."""
    class_sizes = np.bincount(labels)
    class_sizes = class_sizes[class_sizes > 0]
    samples_per_class = math.ceil(len(labels) / len(class_sizes))
    indices_by_class = np.split(labels.argsort(kind="stable"), class_sizes.cumsum()[:-1])
    samples = [np.resize(rng.permutation(indices), samples_per_class) for indices in indices_by_class]
    return rng.permutation(np.concatenate(samples))


@dataclass(frozen=True)
class BatchSampler:
    """A pure function of the batch index. Each epoch is reshuffled and drops its last incomplete batch."""

    dataset: ImageDataset
    batch_size: int
    """Global: the sum over all ranks."""
    seed: int
    padding: int = 0
    flip: bool = False
    crop_scale: float = 1.0
    distributed_context: DistributedContext = SINGLE_PROCESS
    class_balanced: bool = False
    rows: slice | None = None
    """This rank's shard, where the ranks' shards differ in size."""
    _cached_orders: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def batches_per_epoch(self) -> int:
        return len(self.dataset) // self.batch_size

    @property
    def local_batch_size(self) -> int:
        return self.local_rows.stop - self.local_rows.start

    @property
    def local_rows(self) -> slice:
        """This rank's shard of each batch."""
        shard_size = self.batch_size // self.distributed_context.world_size
        start = self.distributed_context.rank * shard_size
        return self.rows or slice(start, start + shard_size)

    def _get_epoch_order(self, epoch: int) -> np.ndarray:
        order = self._cached_orders.get(epoch)
        if order is None:
            rng = np.random.default_rng([self.seed, epoch])
            if self.class_balanced:
                order = _sample_balanced_order(self.dataset.labels.numpy(), rng)
            else:
                order = rng.permutation(len(self.dataset))
            # Two epochs stay cached, since a prefetcher reaches the next one before the step does.
            for cached_epoch in self._cached_orders.keys() - {epoch - 1, epoch + 1}:
                self._cached_orders.pop(cached_epoch, None)
            self._cached_orders[epoch] = order
        return order

    def get_epoch_indices(self, epoch: int) -> Tensor:
        """Return this rank's sample indices, one row per batch."""
        indices = torch.from_numpy(self._get_epoch_order(epoch)[: self.batches_per_epoch * self.batch_size])
        return indices.view(-1, self.batch_size)[:, self.local_rows]

    def get_sample_indices(self, batch_index: int) -> Tensor:
        epoch, index_in_epoch = divmod(batch_index, self.batches_per_epoch)
        return self.get_epoch_indices(epoch)[index_in_epoch]

    def sample_crops(self, files: ImageFiles, batch_index: int) -> Crops:
        uniforms = np.random.default_rng([self.seed, batch_index, 1]).random((self.batch_size, 4))
        return files.compute_crops(uniforms[self.local_rows], self.crop_scale, flip=self.flip)


class DeviceEpochIndices:
    """One epoch's sample indices on the device. `table` keeps its address, so a replayed program can read it."""

    def __init__(self, sampler: BatchSampler, device: torch.device) -> None:
        self._sampler = sampler
        self._epoch = 0
        self.table = sampler.get_epoch_indices(0).to(device, memory_format=torch.contiguous_format, copy=True)

    def prepare(self, batch_index: int) -> None:
        if (epoch := batch_index // len(self.table)) != self._epoch:
            self.table.copy_(self._sampler.get_epoch_indices(epoch))
            self._epoch = epoch
