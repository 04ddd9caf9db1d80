"""A matched group of nodes, and the candidates that could replace it."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from fastadv.compiler.fusion.tensor_specs import get_spec, run_node
from fastadv.compiler.passes import get_mutated_storages
from fastadv_kernels.dispatch import REFERENCE_TARGETS

UNFUSED = "unfused"
"""The candidate that keeps the traced operators. Every region has it."""


@dataclass(frozen=True)
class Call:
    target: Any
    args: tuple[Any, ...]
    results: Sequence[Node | None]
    """The node that each output replaces, or None for an unused output."""
    anchor: Node | None = None
    """The node at whose position the call runs. By default, the region's last."""
    is_loop_invariant: bool = field(default=False, kw_only=True)
    """Whether the call will be hoisted out of its loop, so that a timing leaves it out."""

    @property
    def returns_sequence(self) -> bool:
        return [str(result.type) for result in self.target._schema.returns] != ["Tensor"]

    def run(self, values: Mapping[Node, Any], *, as_reference: bool = False) -> dict[Node, Tensor]:
        target = REFERENCE_TARGETS[self.target] if as_reference else self.target
        outputs = target(*map_arg(self.args, values.__getitem__))
        pairs = zip(self.results, outputs if self.returns_sequence else [outputs], strict=True)
        return {node: output for node, output in pairs if node}


Candidate = Sequence[Call | Node]
"""New calls, and nodes of the region that stay as they are, in the order of execution."""


@dataclass(frozen=True)
class Region:
    kind: str
    nodes: Sequence[Node]
    """In graph order."""
    candidates: Mapping[str, Candidate]
    """By name, with the candidate that has the fewest launches first."""
    weights: Sequence[Node] = field(default=(), kw_only=True)
    """Inputs whose test values are scaled by their fan-in, so that a product does not swamp its epilogue."""
    views: Sequence[Node] = field(default=(), kw_only=True)
    """Inputs that are views of other inputs, and so cannot have test values of their own."""
    mismatch_fraction: float = field(default=0.0, kw_only=True)
    """The fraction of outputs that may differ from the reference, for a discontinuous function such as sign."""

    @cached_property
    def inputs(self) -> list[Node]:
        members = set(self.nodes)
        return list(dict.fromkeys(s for node in self.nodes for s in node.all_input_nodes if s not in members))

    @cached_property
    def outputs(self) -> list[Node]:
        """The nodes that are used outside the region, and the inputs that it updates in place."""
        members = set(self.nodes)
        return [*(node for node in self.nodes if not members.issuperset(node.users)), *self.updated_inputs]

    @cached_property
    def updated_inputs(self) -> list[Node]:
        written = set().union(*map(get_mutated_storages, self.nodes))
        return [node for node in self.inputs if node in written]

    @cached_property
    def approximate_candidates(self) -> dict[str, Call]:
        """The last call of each candidate whose reference is that of its own kernels, not the unfused operators."""
        last_steps = {name: steps[-1] for name, steps in self.candidates.items()}
        return {
            name: step
            for name, step in last_steps.items()
            if isinstance(step, Call) and step.target in REFERENCE_TARGETS
        }

    def describe(self) -> str:
        """Equal for two regions that do the same work on tensors of the same specs."""
        indices = {node: f"%{index}" for index, node in enumerate([*self.inputs, *self.nodes])}
        calls = [(str(node.target), map_arg((node.args, node.kwargs), indices.__getitem__)) for node in self.nodes]
        return repr(([get_spec(node) for node in self.inputs], calls, [indices[node] for node in self.outputs]))

    def run_loop_invariants(self, name: str, inputs: Mapping[Node, Tensor]) -> dict[Node, Tensor]:
        """`inputs` and the results of the loop-invariant calls, which `run_candidate` then does not repeat."""
        values = dict(inputs)
        for step in self.candidates.get(name, ()):
            if isinstance(step, Call) and step.is_loop_invariant:
                values |= step.run(values)
        return values

    def run_candidate(self, name: str, inputs: Mapping[Node, Tensor], *, as_reference: bool = False) -> list[Tensor]:
        values: dict[Node, Any] = dict(inputs)
        for step in self.nodes if name == UNFUSED else self.candidates[name]:
            if isinstance(step, Node):
                values[step] = run_node(step, values)
            elif not (step.is_loop_invariant and step.results[0] in values):
                values |= step.run(values, as_reference=as_reference)
        if call := self.approximate_candidates.get(name):
            return [values[node] for node in call.results if node]
        return [values[node] for node in self.outputs]

    def apply_candidate(self, name: str) -> None:
        """Edits the graph. Each result keeps its node, so other regions that read it stay valid."""
        if name == UNFUSED:
            return
        graph = self.nodes[0].graph
        calls = [step for step in self.candidates[name] if isinstance(step, Call)]
        kept = {step for step in self.candidates[name] if isinstance(step, Node)}
        cursors = {}
        for anchor in dict.fromkeys(call.anchor or self.nodes[-1] for call in calls):
            with graph.inserting_after(anchor):
                cursors[anchor] = graph.call_function(operator.index)
        for call in calls:
            cursor = cursors[call.anchor or self.nodes[-1]]
            replacements: list[tuple[Any, tuple[Any, ...]]] = [(call.target, call.args)]
            if call.returns_sequence:
                with graph.inserting_before(cursor):
                    fused = graph.call_function(call.target, call.args)
                replacements = [(operator.getitem, (fused, index)) for index in range(len(call.results))]
            for node, (target, args) in zip(call.results, replacements, strict=True):
                if node:
                    node.target = target
                    node.args = args
                    node.kwargs = {}
                    cursor.prepend(node)
                    kept.add(node)
        for node in [*cursors.values(), *reversed(self.nodes)]:
            if node not in kept:
                graph.erase_node(node)
