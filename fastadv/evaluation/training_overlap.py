"""Keeps a run's training images out of its test set."""

import numpy as np
import torch
from torch import Tensor

from fastadv.data.dataset import ImageDataset
from fastadv.data.image_folder import LoadOptions
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.data.sources import load_splits
from fastadv.errors import InputError, require
from fastadv.models.factory import IN_MEMORY
from fastadv.run_directory import Run

_MAX_DUPLICATE_FRACTION = 0.02
"""Up to this fraction of a test set is taken for accidental duplicates, and above it for the wrong split."""


def recover_training_hashes(run: Run, data: object, data_dir: str | None) -> np.ndarray | None:
    """Hash the training split of the data in the config of a run that recorded no hashes, if that is still present."""
    config = run.config
    training_data = config.get("data", IN_MEMORY)
    is_own_named_dataset = isinstance(data, str) and data == training_data and data in NAMED_DATASETS
    if training_data == IN_MEMORY or is_own_named_dataset:
        return None
    options = LoadOptions(skip_corrupt=config.get("skip_corrupt", False), test_files=run.test_files)
    try:
        training_set = load_splits(training_data, data_dir, options).train
    except InputError:
        return None
    return None if training_set is None else training_set.compute_content_hashes()


def select_unseen_indices(data: ImageDataset, training_hashes: np.ndarray) -> Tensor:
    """Return the indices of the images that the model was not trained on. Refuse more than a few that it was."""
    is_training_image = np.isin(data.compute_content_hashes(), training_hashes)
    overlap_count = int(is_training_image.sum())
    require(
        overlap_count <= _MAX_DUPLICATE_FRACTION * len(data),
        f"{overlap_count:,} of these {len(data):,} images are the model's training images, which would overstate its "
        "accuracy. Give held-out images with --data, or add --allow-training-images to score them regardless.",
    )
    return torch.from_numpy(np.flatnonzero(~is_training_image))
