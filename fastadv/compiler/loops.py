"""A loop that is traced once, however often it runs. Unrolling 40 attack steps would take minutes to compile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fastadv.rng import CounterRng
from fastadv_kernels.layout import match_strides
from fastadv_kernels.rng import ITERATION, offset_key

_is_marking: ContextVar[bool] = ContextVar("marking_loops", default=False)


@contextmanager
def mark_loops(enabled: bool = True) -> Iterator[None]:
    """While enabled, `run_loop` runs its body once, between two marker operators."""
    token = _is_marking.set(enabled)
    try:
        yield
    finally:
        _is_marking.reset(token)


@torch.library.custom_op("fastadv::loop_marker", mutates_args=())
def _loop_marker(carry: list[Tensor], count: int) -> list[Tensor]:
    return [tensor.clone() for tensor in carry]


LOOP_MARKER = torch.ops.fastadv.loop_marker.default


def run_loop(
    count: int, body: Callable[..., Sequence[Tensor]], carry: Sequence[Tensor], rng: CounterRng
) -> list[Tensor]:
    """Run `carry = body(*carry)` `count` times, with new random numbers each time. The carry is detached."""
    outer_key = rng.key
    first_stream = rng.stream

    def run_iteration(key: Tensor, *values: Tensor) -> list[Tensor]:
        rng.reset(key, first_stream)
        results = zip(values, body(*values), strict=True)
        return [
            offset_key(key, ITERATION, 1),
            *(match_strides(previous, updated.detach()) for previous, updated in results),
        ]

    # Copies are dense and share no memory, so every iteration sees the layout that was traced.
    state = [tensor.detach().clone() for tensor in (outer_key, *carry)]
    if _is_marking.get() and count > 1:
        with mark_loops(False):
            state = _loop_marker(run_iteration(*_loop_marker(state, count)), count)
    else:
        for _ in range(count):
            state = run_iteration(*state)
    rng.key = outer_key
    return state[1:]
