"""Compiles a traced graph with Inductor, without Dynamo."""

import copy
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fastadv.compiler.artifact import Artifact
from fastadv.compiler.cpu_kernels import extract_cpu_kernels

_INDUCTOR_OPTIONS = {
    # A model's own dropout then draws the same numbers as uncompiled, which the parity check relies on.
    "fallback_random": True,
    # The artifact cache replaces Inductor's graph cache.
    "fx_graph_cache": False,
    # Use the instruction sets that the CPU reports, without compiling a test program for each one.
    "cpp.vec_isa_ok": True,
    "benchmark_harness": False,
}
_compile_lock = threading.Lock()


def _require_direct_call(functional_module: GraphModule, input_count: int) -> None:
    """The generated code is called without AOTAutograd's runtime wrappers, so it must not need them."""
    metadata: Any = TracingContext.get().fw_metadata
    has_same_inputs = len(functional_module.graph.find_nodes(op="placeholder")) == input_count
    if not has_same_inputs or metadata.num_mutated_inp_runtime_indices:
        raise NotImplementedError("it mutates the shape of an input, or an input that shares memory with another")


def compile_graph(graph: Graph, inputs: Sequence[Tensor], device: torch.device) -> Artifact:
    """`graph` may mutate `inputs`. An output that is a view of an input may become a copy."""
    compiled_graphs: list[Any] = []

    def compile_functional_graph(module: GraphModule, example_inputs: Any, **options: Any) -> Any:
        _require_direct_call(module, len(inputs))
        compiled_graphs.append(compile_fx_inner(module, example_inputs, **options))
        return compiled_graphs[-1]

    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    fake_inputs = [fake_mode.from_tensor(tensor, static_shapes=True) for tensor in inputs]
    with _compile_lock, warnings.catch_warnings(), ExitStack() as stack:
        # Inductor's tuning advice, such as to enable TF32, is not for a user to act on.
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\._inductor\.")
        stack.enter_context(inductor_config.patch(_INDUCTOR_OPTIONS))
        stack.enter_context(autograd_config.patch(enable_autograd_cache=False))
        stack.enter_context(tracing(TracingContext(fake_mode)))
        if device.type == "cpu":
            # Inductor would start the C++ compiler once for each kernel.
            stack.enter_context(mock.patch.object(AsyncCompile, "cpp_pybinding"))
        compile_fx(GraphModule(torch.nn.Module(), copy.deepcopy(graph)), fake_inputs, compile_functional_graph)
        (compiled,) = compiled_graphs
        source = compiled.source_code
        libraries: list[bytes] = []
        if device.type == "cpu":
            source, libraries = extract_cpu_kernels(source)
    return Artifact(source, libraries, dict(compiled.constants))
