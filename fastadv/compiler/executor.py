"""Runs a traced graph as straight-line segments, some of them in a loop. Each segment is compiled separately."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fastadv.compiler.compiled_segment import CompiledSegment, SegmentOptions
from fastadv.compiler.loops import LOOP_MARKER
from fastadv.compiler.passes import collect_mutated_storages, get_mutated_storages, get_storage_node
from fastadv.compiler.profiler_ranges import RANGE_MARKER

Values = dict[Node, Any]

# The compiler would wrap these fused kernels in copies of every weight.
_UNCOMPILED_OPERATORS = (torch.ops.aten._fused_sgd_, torch.ops.aten._fused_adamw_)
_GRADIENT_ARGUMENTS = {"aten.sign.default": 0, "fastadv.linf_step.default": 1, "fastadv.l2_step.default": 1}
"""The index of the gradient among the arguments of each operator that takes an attack step."""
_MIN_COMPILED_OPERATORS = 8
"""A segment with fewer operators, views aside, has too little to fuse to amortize a run of the compiler."""


def _find_attack_gradients(nodes: Sequence[Node]) -> list[Node]:
    """Return the attack gradients. An error in one is evident before the attack's step, and small after it."""
    gradients = [node.args[index] for node in nodes if (index := _GRADIENT_ARGUMENTS.get(str(node.target))) is not None]
    return cast(list[Node], list(dict.fromkeys(gradients)))


def _is_worth_compiling(nodes: Sequence[Node]) -> bool:
    operator_count = sum(node.target is not operator.getitem and get_storage_node(node) is node for node in nodes)
    return operator_count >= _MIN_COMPILED_OPERATORS


def _extract_module(nodes: Sequence[Node], outputs: Sequence[Node]) -> tuple[GraphModule, list[Node]]:
    """Return a module that computes `outputs`, and the nodes that it takes as inputs.

    Compiled code cannot mutate an input that shares memory with another. A view of a mutated tensor is therefore
    recomputed from that tensor, wherever the tensor is available.
    """
    sources = {source for node in nodes for source in node.all_input_nodes}
    mutated = {node for node in collect_mutated_storages(nodes) if node.op == "get_attr" or node in sources}
    graph = Graph()
    inputs: list[Node] = []
    copies: dict[Node, Node] = {}

    def copy_node(node: Node) -> Node:
        copy = graph.node_copy(node, get_copy)
        copy.meta = {}
        return copy

    def copy_input(node: Node) -> Node:
        storage = get_storage_node(node)
        if storage is node or storage not in mutated:
            inputs.insert(0, node)
            with graph.inserting_before():
                return graph.placeholder(f"input_{len(inputs)}")
        is_in_place_result = bool(get_mutated_storages(node))
        return get_copy(node.all_input_nodes[0]) if is_in_place_result else copy_node(node)

    def get_copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = copy_input(node)
        return copies[node]

    for node in nodes:
        copies[node] = copy_node(node)
    graph.output([copies[node] for node in outputs])
    return GraphModule(torch.nn.Module(), graph), inputs


class _Segment:
    def __init__(self, nodes: Sequence[Node], options: SegmentOptions | None, carry: Mapping[Node, Node]) -> None:
        """Compile if `options` is given. `carry` maps each value that a loop carries to its previous value."""
        members = set(nodes)
        self.outputs = [node for node in nodes if not members.issuperset(node.users)]
        if options:
            # As outputs, they are covered by the check of the compiled code.
            self.outputs += [node for node in _find_attack_gradients(nodes) if node in members - set(self.outputs)]
        module, self.inputs = _extract_module(nodes, self.outputs)
        self.function: Callable[..., Any] = module.forward
        if options:
            carried_inputs = {
                index: self.inputs.index(carry[node])
                for index, node in enumerate(self.outputs)
                if carry.get(node) in self.inputs
            }
            self.function = CompiledSegment(module, options, carried_inputs)

    def __call__(self, values: Values) -> None:
        values.update(zip(self.outputs, self.function(*[values[node] for node in self.inputs]), strict=True))


def _bind_carry(marker: Node, carry: Sequence[Tensor], values: Values) -> None:
    values.update({item: carry[cast(int, item.args[1])] for item in marker.users})


def _match_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _Loop:
    def __init__(self, begin: Node, body: Sequence[Node], end: Node, options: SegmentOptions | None) -> None:
        self.begin = begin
        self.end = end
        self.initial, self.count = cast(tuple[list[Node], int], begin.args)
        self.updated = cast(list[Node], end.args[0])
        carry = {self.updated[cast(int, item.args[1])]: item for item in begin.users}
        self.body = _split_segments(body, options, carry)
        self.inputs = [*self.initial, *self.updated, *(node for segment in self.body for node in segment.inputs)]
        self.outputs = [*begin.users, *end.users, *(node for segment in self.body for node in segment.outputs)]

    def __call__(self, values: Values) -> None:
        carry = [values[node] for node in self.initial]
        for _ in range(self.count):
            _bind_carry(self.begin, carry, values)
            for segment in self.body:
                segment(values)
            # Only the strides of size-1 axes can differ, but those can change the layout that an operator selects.
            carry = [
                _match_strides(values[node], previous.stride())
                for node, previous in zip(self.updated, carry, strict=True)
            ]
        _bind_carry(self.end, carry, values)


def _split_segments(
    nodes: Sequence[Node], options: SegmentOptions | None, carry: Mapping[Node, Node]
) -> list[_Segment]:
    def should_compile(node: Node) -> bool:
        return (
            options is not None
            and node.target is not RANGE_MARKER
            and getattr(node.target, "overloadpacket", None) not in _UNCOMPILED_OPERATORS
        )

    segments = []
    for is_compilable, group in itertools.groupby(nodes, should_compile):
        members = list(group)
        segments.append(_Segment(members, options if is_compilable and _is_worth_compiling(members) else None, carry))
    return segments


def _is_marker_output(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target is LOOP_MARKER


class GraphExecutor:
    def __init__(self, graph: Graph, constants: Values, compile_options: SegmentOptions | None = None) -> None:
        """With `compile_options`, the first call compiles each segment and checks it."""
        self._constants = constants
        self._results = cast(list[Node], graph.output_node().args[0])
        self._stages: list[_Segment | _Loop] = []
        nodes = [node for node in graph.nodes if node.op == "call_function" and not _is_marker_output(node)]
        start = 0
        markers = [index for index, node in enumerate(nodes) if node.target is LOOP_MARKER]
        for begin, end in zip(markers[::2], markers[1::2], strict=True):
            self._stages += _split_segments(nodes[start:begin], compile_options, {})
            self._stages.append(_Loop(nodes[begin], nodes[begin + 1 : end], nodes[end], compile_options))
            start = end + 1
        self._stages += _split_segments(nodes[start:], compile_options, {})
        last_use = {node: stage for stage in self._stages for node in (*stage.outputs, *stage.inputs)}
        self._dead_after = {
            stage: [node for node, last_stage in last_use.items() if last_stage is stage and node not in self._results]
            for stage in self._stages
        }

    @torch.no_grad()
    def __call__(self) -> list[Tensor]:
        values = dict(self._constants)
        for stage in self._stages:
            stage(values)
            # An attack loop's copies of the weights would otherwise add to the update's peak memory.
            for node in self._dead_after[stage]:
                del values[node]
        return [values[node] for node in self._results]
