"""Markers for the parts of a step. They are traced only into a step that is built for profiling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

import torch

ProfilerRange = Literal[
    "data", "attack forward", "attack backward", "perturbation", "update forward", "update backward", "optimizer"
]
PROFILER_RANGES: tuple[str, ...] = get_args(ProfilerRange)
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("range_listener", default=None)


@torch.library.custom_op("fastadv::profiler_range", mutates_args=())
def _mark_range(name: str) -> None:
    """A custom operator, so that it keeps its position in a trace."""
    if listener := _listener.get():
        listener(name)


RANGE_MARKER = torch.ops.fastadv.profiler_range.default


def mark_profiler_range(name: ProfilerRange) -> None:
    if _listener.get():
        _mark_range(name)


@contextmanager
def listen_to_ranges(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
