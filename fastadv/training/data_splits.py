"""Selects the training, validation and test images of a run."""

import re
from typing import NamedTuple

import numpy as np
import torch

from fastadv.data.dataset import PARTIAL_READ_MARKER, ImageDataset
from fastadv.methods import Method
from fastadv.training.config import TrainingConfig
from fastadv.training.monitor import VALIDATION_BATCH_SIZE, choose_validation_size

_MAX_TEST_SIZE = 1000


class TrainingSplit(NamedTuple):
    train_set: ImageDataset
    validation_set: ImageDataset

    def compute_fingerprint(self) -> str:
        return f"{self.train_set.compute_fingerprint()}-{self.validation_set.compute_fingerprint()}"


def _parse_validation_size(fingerprint: str | None) -> int | None:
    match = re.fullmatch(r"\d+-\w+-(\d+)-\w+", str(fingerprint))
    return int(match[1]) if match else None


def was_read_whole(recorded_fingerprint: str | None) -> bool:
    """Whether the run that is being resumed held all of its Dataset in memory, which the resume must then repeat."""
    return recorded_fingerprint is not None and PARTIAL_READ_MARKER not in recorded_fingerprint


def split_validation_set(
    dataset: ImageDataset,
    validation_split: ImageDataset | None,
    method: Method,
    config: TrainingConfig,
    recorded_fingerprint: str | None,
) -> TrainingSplit:
    """A resume passes `recorded_fingerprint`, so that it repeats the run's split whatever the defaults are now."""
    order = dataset.compute_stratified_order(config.seed)
    train_size = min(config.limit or len(order), len(order))
    epochs = config.total_steps * config.batch_size / train_size if config.total_steps else config.epochs
    passes_per_sample: float | None = method.passes * epochs * train_size / len(order)
    # A time limit's length is not known yet, and a method that recovers needs frequent validation more than precise.
    if config.budget or method.recovers:
        passes_per_sample = None
    size = _parse_validation_size(recorded_fingerprint) or choose_validation_size(len(order), passes_per_sample)
    if validation_split:
        indices = validation_split.compute_stratified_order(config.seed)[: max(size, VALIDATION_BATCH_SIZE)]
        return TrainingSplit(dataset[order[:train_size]], validation_split[indices])
    validation_indices, train_indices = dataset.split_order(order, size)
    split = TrainingSplit(dataset[train_indices[:train_size]], dataset[validation_indices])
    if recorded_fingerprint is None or recorded_fingerprint == split.compute_fingerprint():
        return split
    # Format version 1 also allows a split that does not keep duplicates on one side.
    return TrainingSplit(dataset[order[size:][:train_size]], dataset[order[:size]])


def select_test_set(
    test_split: ImageDataset | None, training_hashes: np.ndarray, limit: int | None
) -> ImageDataset | None:
    """Return a stratified subset of the test images that are not also training images, if there are any."""
    if not test_split:
        return None
    is_unseen = torch.from_numpy(~np.isin(test_split.compute_content_hashes(), training_hashes))
    order = test_split.compute_stratified_order(0)
    indices = order[is_unseen[order]][: min(limit or _MAX_TEST_SIZE, _MAX_TEST_SIZE)]
    return test_split[indices] if len(indices) else None
