"""Composes a run's batches: the training set's loader, the extra data's, and then augmentation."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastadv.data.augmentation import Augmentation
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.dataset import Batch, ImageDataset
from fastadv.data.loaders.base import Loader
from fastadv.data.loaders.factory import LoaderName, make_loader, select_default_loader
from fastadv.distributed import get_distributed_context
from fastadv.instrumentation.module_state import set_training_mode
from fastadv.training.config import TrainingConfig
from fastadv_kernels.rng import FIRST_ROW, offset_key

_EXTRA_STREAM_OFFSET = 2**30
_AUGMENTATION_STREAM_OFFSET = 2**30 + 1
"""Methods number their random streams from 1, and never reach these."""
_EXTRA_SEED_OFFSET = 2**32
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def _select_extra_rows(batch_size: int, extra_row_count: int) -> Tensor:
    """Return a mask over the global batch: a low-discrepancy sequence, since methods take prefixes and strides."""
    positions = (torch.arange(batch_size, dtype=torch.float64) * _GOLDEN_RATIO).frac()
    return positions.argsort().argsort() < extra_row_count


class _Source(NamedTuple):
    loader: Loader
    row_offset: int
    """This rank's first row in the source's own batch, minus its first row in the global batch."""
    stream_offset: int


def _select_source_rows(sampler: BatchSampler, is_source_row: Tensor) -> BatchSampler:
    """Return `sampler` for only the rows of the global batch that `is_source_row` marks."""
    start = int(is_source_row[: sampler.local_rows.start].sum())
    stop = int(is_source_row[: sampler.local_rows.stop].sum())
    return replace(sampler, batch_size=int(is_source_row.sum()), rows=slice(start, stop))


def _select_extra_loader(extra_set: ImageDataset, config: TrainingConfig, device: torch.device) -> LoaderName:
    name = select_default_loader(extra_set, device, config.crop_scale)
    if config.loader == "torch" and name == "dali":
        return "torch"
    return name


class _MixedLoader:
    """Fills fixed rows of the global batch from the extra data, and the others from the training set."""

    def __init__(
        self, sampler: BatchSampler, extra_set: ImageDataset, config: TrainingConfig, device: torch.device
    ) -> None:
        is_extra = _select_extra_rows(sampler.batch_size, config.count_extra_rows(sampler.batch_size))
        extra_sampler = replace(sampler, dataset=extra_set, seed=sampler.seed + _EXTRA_SEED_OFFSET)
        specifications = [
            (config.loader or "resident", _select_source_rows(sampler, ~is_extra), 0),
            (
                _select_extra_loader(extra_set, config, device),
                _select_source_rows(extra_sampler, is_extra),
                _EXTRA_STREAM_OFFSET,
            ),
        ]
        self._sources = []
        for loader_name, source_sampler, stream_offset in specifications:
            if source_sampler.local_batch_size:
                loader = make_loader(loader_name, source_sampler, device)
                row_offset = source_sampler.local_rows.start - sampler.local_rows.start
                self._sources.append(_Source(loader, row_offset, stream_offset))
        # Each local row's index in the concatenation of the sources' batches.
        self._row_indices = is_extra[sampler.local_rows].argsort(stable=True).argsort().to(device)

    def prepare(self, batch_index: int) -> None:
        for source in self._sources:
            source.loader.prepare(batch_index)

    def get_batch(self, batch_index: Tensor, key: Tensor, stream: int) -> Batch:
        batches = [
            loader.get_batch(batch_index, offset_key(key, FIRST_ROW, row_offset), stream + stream_offset)
            for loader, row_offset, stream_offset in self._sources
        ]
        # In NHWC, the result stays channels_last.
        pixels = torch.cat([batch.images.permute(0, 2, 3, 1) for batch in batches]).index_select(0, self._row_indices)
        labels = torch.cat([batch.labels for batch in batches]).index_select(0, self._row_indices)
        return Batch(pixels.permute(0, 3, 1, 2), labels)

    def close(self) -> None:
        for source in self._sources:
            source.loader.close()


class _AugmentingLoader:
    def __init__(self, loader: Loader, augmentation: Augmentation) -> None:
        self._loader = loader
        self._augmentation = augmentation

    def prepare(self, batch_index: int) -> None:
        self._loader.prepare(batch_index)

    def get_batch(self, batch_index: Tensor, key: Tensor, stream: int) -> Batch:
        batch = self._loader.get_batch(batch_index, key, stream)
        return self._augmentation.augment_batch(batch, key, stream + _AUGMENTATION_STREAM_OFFSET)

    def close(self) -> None:
        self._loader.close()


def build_sampler(dataset: ImageDataset, config: TrainingConfig) -> BatchSampler:
    distributed_context = get_distributed_context()
    return BatchSampler(
        dataset,
        config.fit_batch_size(len(dataset), distributed_context.world_size),
        config.seed,
        config.crop_padding,
        config.flip,
        config.crop_scale,
        distributed_context,
        class_balanced=config.class_balanced,
    )


@torch.no_grad()
def _build_augmentation(config: TrainingConfig, module: nn.Module, images: Tensor) -> Augmentation:
    augmentation = Augmentation()
    if config.has_augmentation("color-jitter"):
        augmentation = replace(augmentation, jitter_strength=config.jitter_strength)
    if config.has_augmentation("cutout"):
        augmentation = replace(augmentation, cutout_size=config.cutout_size)
    if config.has_augmentation("cutmix"):
        # The training labels need not include the model's last class.
        with set_training_mode(module, False):
            augmentation = replace(augmentation, cutmix_class_count=module(images[:2]).shape[1])
    return augmentation


def build_batch_pipeline(
    sampler: BatchSampler, extra_set: ImageDataset | None, config: TrainingConfig, module: nn.Module, images: Tensor
) -> Loader:
    """`images` is an example input of `module`, on the training device."""
    loader: Loader
    if extra_set is None:
        loader = make_loader(config.loader or "resident", sampler, images.device)
    else:
        loader = _MixedLoader(sampler, extra_set, config, images.device)
    return _AugmentingLoader(loader, _build_augmentation(config, module, images))
