"""Reads a map-style Dataset by index: into memory if it is small and deterministic, and otherwise on demand."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fastadv.console import log_info, log_warning
from fastadv.data.dataset import ImageDataset, SourceInfo
from fastadv.data.dataset_items import (
    collate_items,
    compute_median_size,
    concatenate_chunks,
    convert_batch,
    fix_size,
    report_item_errors,
    require_same_format,
)
from fastadv.data.host_memory import require_host_memory
from fastadv.data.image_folder import LoadOptions
from fastadv.data.item_seeding import FIXED_DRAW, Draw, preserve_rng_states, seed_item, serialize_rng_states
from fastadv.data.lazy_images import LazyImages
from fastadv.data.workers import WorkerOptions, map_in_workers
from fastadv.errors import require

_MAX_CACHED_BYTES = 2**30
_MAX_CHUNK_SIZE = 256
_MAX_CHUNK_BYTES = 2**26
_PROBE_SIZE = 16
_MIN_LOGGED_ITEM_COUNT = 20_000


class _Chunk(NamedTuple):
    dataset: ImageDataset
    used_rng: bool


class _UnexpectedRandomnessError(Exception):
    """An item outside the probe drew from a global generator."""


@dataclass(frozen=True)
class ItemReader:
    """Reads items by their position in `keys`."""

    dataset: Any
    keys: Sequence[Any]
    """The indices that the user's sampler can select, in ascending order."""
    collate_fn: Callable[[list[Any]], Any]
    workers: WorkerOptions
    options: LoadOptions
    is_random: bool = False
    is_reproducible: bool = True
    chunk_size: int = _PROBE_SIZE

    def read_batch(self, positions: np.ndarray, draw: Draw = FIXED_DRAW) -> Any:
        if type(self.dataset) is TensorDataset and self.collate_fn is collate_items:
            return self.dataset[torch.tensor([self.keys[position] for position in positions.tolist()])]
        items = []
        for position in positions.tolist():
            # Seeding costs more than reading a small item.
            if self.is_random:
                seed_item(draw, position)
            items.append(self.dataset[self.keys[position]])
        return self.collate_fn(items)

    def read_chunk(self, positions: np.ndarray, draw: Draw = FIXED_DRAW, *, is_excerpt: bool = True) -> _Chunk:
        with preserve_rng_states(), report_item_errors():
            initial_states = serialize_rng_states()
            dataset = convert_batch(self.read_batch(positions, draw), self.options, is_excerpt=is_excerpt)
            return _Chunk(dataset, used_rng=serialize_rng_states() != initial_states)

    def split_into_chunks(self, positions: np.ndarray) -> list[np.ndarray]:
        return [positions[start : start + self.chunk_size] for start in range(0, len(positions), self.chunk_size)]

    def iterate_chunks(self, positions: np.ndarray) -> Iterator[ImageDataset]:
        """Yield the fixed draw of `positions`."""
        for chunk in map_in_workers(self.read_chunk, self.split_into_chunks(positions), self.workers):
            if chunk.used_rng and not self.is_random:
                raise _UnexpectedRandomnessError
            dataset = chunk.dataset
            if self.workers.num_workers:  # A tensor from a worker holds a file descriptor open.
                dataset = replace(dataset, images=dataset.read_pixels().clone(), labels=dataset.labels.clone())
            yield dataset

    def call_in_worker[Result](self, function: Callable[[np.ndarray], Result], positions: np.ndarray) -> Result:
        """A Dataset that opens its files on first use must not be read before its workers are forked."""
        workers = self.workers._replace(num_workers=min(self.workers.num_workers, 1))
        (result,) = map_in_workers(function, [positions], workers)
        return result


@dataclass(frozen=True)
class _ScannedReader:
    """The `PixelReader` of a Dataset. Each read is checked against what the scan recorded."""

    items: ItemReader
    positions: np.ndarray
    labels: Tensor
    hashes: np.ndarray | None
    """Given for an evaluated split, whose pixels must not change."""

    @property
    def workers(self) -> WorkerOptions:
        return self.items.workers

    @property
    def is_random(self) -> bool:
        return self.items.is_random

    @property
    def is_reproducible(self) -> bool:
        return self.items.is_reproducible

    def _require_recorded_labels(self, dataset: ImageDataset, rows: np.ndarray) -> None:
        require(
            torch.equal(dataset.labels, self.labels[rows]),
            "The Dataset's labels changed between reads. An index must keep its label, and collate_fn the order.",
        )

    def read_fixed_draw(self, rows: np.ndarray) -> Tensor:
        chunk_positions = self.items.split_into_chunks(self.positions[rows])
        workers = self.workers._replace(num_workers=min(self.workers.num_workers, len(chunk_positions)))
        chunks = map_in_workers(self.items.read_chunk, chunk_positions, workers)
        dataset = concatenate_chunks([chunk.dataset for chunk in chunks])
        self._require_recorded_labels(dataset, rows)
        require(
            self.hashes is None or np.array_equal(dataset.compute_content_hashes(), self.hashes[rows]),
            "The Dataset's pixels changed between reads, so it cannot be evaluated. Remove its random transforms.",
        )
        return dataset.read_pixels()

    def read_training_draw(self, rows: np.ndarray, seed: int, batch_index: int) -> Tensor:
        chunk_positions = self.items.split_into_chunks(self.positions[rows])
        chunks = [self.items.read_chunk(positions, Draw(seed, batch_index)) for positions in chunk_positions]
        dataset = concatenate_chunks([chunk.dataset for chunk in chunks])
        self._require_recorded_labels(dataset, rows)
        return dataset.read_pixels()


class _Probe(NamedTuple):
    example: ImageDataset
    is_random: bool
    is_reproducible: bool


def _probe_items(reader: ItemReader, positions: np.ndarray) -> _Probe:
    example, used_rng = reader.read_chunk(positions, is_excerpt=False)
    if used_rng:
        reader = replace(reader, is_random=True)
        example = reader.read_chunk(positions).dataset
    is_reproducible = torch.equal(example.read_pixels(), reader.read_chunk(positions).dataset.read_pixels())
    return _Probe(example, used_rng or not is_reproducible, is_reproducible)


def _scan_items(reader: ItemReader, positions: np.ndarray, example: ImageDataset, *, is_training: bool) -> ImageDataset:
    """Read each item once to check it, and keep only its label and its hash."""
    labels = torch.empty(len(positions), dtype=torch.int64)
    hashes = np.empty(len(positions), np.uint64)
    source_sizes = []
    starts = range(0, len(positions), reader.chunk_size)
    for start, chunk in zip(starts, reader.iterate_chunks(positions), strict=True):
        rows = slice(start, start + reader.chunk_size)
        require_same_format(chunk, example)
        require(len(chunk) == len(positions[rows]), "A streamed Dataset's collate_fn must return one sample per item.")
        labels[rows] = chunk.labels
        hashes[rows] = chunk.compute_content_hashes()
        source_sizes.append(chunk.get_source_size())
    scanned_reader = _ScannedReader(reader, positions, labels, None if is_training else hashes)
    images = LazyImages(scanned_reader, np.arange(len(positions)), tuple(example.images.shape[1:]))
    return ImageDataset(images, labels, SourceInfo(compute_median_size(source_sizes), hashes))


def _read_items(reader: ItemReader, positions: np.ndarray, example: ImageDataset, *, is_training: bool) -> ImageDataset:
    byte_count = example[:1].read_pixels().nbytes * len(positions)
    if is_training:
        is_cached = byte_count <= _MAX_CACHED_BYTES and not reader.is_random
    else:
        is_cached = byte_count <= _MAX_CACHED_BYTES or not reader.is_reproducible
    if not (is_cached or reader.options.in_memory):
        return _scan_items(reader, positions, example, is_training=is_training)
    # Concatenation needs a second copy.
    require_host_memory(2 * byte_count, "Reading the Dataset", "Pass limit, or give an image directory.")
    return concatenate_chunks(list(reader.iterate_chunks(positions)))


def read_map_dataset(reader: ItemReader, positions: np.ndarray, *, is_training: bool) -> ImageDataset:
    probe_rows = np.unique(np.linspace(0, len(positions) - 1, _PROBE_SIZE).astype(int))
    probe = reader.call_in_worker(partial(_probe_items, reader), positions[probe_rows])
    item_bytes = max(probe.example[:1].read_pixels().nbytes, 3 * math.prod(probe.example.get_source_size()))
    reader = replace(
        reader,
        options=fix_size(reader.options, probe.example),
        is_random=probe.is_random,
        is_reproducible=probe.is_reproducible,
        chunk_size=min(max(_MAX_CHUNK_BYTES // item_bytes, 1), _MAX_CHUNK_SIZE),
    )
    if len(positions) > _MIN_LOGGED_ITEM_COUNT and not reader.options.in_memory:
        log_info(f"Checking {len(positions):,} items of the Dataset.")
    try:
        dataset = _read_items(reader, positions, probe.example, is_training=is_training)
    except _UnexpectedRandomnessError:
        reader = replace(reader, is_random=True)
        dataset = _read_items(reader, positions, probe.example, is_training=is_training)
    if is_training and not reader.is_reproducible:
        log_warning("The Dataset's transforms have their own random generator, so a resumed run will not be exact.")
    if reader.is_random and not is_training:
        log_warning("The evaluated Dataset has random transforms. One fixed draw of them is scored.")
    return dataset
