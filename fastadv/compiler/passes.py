"""Graph passes over a traced step, so that weights are cast, laid out and transformed only once."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fastadv.compiler.loops import LOOP_MARKER
from fastadv.compiler.profiler_ranges import RANGE_MARKER

aten = torch.ops.aten
# These update their running statistics in training mode, and their schemas do not say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)


def _get_schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def get_storage_node(node: Node) -> Node:
    """Return the node that allocated the memory which `node` refers to."""
    schema = _get_schema(node)
    is_alias = schema is not None and any(result.alias_info for result in schema.returns)
    if is_alias or node.target is aten._unsafe_view.default:
        return get_storage_node(node.all_input_nodes[0])
    if node.target is operator.getitem and (parent := get_storage_node(node.all_input_nodes[0])) is not node.args[0]:
        return parent
    return node


def get_mutated_storages(node: Node) -> set[Node]:
    """Return the storage nodes that `node` mutates."""
    mutated: list[Any] = []
    if node.target in _BATCH_NORMS and node.args[5]:
        mutated = list(node.args[3:5])
    elif schema := _get_schema(node):
        values = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
        mutated = [
            values.get(argument.name)
            for argument in schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
    storages: set[Node] = set()
    torch.fx.map_arg(mutated, lambda argument: storages.add(get_storage_node(argument)))
    return storages


def collect_mutated_storages(nodes: Iterable[Node]) -> set[Node]:
    return set().union(*map(get_mutated_storages, nodes))


def _is_pure(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return (
        node.op == "call_function"
        and node.target not in (LOOP_MARKER, RANGE_MARKER)
        and not is_random
        and not get_mutated_storages(node)
    )


def find_loops(graph: Graph) -> list[tuple[Node, Node]]:
    markers = [node for node in graph.nodes if node.target is LOOP_MARKER]
    return list(zip(markers[::2], markers[1::2], strict=True))


def eliminate_dead_code(graph: Graph) -> None:
    for node in list(reversed(graph.nodes)):
        if node.target is aten.detach.default:
            node.replace_all_uses_with(node.all_input_nodes[0])
        if _is_pure(node) and not node.users:
            graph.erase_node(node)


def hoist_loop_invariants(graph: Graph, begin: Node, end: Node) -> None:
    nodes = list(graph.nodes)
    body = nodes[nodes.index(begin) + 1 : nodes.index(end)]
    loop_variant = {begin, *body}
    mutated = collect_mutated_storages(body)
    # A constant stays in the loop, where Inductor can fuse it into its users, unless one of those is hoisted.
    constant_nodes = {node for node in body if _is_pure(node) and not node.all_input_nodes}
    for node in body:
        inputs = node.all_input_nodes
        if (
            _is_pure(node)
            and inputs
            and loop_variant.isdisjoint(set(inputs) - constant_nodes)
            and mutated.isdisjoint(map(get_storage_node, [node, *inputs]))
        ):
            for hoisted in [*(input_node for input_node in inputs if input_node in loop_variant), node]:
                begin.prepend(hoisted)
                loop_variant.remove(hoisted)


def eliminate_common_subexpressions(graph: Graph) -> None:
    mutated_anywhere = collect_mutated_storages(graph.nodes)
    versions: Counter[Node] = Counter()
    nodes = list(graph.nodes)
    # A later iteration sees all of the body's mutations, so they count from the start of the loop.
    loop_mutations = {
        begin: collect_mutated_storages(nodes[nodes.index(begin) : nodes.index(end)])
        for begin, end in find_loops(graph)
    }
    canonical_nodes: dict[Hashable, Node] = {}

    def format_versioned(value: Any) -> str:
        return f"%{value.name}@{versions[get_storage_node(value)]}" if isinstance(value, Node) else repr(value)

    for node in nodes:
        versions.update(get_mutated_storages(node) | loop_mutations.get(node, set()))
        is_mutated_temporary = (
            get_storage_node(node) in mutated_anywhere and get_storage_node(node).op == "call_function"
        )
        if _is_pure(node) and node.all_input_nodes and not is_mutated_temporary:
            canonical = canonical_nodes.setdefault(
                (node.target, repr(map_aggregate((node.args, node.kwargs), format_versioned))), node
            )
            if canonical is not node:
                node.replace_all_uses_with(canonical)
                graph.erase_node(node)


def replace_views_with_reshapes(graph: Graph) -> None:
    """Inductor may choose other strides than the trace recorded, on which `view` would fail."""
    mutated = collect_mutated_storages(graph.nodes)
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default) and get_storage_node(node) not in mutated:
            node.target = aten.reshape.default


def make_activations_in_place(graph: Graph) -> None:
    """Without a compiler to fuse it, an in-place ReLU at least avoids a second tensor in the cache."""
    block_index = 0
    block_indices = {}
    for node in graph.nodes:
        block_index += node.target is LOOP_MARKER
        block_indices[node] = block_index
        if node.target is aten.relu.default:
            (source,) = node.all_input_nodes
            is_temporary = (
                source.op == "call_function" and get_storage_node(source) is source and len(source.users) == 1
            )
            if is_temporary and source.target is not operator.getitem and block_indices[source] == block_index:
                node.target = aten.relu_.default


def simplify_graph(graph: Graph) -> None:
    eliminate_dead_code(graph)
    for begin, end in find_loops(graph):
        hoist_loop_invariants(graph, begin, end)
    eliminate_common_subexpressions(graph)
