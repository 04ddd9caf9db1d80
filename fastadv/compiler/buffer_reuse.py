"""Writes the large temporaries of a loop into buffers that persist between its iterations.

On a CPU, malloc returns large freed blocks to the system, so each iteration would fault their pages in again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fastadv.compiler.passes import find_loops, get_storage_node

aten = torch.ops.aten
_OUT_VARIANTS: dict[Any, tuple[Callable[..., Tensor], str]] = {
    aten.mm.default: (aten.mm.out, "out"),
    aten.bmm.default: (aten.bmm.out, "out"),
    aten.max_pool2d_with_indices_backward.default: (aten.max_pool2d_with_indices_backward.grad_input, "grad_input"),
}
"""For each operator, the overload that writes to a given tensor, and that parameter's name."""
_MAX_BUFFER_BYTES = 2**25
"""Bounds the memory that an idle program holds."""


def _bind_buffer(operator: Any, storage: torch.UntypedStorage) -> Callable[..., Tensor]:
    """Return `operator`, writing to `storage`. Its first call runs unchanged, to reveal the layout of the result."""
    out_variant, parameter_name = _OUT_VARIANTS[operator]
    output: Tensor | None = None

    def run_with_buffer(*args: Any) -> Tensor:
        nonlocal output
        if output is not None:
            return out_variant(*args, **{parameter_name: output})
        result = operator(*args)
        if result.nbytes <= _MAX_BUFFER_BYTES:
            # This grows the storage if necessary.
            output = result.new_empty(0).set_(storage, 0, result.shape, result.stride())
        return result

    return run_with_buffer


def reuse_loop_buffers(graph: Graph) -> None:
    """Temporaries whose lifetimes do not overlap share a buffer. No later pass may run on `graph`."""
    nodes = list(graph.nodes)
    last_use_indices = {
        get_storage_node(source): index for index, node in enumerate(nodes) for source in node.all_input_nodes
    }
    # Each storage, and the index of the last node that reads it.
    buffers: list[tuple[torch.UntypedStorage, int]] = []
    assignments: dict[Node, torch.UntypedStorage] = {}
    for begin, end in find_loops(graph):
        end_index = nodes.index(end)
        for index in range(nodes.index(begin), end_index):
            node = nodes[index]
            last_use_index = last_use_indices.get(node, end_index)
            if node.target not in _OUT_VARIANTS or node.kwargs or last_use_index >= end_index:
                continue
            free_slots = [slot for slot, (_, busy_until) in enumerate(buffers) if busy_until < index]
            storage = buffers.pop(free_slots[-1])[0] if free_slots else torch.UntypedStorage(0, device="cpu")
            buffers.append((storage, last_use_index))
            assignments[node] = storage
    for node, storage in assignments.items():
        node.target = _bind_buffer(node.target, storage)
