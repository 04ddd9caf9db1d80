"""Reads the samples that a PyTorch Dataset or DataLoader selects, each once and in index order."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from fastadv.console import log_warning
from fastadv.data.arrays import MAX_CLASSES
from fastadv.data.dataset import ImageDataset
from fastadv.data.dataset_items import are_pil_images, collate_items
from fastadv.data.hugging_face import get_label_names, is_hugging_face_dataset
from fastadv.data.image_folder import LoadOptions
from fastadv.data.item_seeding import preserve_rng_states
from fastadv.data.iterated_datasets import read_iterated_dataset
from fastadv.data.map_datasets import ItemReader, read_map_dataset
from fastadv.data.splitting import select_representative_indices
from fastadv.data.workers import WorkerOptions
from fastadv.distributed import get_distributed_context
from fastadv.errors import require

_BATCH_SIZE = 64
_MAX_DRAWS_PER_SAMPLE = 30
"""Ends an infinite sampler. A uniform one then misses a given sample with probability exp(-30)."""
_MIN_LIMITED_COUNT = 64
"""Fewer items would say too little about the class count, and about overlap with the training set."""
_MIN_VALIDATION_ALLOWANCE = 128


def find_base_datasets(data: Any) -> list[Any]:
    """Unwrap every DataLoader, Subset and ConcatDataset around `data`, up to one that names its classes."""
    if hasattr(data, "classes"):
        return [data]
    if isinstance(data, DataLoader | torch_data.Subset):
        return find_base_datasets(data.dataset)
    if isinstance(data, torch_data.ConcatDataset):
        return [base for dataset in data.datasets for base in find_base_datasets(dataset)]
    return [data]


def _get_declared_classes(dataset: Any) -> Any:
    return get_label_names(dataset) if is_hugging_face_dataset(dataset) else getattr(dataset, "classes", None)


def get_class_names(data: Any) -> list[str] | None:
    declared = [classes for classes in map(_get_declared_classes, find_base_datasets(data)) if classes is not None]
    if not declared:
        return None
    class_lists = [np.asarray(classes, str).tolist() for classes in declared]
    require(
        all(classes == class_lists[0] for classes in class_lists),
        "The parts of the ConcatDataset have different .classes, so their labels disagree. Give all the same classes.",
    )
    return class_lists[0]


def _is_index_batch(item: Any) -> bool:
    return isinstance(item, list | range) or np.ndim(item) == 1


def _get_population(sampler: Any, dataset: Any) -> Iterable[Any]:
    """Return every index that `sampler` can yield, in any epoch and on any rank."""
    match type(sampler).__iter__:
        case torch_data.BatchSampler.__iter__:
            return _get_population(sampler.sampler, dataset)
        case torch_data.SequentialSampler.__iter__ | torch_data.RandomSampler.__iter__:
            return range(len(sampler.data_source))
        case torch_data.DistributedSampler.__iter__:
            return range(len(sampler.dataset))
        case torch_data.WeightedRandomSampler.__iter__:
            return sampler.weights.nonzero().flatten().tolist()
    max_draws = _MAX_DRAWS_PER_SAMPLE * len(dataset) if isinstance(dataset, Sized) else None
    batches = (item if _is_index_batch(item) else [item] for item in sampler)
    draws = itertools.islice(itertools.chain.from_iterable(batches), max_draws)
    local_indices = {index.item() if isinstance(index, Tensor) else index for index in draws}
    # A custom sampler may yield only this rank's shard, and fastadv shards the result again.
    return set().union(*get_distributed_context().all_gather(local_indices))


def _get_workers(loader: DataLoader[Any]) -> WorkerOptions:
    return WorkerOptions(*(getattr(loader, name) for name in WorkerOptions._fields))


def _get_collate_fn(loader: DataLoader[Any]) -> Callable[[Any], Any]:
    return collate_items if loader.collate_fn is torch_data.default_collate else loader.collate_fn


def _is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, torch_data.IterableDataset)


def _make_loader(data: Any) -> DataLoader[Any]:
    return data if isinstance(data, DataLoader) else DataLoader(data)


def _is_read_by_index(loader: DataLoader[Any]) -> bool:
    """Whether each index gives one sample. Without automatic batching, an index or an item can be a whole batch."""
    return not _is_iterable(loader.dataset) and loader.batch_sampler is not None


def _list_keys(loader: DataLoader[Any]) -> Sequence[Any]:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    population = _get_population(sampler, loader.dataset)
    return population if isinstance(population, range) else sorted(population)


def _rebuild_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a loader over the same samples that does not shuffle, repeat, drop or shard them."""
    options: dict[str, Any] = _get_workers(loader)._asdict() | {"collate_fn": _get_collate_fn(loader)}
    if _is_iterable(loader.dataset):
        return DataLoader(loader.dataset, None if loader.batch_sampler is None else _BATCH_SIZE, **options)
    keys = _list_keys(loader)
    if keys and _is_index_batch(next(iter(loader.sampler))):
        keys = list(torch_data.BatchSampler(keys, _BATCH_SIZE, drop_last=False))
    return DataLoader(loader.dataset, None, sampler=keys, **options)


def _list_column(dataset: Any, list_base_column: Callable[[Any], np.ndarray | None]) -> np.ndarray | None:
    """Return one value per item, through any Subsets and ConcatDatasets, without reading the items."""
    # An overridden `__getitem__` can map indices to items in any way.
    get_item = getattr(type(dataset), "__getitem__", None)
    if get_item is torch_data.Subset.__getitem__:
        column = _list_column(dataset.dataset, list_base_column)
        return None if column is None else column[[int(index) for index in dataset.indices]]
    if get_item is torch_data.ConcatDataset.__getitem__:
        parts = [column for part in dataset.datasets if (column := _list_column(part, list_base_column)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    return list_base_column(dataset)


def _list_file_paths(dataset: Any) -> np.ndarray | None:
    # Importing torchvision is slow, and an instance exists only if it is imported already.
    dataset_module = sys.modules.get("torchvision.datasets.folder")
    if dataset_module and getattr(type(dataset), "__getitem__", None) is dataset_module.DatasetFolder.__getitem__:
        return np.array([os.fspath(path) for path, _ in dataset.samples], dtype=object)
    return None


def _list_targets(dataset: Any) -> np.ndarray | None:
    """Return `.targets`, where torchvision's data sets keep their labels."""
    targets = getattr(dataset, "targets", None)
    if not isinstance(targets, list | np.ndarray | Tensor) or not isinstance(dataset, Sized):
        return None
    values = targets if isinstance(targets, list) else targets.tolist()
    are_labels = all(isinstance(value, int | np.integer) and 0 <= value < MAX_CLASSES for value in values)
    return np.array(values, np.int64) if are_labels and len(values) == len(dataset) else None


def _list_paths(loader: DataLoader[Any], keys: Sequence[Any]) -> np.ndarray | None:
    """Return the file of each key. A custom `collate_fn` can drop or reorder samples."""
    if loader.collate_fn is not torch_data.default_collate:
        return None
    paths = _list_column(loader.dataset, _list_file_paths)
    return None if paths is None else paths[keys]


def _is_in_memory(loader: DataLoader[Any]) -> bool:
    """Whether the items are stored as they are, so that nothing is gained by reading them lazily."""
    stored_item_getters = (list.__getitem__, torch_data.TensorDataset.__getitem__)
    return loader.collate_fn is torch_data.default_collate and all(
        type(dataset).__getitem__ in stored_item_getters for dataset in find_base_datasets(loader.dataset)
    )


def _compute_max_count(options: LoadOptions, *, is_training: bool) -> int | None:
    """Return how many items `options.limit` needs. A training split also supplies a validation set of up to 10%."""
    if not options.limit or options.in_memory:
        return None
    if is_training:
        return options.limit + max(options.limit // 9 + 1, _MIN_VALIDATION_ALLOWANCE)
    return max(options.limit, _MIN_LIMITED_COUNT if options.test_only else _MIN_VALIDATION_ALLOWANCE)


def _sample_positions(item_count: int, sample_count: int) -> np.ndarray:
    """Draw one position from each of `sample_count` equal ranges, which represents the classes in any order."""
    boundaries = np.arange(sample_count + 1) * item_count // sample_count
    return np.random.default_rng(0).integers(boundaries[:-1], boundaries[1:])


def _read_positions(reader: ItemReader, positions: np.ndarray, *, is_training: bool) -> ImageDataset:
    dataset = read_map_dataset(reader, positions, is_training=is_training)
    require(len(dataset) == len(positions), "With limit, the DataLoader's collate_fn must return one sample per item.")
    return replace(dataset, source_indices=torch.from_numpy(positions))


def _read_subset(reader: ItemReader, count: int, *, is_training: bool) -> ImageDataset:
    """Read at most `count` items, in an order in which the first `options.limit` represent the classes."""
    targets = _list_column(reader.dataset, _list_targets)
    if targets is not None and reader.options.test_only:
        # Evaluate the images that arrays with these labels would give.
        targets = targets[reader.keys]
        positions = select_representative_indices(targets, reader.options.limit or count).numpy()
        dataset = _read_positions(reader, positions, is_training=is_training)
        if np.array_equal(dataset.labels, targets[positions]):
            return dataset
    positions = _sample_positions(len(reader.keys), count)
    if is_training:
        # Sorted data has its highest label, which sets the class count, at the end.
        positions[-1] = len(reader.keys) - 1
    dataset = _read_positions(reader, positions, is_training=is_training)
    return dataset[dataset.compute_stratified_order(0)]


def _reads_pil_images(reader: ItemReader, positions: np.ndarray) -> bool:
    try:
        with preserve_rng_states():
            images, _ = reader.read_batch(positions)
    except (LookupError, TypeError, RuntimeError, ValueError):
        return False  # Reading the data reports the error, if 0 is one of its indices.
    return are_pil_images(images)


def has_pil_images(data: Any) -> bool:
    """Whether the first item of a map-style Dataset or its DataLoader has a PIL image."""
    loader = _make_loader(data)
    if not _is_read_by_index(loader) or loader.collate_fn is not torch_data.default_collate:
        return False
    # Listing the sampler's indices could exhaust it.
    reader = ItemReader(loader.dataset, [0], collate_items, _get_workers(loader), LoadOptions())
    return reader.call_in_worker(partial(_reads_pil_images, reader), np.zeros(1, int))


def read_torch_dataset(data: Any, options: LoadOptions, *, is_training: bool) -> ImageDataset:
    loader = _make_loader(data)
    if not _is_read_by_index(loader):
        if is_training:
            log_warning("This data cannot be read by index, so it is read once, and any random transforms run once.")
        max_count = _compute_max_count(options, is_training=is_training)
        return read_iterated_dataset(_rebuild_loader(loader), options, max_count)
    if _is_in_memory(loader):
        options = replace(options, in_memory=True)
    keys = _list_keys(loader)
    require(len(keys), "The Dataset or DataLoader yields no samples.")
    reader = ItemReader(loader.dataset, keys, _get_collate_fn(loader), _get_workers(loader), options)
    max_count = _compute_max_count(options, is_training=is_training)
    paths = _list_paths(loader, reader.keys)
    if max_count and max_count < len(reader.keys):
        dataset = _read_subset(reader, max_count, is_training=is_training)
        return replace(dataset, source_paths=None if paths is None else paths[np.asarray(dataset.source_indices)])
    dataset = read_map_dataset(reader, np.arange(len(reader.keys)), is_training=is_training)
    return replace(dataset, source_paths=paths)
