"""Reads a DataLoader that cannot be read by index into memory, in one pass."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastadv.data.dataset import ImageDataset
from fastadv.data.dataset_items import concatenate_chunks, convert_batch, fix_size, report_item_errors
from fastadv.data.host_memory import require_host_memory
from fastadv.data.image_folder import LoadOptions
from fastadv.data.item_seeding import FIXED_DRAW, preserve_rng_states, seed_item
from fastadv.errors import require


def _convert_batches(batches: Iterable[Any], options: LoadOptions) -> Iterator[ImageDataset]:
    for index, batch in enumerate(batches):
        chunk = convert_batch(batch, options, is_excerpt=index > 0)
        options = fix_size(options, chunk)
        # A tensor from a worker holds a file descriptor open.
        yield replace(chunk, images=chunk.read_pixels().clone(), labels=chunk.labels.clone())


def _collect_chunks(chunks: Iterable[ImageDataset], max_count: int | None) -> ImageDataset:
    """Keep a uniform sample of `max_count` images. A prefix would be biased if the stream is sorted by class."""
    rng = np.random.default_rng(0)
    kept_chunks: list[ImageDataset] = []
    kept_indices: list[int] = []
    priorities: list[float] = []
    total_count = 0

    def drop_surplus() -> None:
        rows = np.sort(np.argsort(priorities)[:max_count])
        kept_chunks[:] = [concatenate_chunks(kept_chunks)[torch.from_numpy(rows)]]
        kept_indices[:] = [kept_indices[row] for row in rows]
        priorities[:] = [priorities[row] for row in rows]

    for chunk in chunks:
        kept_chunks.append(chunk)
        kept_indices.extend(range(total_count, total_count + len(chunk)))
        priorities.extend(rng.random(len(chunk)).tolist())
        total_count += len(chunk)
        # Concatenation needs a second copy.
        byte_count = 2 * chunk[:1].read_pixels().nbytes * len(kept_indices)
        require_host_memory(
            byte_count, "Reading the Dataset", "Give a map-style Dataset or shards, which are streamed."
        )
        if max_count and len(kept_indices) > 2 * max_count:
            drop_surplus()
    require(total_count, "The Dataset or DataLoader yields no samples.")
    if not max_count or total_count <= max_count:
        return concatenate_chunks(kept_chunks)
    drop_surplus()
    return replace(kept_chunks[0], source_indices=torch.tensor(kept_indices))


def read_iterated_dataset(batches: Iterable[Any], options: LoadOptions, max_count: int | None) -> ImageDataset:
    with preserve_rng_states(), report_item_errors():
        seed_item(FIXED_DRAW, 0)
        return _collect_chunks(_convert_batches(batches, options), max_count)
