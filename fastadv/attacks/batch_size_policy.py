"""Chooses the batch size of the traced program that runs a shrinking active set."""

import math
from collections import Counter
from collections.abc import Hashable

import torch

from fastadv.attacks.base import Attack
from fastadv_kernels.dispatch import round_up_to_power_of_two

_PYTHON_OVERHEAD_FLOPS = 1e9
"""A forward pass of this size takes about as long as the Python overhead of one eager iteration."""
_TRACE_COST_ITERATIONS = 200
_TRACE_COST_FLOPS = 3e9
"""The time to trace one program of a small model on a CPU, in forward pass FLOPs."""
_GRAPH_CAPTURE_COST_FLOPS = 2e13
"""The time to autotune, trace and capture one program on a GPU, in forward pass FLOPs."""


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


class BatchSizePolicy:
    """Trades the FLOPs of padding against the cost of tracing another program."""

    def __init__(self, device: torch.device, max_batch_size: int, flops_per_sample: float) -> None:
        self._device = device
        self._max_batch_size = max_batch_size
        self._flops_per_sample = flops_per_sample
        self._iteration_counts: Counter[Hashable] = Counter()

    def select_padded_size(self, attack: Attack, iteration_count: int, sample_count: int) -> int | None:
        """Return the batch size for the next `iteration_count` iterations, or None to run them eagerly."""
        if attack.steps == 1:
            return None
        if sample_count > 0.75 * self._max_batch_size:
            return self._max_batch_size
        if self._device.type == "cuda":
            return self._select_gpu_size(attack, iteration_count, sample_count)
        return self._select_cpu_size(attack, iteration_count, sample_count)

    def _select_cpu_size(self, attack: Attack, iteration_count: int, sample_count: int) -> int | None:
        tight_size = min(_round_up(sample_count, 4), self._max_batch_size)
        total_iterations = self._count_iterations(attack, tight_size, iteration_count)
        # Padding to a power of two is profitable only while Python overhead dominates.
        padded_size = min(max(8, round_up_to_power_of_two(sample_count)), self._max_batch_size)
        if padded_size * self._flops_per_sample < _PYTHON_OVERHEAD_FLOPS:
            wasted_flops = total_iterations * (padded_size - tight_size) * self._flops_per_sample
            return tight_size if wasted_flops > _TRACE_COST_FLOPS else padded_size
        # Eager mode converts the weights' dtype and layout on every iteration, so a recurring size is traced.
        return tight_size if total_iterations > _TRACE_COST_ITERATIONS else None

    def _select_gpu_size(self, attack: Attack, iteration_count: int, sample_count: int) -> int:
        """Pad to the maximum batch size until the wasted FLOPs exceed `_GRAPH_CAPTURE_COST_FLOPS`."""
        granularity = min(math.ceil(self._max_batch_size / 8), max(16, round_up_to_power_of_two(sample_count)))
        padded_size = min(_round_up(sample_count, granularity), self._max_batch_size)
        total_iterations = self._count_iterations(attack, padded_size, iteration_count)
        wasted_flops = total_iterations * (self._max_batch_size - padded_size) * self._flops_per_sample
        if _GRAPH_CAPTURE_COST_FLOPS < wasted_flops < math.inf:
            return padded_size
        return self._max_batch_size

    def _count_iterations(self, attack: Attack, padded_size: int, iteration_count: int) -> int:
        """Add `iteration_count` to the total for this attack and size, and return the total."""
        self._iteration_counts[attack.cache_key, padded_size] += iteration_count
        return self._iteration_counts[attack.cache_key, padded_size]
