"""Traces a function of tensors, forward and backward passes alike, into one FX graph."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental import proxy_tensor

from fastadv.compiler.capture_checks import require_capturable
from fastadv.compiler.loops import mark_loops
from fastadv.compiler.passes import simplify_graph

Program = Callable[[], Sequence[Tensor]]
"""Reads and writes the tensors that it closes over. The next call may overwrite its results."""

_tracing_lock = threading.RLock()


@contextmanager
def _override_in_this_thread(name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a private function of `proxy_tensor`, if this version of torch has it."""
    original = getattr(proxy_tensor, name, None)
    if original is None:
        yield
        return
    tracing_thread = threading.get_ident()

    def dispatch_by_thread(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() == tracing_thread else original
        return function(*args, **kwargs)

    setattr(proxy_tensor, name, dispatch_by_thread)
    try:
        yield
    finally:
        setattr(proxy_tensor, name, original)


@contextmanager
def _skip_fake_tensor_metadata() -> Iterator[None]:
    """Stop `make_fx` in this thread from building a fake tensor for each node, which triples the time to trace."""
    with (
        _override_in_this_thread("set_meta", lambda proxy, _value: proxy),
        _override_in_this_thread("extract_val", lambda _value, **_options: None),
        # A CUDA backward pass otherwise runs in another thread.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def trace_function(
    function: Program, decompositions: Mapping[Any, Callable[..., Any]] | None = None
) -> tuple[Graph, dict[Node, Tensor]]:
    """Return the simplified graph of one call, and the tensor behind each of its `get_attr` nodes."""

    def call_with_checks() -> list[Tensor]:
        with require_capturable(), mark_loops():
            return list(function())

    with _tracing_lock, _skip_fake_tensor_metadata():
        graph_module = proxy_tensor.make_fx(call_with_checks, decompositions)()
    graph = graph_module.graph
    constants_by_id: dict[int, tuple[Node, Tensor]] = {}
    first_node = next(iter(graph.nodes))
    for node in list(graph.find_nodes(op="get_attr")):
        tensor = getattr(graph_module, node.target)
        original, _ = constants_by_id.setdefault(id(tensor), (node, tensor))
        if original is not node:
            node.replace_all_uses_with(original)
            graph.erase_node(node)
        elif node is not first_node:
            first_node.prepend(node)
    simplify_graph(graph)
    return graph, {node: tensor.detach() for node, tensor in constants_by_id.values()}
