"""Matches the small operators that a step repeats for each parameter: casts, layout changes and BatchNorm folding."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fastadv.compiler.fusion.canonicalize import CONVERSIONS, is_conversion
from fastadv.compiler.fusion.graph_index import GraphIndex, is_call
from fastadv.compiler.fusion.region import Call, Region
from fastadv.compiler.fusion.tensor_specs import get_spec
from fastadv.compiler.passes import get_storage_node
from fastadv_kernels.cast_tensors import MAX_TENSORS, cast_tensors, count_taps

aten = torch.ops.aten
_MAX_TAPS = 64
_VECTOR_OPERATORS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.rsub.Scalar, aten.rsqrt.default)
_FOREACH_OPERATORS: dict[Any, Any] = {
    aten.add.Tensor: aten._foreach_add,
    aten.sub.Tensor: aten._foreach_sub,
    aten.mul.Tensor: aten._foreach_mul,
}


def hoist_parameter_operators(graph: Graph) -> None:
    """Moves operators that read only the graph's constants to its start, ordered by depth, where they can merge."""
    index = GraphIndex(graph)
    depths = {node: 0 for node in index.nodes if node.op in ("get_attr", "placeholder")}
    written: set[Node] = set()
    for node in index.nodes:
        written |= index.writes.get(node, set())
        inputs = node.all_input_nodes
        is_movable = is_call(node, *CONVERSIONS, *_VECTOR_OPERATORS, aten.view.default) and index.blocks[node] % 2 == 0
        if not is_movable or not all(source in depths and get_storage_node(source) not in written for source in inputs):
            continue
        if node.target is aten.view.default or node not in index.written:
            depths[node] = 1 + max(depths[source] for source in inputs)
    with graph.inserting_before(next(node for node in index.nodes if depths.get(node) != 0)):
        cursor = graph.call_function(operator.index)
    for node in sorted(depths, key=depths.__getitem__):
        cursor.prepend(node)
    graph.erase_node(cursor)


class _Member(NamedTuple):
    """Work on one tensor. The last of `nodes` is its result."""

    nodes: list[Node]
    operands: tuple[Any, ...]


def _group_members(index: GraphIndex, members: list[_Member]) -> Iterator[tuple[list[_Member], list[Node], list[Node]]]:
    """Groups of members that one call can replace, each with its nodes and its results."""
    groups: list[list[_Member]] = []
    deadlines: list[int] = []
    for member in members:
        result = member.nodes[-1]
        first_use = min(index.positions[user] for user in result.users)
        for position, group in enumerate(groups):
            is_same_block = index.blocks[group[0].nodes[0]] == index.blocks[result]
            if is_same_block and len(group) < MAX_TENSORS and index.positions[result] < deadlines[position]:
                group.append(member)
                deadlines[position] = min(deadlines[position], first_use)
                break
        else:
            groups.append([member])
            deadlines.append(first_use)
    for group in groups:
        nodes = index.sort_nodes(node for member in group for node in member.nodes)
        results = [member.nodes[-1] for member in group]
        if len(nodes) > 1 and index.can_merge(nodes, results):
            yield group, nodes, results


def _match_foreach_form(node: Node) -> tuple[Any, tuple[Node, ...], tuple[float, ...]] | None:
    """The multi-tensor operator for a vector operator, with the node's tensor and scalar arguments."""
    spec = get_spec(node)
    tensors = tuple(argument for argument in node.args if isinstance(argument, Node))
    scalars: Any = node.args[len(tensors) :]
    if node.kwargs or len(spec.shape) != 1 or not spec.is_supported or any(get_spec(t) != spec for t in tensors):
        return None
    if node.target is aten.rsqrt.default:
        return aten._foreach_rsqrt.default, tensors, ()
    if node.target is aten.rsub.Scalar:
        return (aten._foreach_neg.default, tensors, ()) if scalars == (0,) else None
    overloads = _FOREACH_OPERATORS[node.target]
    return overloads.Scalar if scalars else overloads.List, tensors, scalars


def match_vector_operators(index: GraphIndex) -> Iterator[Region]:
    members: dict[tuple[Any, ...], list[_Member]] = defaultdict(list)
    for node in reversed(index.find_calls(*_VECTOR_OPERATORS)):
        if form := _match_foreach_form(node):
            target, tensors, scalars = form
            members[target, scalars, get_spec(node).dtype].append(_Member([node], tensors))
    for (target, scalars, _), similar_members in members.items():
        for group, nodes, results in _group_members(index, similar_members):
            tensor_lists = map(list, zip(*(member.operands for member in group), strict=True))
            yield Region("vector operators", nodes, {"foreach": [Call(target, (*tensor_lists, *scalars), results)]})


def _continues_cast(node: Node) -> bool:
    """Whether the only user of `node` is a conversion, and skipping `node` would skip no rounding."""
    (user, *others) = node.users
    if others or not is_conversion(user):
        return False
    return get_spec(node).dtype in (torch.float32, get_spec(user).dtype)


def _match_cast(node: Node) -> _Member:
    """The chain of conversions that ends in `node`, and any scaling of rows before it. Operands: source, scale."""
    nodes = [node]
    source: Any = node.args[0]
    while is_conversion(source) and _continues_cast(source) and get_spec(source).dtype == torch.float32:
        nodes.insert(0, source)
        source = source.args[0]
    if is_call(source, aten.mul.Tensor) and _continues_cast(source):
        weight, scale = map(get_spec, source.args)
        if len(weight.shape) == 4 and scale.shape == (weight.shape[0], 1, 1, 1) and scale.dtype == torch.float32:
            return _Member([source, *nodes], source.args)
    return _Member(nodes, (source, None))


def match_casts(index: GraphIndex) -> Iterator[Region]:
    members: dict[tuple[Any, ...], list[_Member]] = defaultdict(list)
    matched: set[Node] = set()
    for node in index.find_calls(*CONVERSIONS):
        if node in matched or not is_conversion(node):
            continue
        member = _match_cast(node)
        matched.update(member.nodes)
        source = get_spec(member.operands[0])
        result = get_spec(node)
        tap_count = count_taps(source.shape)
        if source.is_supported and result.is_supported and source.shape and tap_count <= _MAX_TAPS:
            # Among layouts that address the same memory, PyTorch takes a channel stride of 1 for channels_last.
            to_nhwc = result.is_nhwc and (not result.is_contiguous or result.strides[3] != 1)
            is_scaled = member.operands[1] is not None
            members[result.dtype, to_nhwc, source.dtype, source.is_contiguous, tap_count, is_scaled].insert(0, member)
    for key, similar_members in members.items():
        dtype, to_nhwc, *_ = key
        for group, nodes, results in _group_members(index, similar_members):
            sources = [member.operands[0] for member in group]
            scales = [member.operands[1] for member in group if member.operands[1]]
            call = Call(cast_tensors.target, (sources, scales, dtype, to_nhwc), results)
            yield Region("casts", nodes, {"triton": [call]})
