"""Keeps a method's `PerSample` state for every training image, and exchanges the batch's rows around each step."""

import torch
from torch import Tensor

from fastadv.data.batch_sampler import BatchSampler, DeviceEpochIndices
from fastadv.errors import require

MAX_STATE_BYTES = 4 * 2**30


class SampleStateStore:
    """The copies run outside the step's program, which therefore sees only batch-sized tensors."""

    def __init__(self, batch_rows: dict[str, Tensor], sampler: BatchSampler, device: torch.device) -> None:
        sample_count = len(sampler.dataset)
        byte_count = sample_count * sum(rows[0].nbytes for rows in batch_rows.values())
        require(
            byte_count <= MAX_STATE_BYTES,
            f"This method keeps state for each of the {sample_count:,} training images: {byte_count / 2**30:.1f} GiB, "
            f"above the limit of {MAX_STATE_BYTES / 2**30:g} GiB. Lower --limit or --image-size, or use liet.",
        )
        self._batch_rows = batch_rows
        self._epoch_indices = DeviceEpochIndices(sampler, device)
        self.tables = {name: rows[:1].repeat_interleave(sample_count, dim=0) for name, rows in batch_rows.items()}

    def _get_sample_indices(self, batch_index: int) -> Tensor:
        self._epoch_indices.prepare(batch_index)
        return self._epoch_indices.table[batch_index % len(self._epoch_indices.table)]

    def load_rows(self, batch_index: int) -> None:
        sample_indices = self._get_sample_indices(batch_index)
        for name, rows in self._batch_rows.items():
            rows.copy_(self.tables[name].index_select(0, sample_indices))

    def save_rows(self, batch_index: int) -> None:
        sample_indices = self._get_sample_indices(batch_index)
        for name, rows in self._batch_rows.items():
            self.tables[name].index_copy_(0, sample_indices, rows)
