"""Captures a program as a CUDA graph. This is the only compiler code that needs a GPU."""

import functools
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastadv.compiler.tracing import Program

_WARM_UP_CALLS = 2


class GraphMemoryPool:
    """One memory pool for several CUDA graphs. Replaying any of them may overwrite the results of the others."""

    @functools.cached_property
    def handle(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        """On the current device. torch's default capture stream stays on whichever device captured first."""
        return torch.cuda.Stream()


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Freeing an earlier CUDA graph during a capture would invalidate that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture_cuda_graph(program: Program, memory_pool: GraphMemoryPool) -> Program:
    side_stream = memory_pool.stream
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        # Autotuning and workspace allocation must finish before the capture.
        for _ in range(_WARM_UP_CALLS):
            program()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a data loader's, may call CUDA meanwhile.
    capture = torch.cuda.graph(graph, memory_pool.handle, side_stream, capture_error_mode="thread_local")
    with pause_garbage_collector(), capture:
        results = program()

    # The graph holds only addresses, so `program`, which owns the constants, must outlive it.
    def replay_graph(_owner: Program = program) -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay_graph
