"""Queries on a traced graph that the patterns share."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Graph, Node

from fastadv.compiler.loops import LOOP_MARKER
from fastadv.compiler.passes import get_mutated_storages, get_storage_node


def get_arguments(node: Node) -> dict[str, Any]:
    """The arguments of an operator by name, with defaults filled in."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def get_item(node: Node, index: int) -> Node | None:
    """The node that reads output `index` of `node`, if that output is used."""
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def find_user(node: Node | None, *targets: object) -> Node | None:
    return next((user for user in (node.users if node else ()) if user.target in targets), None)


def is_call(node: Any, *targets: object) -> bool:
    return isinstance(node, Node) and node.target in targets


class GraphIndex:
    """The order and the side effects of a graph's nodes at the start of one pass."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = list(graph.nodes)
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self.writes = {node: written for node in self.nodes if (written := get_mutated_storages(node))}
        self.written: set[Node] = set().union(*self.writes.values())
        self.claimed: set[Node] = set()
        """The nodes of the regions that this pass has matched so far."""
        self.blocks: dict[Node, int] = {}
        """The number of loop markers up to each node, which is odd inside a loop."""
        marker_count = 0
        for node in self.nodes:
            marker_count += node.target is LOOP_MARKER
            self.blocks[node] = marker_count

    def find_calls(self, *targets: object) -> list[Node]:
        """Last first, so that a sum of two layers goes to the epilogue of the later layer."""
        return [node for node in reversed(self.nodes) if node.target in targets]

    def sort_nodes(self, nodes: Iterable[Node | None]) -> list[Node]:
        return sorted({node for node in nodes if node}, key=self.positions.__getitem__)

    def can_merge(self, nodes: Iterable[Node | None], results: Collection[Node | None]) -> bool:
        """Whether one call, at the position of the last of `nodes`, can replace them and compute only `results`."""
        ordered = self.sort_nodes(nodes)
        members = set(ordered)
        first = self.positions[ordered[0]]
        last = self.positions[ordered[-1]]
        if not self.claimed.isdisjoint(members) or self.blocks[ordered[0]] != self.blocks[ordered[-1]]:
            return False
        for node in ordered:
            for user in node.users:
                if user not in members and (node not in results or self.positions[user] < last):
                    return False
        inputs = {get_storage_node(source) for node in ordered for source in node.all_input_nodes}
        updated = set().union(*(self.writes.get(node, ()) for node in ordered))
        for node in self.nodes[first:last]:
            if node in members:
                continue
            if not inputs.isdisjoint(self.writes.get(node, ())):
                return False
            if updated and not updated.isdisjoint(map(get_storage_node, node.all_input_nodes)):
                return False
        return True
