"""The shape, strides and dtype of each node's value, which tracing does not record."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_ELEMENTS = 2**30
"""The kernels compute offsets in 32 bits."""


class TensorSpec(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool
    is_nhwc: bool

    @property
    def is_supported(self) -> bool:
        """Whether the kernels can read or write such a tensor without a copy."""
        is_dense = self.is_contiguous or self.is_nhwc
        return is_dense and self.dtype in _KERNEL_DTYPES and 0 < self.shape.numel() <= _MAX_ELEMENTS


_NOT_A_TENSOR = TensorSpec(torch.Size(), (), torch.bool, torch.device("meta"), is_contiguous=False, is_nhwc=False)


def get_spec(node: Any) -> TensorSpec:
    """The recorded spec. An argument that is not a tensor gets a spec that no pattern accepts."""
    return node.meta.get("spec", _NOT_A_TENSOR) if isinstance(node, Node) else _NOT_A_TENSOR


def is_feature_map(node: Any) -> bool:
    return get_spec(node).is_nhwc and get_spec(node).is_supported


def run_node(node: Node, values: Mapping[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def interpret_graph(graph: Graph, constants: Mapping[Node, Tensor]) -> Iterator[tuple[Node, dict[Node, Any]]]:
    """Runs each node once, and yields it with the live values, which include its inputs and its result."""
    values: dict[Node, Any] = {}
    last_users = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "output":
            return
        with torch.no_grad():
            values[node] = constants[node] if node in constants else run_node(node, values)
        yield node, values
        for source in node.all_input_nodes:
            if last_users[source] is node:
                del values[source]


def record_specs(graph: Graph, constants: Mapping[Node, Tensor]) -> None:
    """Runs the graph, with its side effects. Fake tensors would be slower, and can differ in their strides."""
    for node, values in interpret_graph(graph, constants):
        value = values[node]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            is_nhwc = value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last)
            node.meta["spec"] = TensorSpec(
                value.shape, value.stride(), value.dtype, value.device, value.is_contiguous(), is_nhwc
            )
