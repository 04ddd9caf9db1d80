"""Stratified orders and subsets, and splits that keep duplicates on one side."""

import numpy as np
import torch
from torch import Tensor

from fastadv.errors import require

_SIGNIFICANCE_LEVEL = 1e-3


def compute_stratified_order(labels: np.ndarray, seed: int) -> Tensor:
    """Return a permutation in which every prefix has the overall class proportions."""
    rng = np.random.default_rng(seed)
    sort_keys = np.empty(len(labels))
    for class_indices in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        class_size = len(class_indices)
        sort_keys[class_indices] = (rng.permutation(class_size) + rng.random(class_size)) / max(class_size, 1)
    return torch.from_numpy(sort_keys.argsort(kind="stable"))


def _is_prefix_representative(labels: np.ndarray, count: int) -> bool:
    """Whether the labels are neither grouped by class, nor unlikely as a random sample in the first `count`."""
    # A slow import, though much faster than scipy.stats.
    from scipy.special import bdtr, bdtrc  # type: ignore[import-untyped, unused-ignore]

    class_sizes = np.bincount(labels)
    # Adjacent equal labels reveal grouped data even where `count` is too small for the class counts to.
    repeat_count = int((labels[1:] == labels[:-1]).sum())
    repeat_probability = (class_sizes * (class_sizes - 1)).sum() / (len(labels) * (len(labels) - 1))
    if bdtrc(repeat_count - 1, len(labels) - 1, repeat_probability) < _SIGNIFICANCE_LEVEL:
        return False
    prefix_sizes = np.bincount(labels[:count], minlength=len(class_sizes))
    class_fractions = class_sizes / len(labels)
    lower_tails = bdtr(prefix_sizes, count, class_fractions)
    upper_tails = bdtrc(prefix_sizes - 1, count, class_fractions)
    p_values = 2 * np.minimum(lower_tails, upper_tails)
    return bool(p_values.min() * len(class_sizes) >= _SIGNIFICANCE_LEVEL)  # Bonferroni correction.


def select_representative_indices(labels: np.ndarray, count: int) -> Tensor:
    if count >= len(labels) or _is_prefix_representative(labels, count):
        return torch.arange(min(count, len(labels)))
    return compute_stratified_order(labels, 0)[:count].sort().values


def split_order(order: Tensor, count: int, hashes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return `order[:count]` and `order[count:]`, adjusted so that images with equal `hashes` stay on one side."""
    _, first_indices, group_ids = np.unique(hashes, return_index=True, return_inverse=True)
    if len(first_indices) == len(hashes) or not 0 < count < len(order):
        return order[:count], order[count:]
    # A group takes the position of one fixed member. Its earliest position would favor large groups.
    group_positions = order.argsort()[first_indices[group_ids]]
    sorted_positions, permutation = group_positions[order].sort(stable=True)
    boundaries = sorted_positions.diff().nonzero().flatten() + 1
    require(len(boundaries), f"All {len(order):,} images are identical, so they cannot be split. Check the data.")
    boundary = int(boundaries[(boundaries - count).abs().argmin()])
    grouped_order = order[permutation]
    return grouped_order[:boundary], grouped_order[boundary:]
