"""Builds a function of tensors as an ExecutionConfig specifies: eager, traced, compiled or captured."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fastadv.compiler.buffer_reuse import reuse_loop_buffers
from fastadv.compiler.compiled_segment import SegmentOptions
from fastadv.compiler.cuda_graph import GraphMemoryPool, capture_cuda_graph
from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.compiler.executor import GraphExecutor
from fastadv.compiler.fusion.api import fuse_graph
from fastadv.compiler.loops import mark_loops
from fastadv.compiler.passes import make_activations_in_place, replace_views_with_reshapes
from fastadv.compiler.tracing import Program, trace_function
from fastadv.console import log_warning
from fastadv.errors import summarize_error
from fastadv.instrumentation.module_state import restore_tensors_on_exit
from fastadv.rewrites.cpu.decompositions import get_decompositions


def raise_compile_error(error: Exception) -> None:
    raise error


def warn_of_compile_error(error: Exception) -> None:
    log_warning(f"Running without compiling, which is slower: {summarize_error(error)}.")


def _compile_program(
    graph: Graph, constants: dict[Node, Tensor], options: SegmentOptions, on_error: Callable[[Exception], None]
) -> Program | None:
    replace_views_with_reshapes(graph)
    program = GraphExecutor(graph, constants, options)
    try:
        program()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # However the compiler fails, the remedy is to run the graph uncompiled.
        on_error(error)
        return None
    return program


def build_program(
    function: Program,
    execution: ExecutionConfig,
    state: Sequence[Tensor],
    device: torch.device,
    memory_pool: GraphMemoryPool | None = None,
    on_compile_error: Callable[[Exception], None] = warn_of_compile_error,
    *,
    reuse_buffers: bool = False,
) -> Program:
    """`state` lists every tensor that `function` mutates. Building calls it several times, then restores `state`.

    Compiled code is checked against the uncompiled graph, on the current values of the tensors. If it differs or does
    not compile, the program runs uncompiled, unless `on_compile_error` raises.

    With `reuse_buffers`, an uncompiled program on a CPU keeps the temporaries of its loops allocated between calls.
    """
    if not execution.trace:
        return function
    with restore_tensors_on_exit(state, device):
        # An untraced call creates the lazily initialized constants, which would otherwise be traced as work.
        with mark_loops():
            function()
        graph, constants = trace_function(function, get_decompositions(execution.rewrites))
        if Rewrite.FUSE_KERNELS in execution.rewrites:
            fuse_graph(graph, constants, device)
        program = None
        if execution.compile:
            program = _compile_program(graph, constants, SegmentOptions(device, execution.dtype), on_compile_error)
        if program is None:
            make_activations_in_place(graph)
            if reuse_buffers and device.type == "cpu":
                reuse_loop_buffers(graph)
            program = GraphExecutor(graph, constants)
        if execution.cuda_graph:
            return capture_cuda_graph(program, memory_pool or GraphMemoryPool())
        return program
