"""Matches the elementwise operators after a layer that its kernel can run as an epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fastadv.compiler.fusion.graph_index import GraphIndex
from fastadv.compiler.fusion.tensor_specs import get_spec, is_feature_map

aten = torch.ops.aten
_ACTIVATIONS = {aten.relu.default: "relu", aten.silu.default: "silu", aten.gelu.default: "gelu"}
_DERIVATIVES = {
    aten.threshold_backward.default: "relu",
    aten.silu_backward.default: "silu",
    aten.gelu_backward.default: "gelu",
}


@dataclass(frozen=True)
class Epilogue:
    """See `fastadv_kernels.epilogue` for the operands."""

    result: Node
    total: Node
    """The value before the activation and the mask."""
    nodes: tuple[Node, ...] = ()
    addend: Node | None = None
    mask: Node | None = None
    saved: Node | None = None
    activation: str = "none"

    @property
    def results(self) -> list[Node]:
        keep_sum = self.total is not self.result and len(self.total.users) > 1
        return [self.result, self.total] if keep_sum else [self.result]

    def get_operands(self, bias: Node | None = None) -> tuple[Any, ...]:
        return bias, self.addend, self.mask, self.saved, self.activation, len(self.results) > 1


def _is_like(node: Any, value: Node) -> bool:
    spec = get_spec(node)
    return is_feature_map(node) and spec.shape == get_spec(value).shape and spec.dtype == get_spec(value).dtype


def _append_node(epilogue: Epilogue, node: Node) -> Epilogue | None:
    """`epilogue` with `node`, a user of its result, if the kernels can compute that."""
    value = epilogue.result
    operands: list[Any] = [argument for argument in node.args if argument is not value]
    has_options = node.kwargs not in ({}, {"approximate": "none"})
    if has_options or len(operands) != len(node.args) - 1 or not _is_like(node, value):
        return None
    if any(operand is epilogue.total or operand in epilogue.nodes for operand in operands):
        return None
    extended = replace(epilogue, result=node, nodes=(*epilogue.nodes, node))
    if node.target is aten.add.Tensor and not epilogue.nodes and _is_like(operands[0], value):
        return replace(extended, total=node, addend=operands[0])
    if node.target is aten.mul.Tensor and epilogue.mask is None:
        mask = get_spec(operands[0])
        if mask.shape == (*get_spec(value).shape[:2], 1, 1) and mask.dtype == get_spec(value).dtype:
            return replace(extended, mask=operands[0])
    if epilogue.activation != "none" or node.args[0] is not value:
        return None
    if node.target in _ACTIVATIONS and epilogue.mask is None:
        return replace(extended, activation=_ACTIVATIONS[node.target])
    if node.target in _DERIVATIVES and _is_like(operands[0], value) and operands[1:] in ([], [0]):
        return replace(extended, saved=operands[0], activation=_DERIVATIVES[node.target])
    return None


def _generate_epilogues(epilogue: Epilogue) -> Iterator[Epilogue]:
    yield epilogue
    for user in epilogue.result.users:
        if extended := _append_node(epilogue, user):
            yield from _generate_epilogues(extended)


def match_epilogue(
    index: GraphIndex, layer: Sequence[Node | None], value: Node, other_results: Sequence[Node | None] = ()
) -> Epilogue | None:
    """The longest epilogue after `value` that can merge with the nodes of `layer`. It can be empty."""
    epilogues = sorted(_generate_epilogues(Epilogue(value, value)), key=lambda epilogue: -len(epilogue.nodes))
    for epilogue in epilogues:
        if index.can_merge([*layer, *epilogue.nodes], [*epilogue.results, *other_results]):
            return epilogue
    return None
