"""Timing helpers that the benchmarks share."""

import multiprocessing
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self

import torch

from fastadv.device import measure_call_seconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ROUND_SECONDS = 0.3
_MAX_CALLS_PER_ROUND = 200


def choose_call_count(step: Callable[[], object], device: str) -> int:
    """Return how many calls of `step` fill one timing round."""
    call_count = round(_ROUND_SECONDS / measure_call_seconds(step, 1, device))
    return max(1, min(call_count, _MAX_CALLS_PER_ROUND))


def measure_interleaved_ms(timers: Mapping[str, Callable[[], float]], round_count: int) -> dict[str, float]:
    """Return each timer's median. Timers return seconds, and are interleaved so that noise affects them equally."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(round_count):
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}


class Subprocess:
    """Runs functions in a fresh interpreter, so that no process-wide setting or cache passes between contenders."""

    def __enter__(self) -> Self:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self._pool.submit(function, *arguments).result()
