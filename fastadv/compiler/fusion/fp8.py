"""FP8 candidates for the convolutions of a training step's attack loops."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fastadv.compiler.fusion.epilogue_pattern import Epilogue
from fastadv.compiler.fusion.graph_index import GraphIndex, get_arguments, get_item, is_call
from fastadv.compiler.fusion.region import UNFUSED, Call, Candidate, Region
from fastadv.compiler.fusion.tensor_specs import get_spec
from fastadv.compiler.passes import (
    eliminate_common_subexpressions,
    eliminate_dead_code,
    find_loops,
    hoist_loop_invariants,
)
from fastadv_kernels.fp8_convolution import fp8_convolution, list_fp8_tiles
from fastadv_kernels.implicit_gemm import shortlist_tiles
from fastadv_kernels.quantize import quantize

_MAX_LAYERS_PER_SCALE = 8
"""Magnitudes drift from layer to layer, so a sample's scale is measured again after this many."""


@dataclass
class Fp8Usage:
    convolution_count: int = 0
    """Forward convolutions and input gradients."""
    is_simulated: bool = False


_usage: ContextVar[Fp8Usage | None] = ContextVar("fp8_usage", default=None)


def get_fp8_usage() -> Fp8Usage | None:
    """None outside `allow_fp8_attack`."""
    return _usage.get()


@contextmanager
def allow_fp8_attack(*, enabled: bool, log_message: Callable[[str], None]) -> Iterator[None]:
    """Applies to the program that is built inside, and logs the outcome. Only a training step may enable it."""
    usage = Fp8Usage() if enabled else None
    token = _usage.set(usage)
    try:
        yield
    finally:
        _usage.reset(token)
    if usage is None:
        return
    convolutions = f"{usage.convolution_count} convolutions and input gradients of the attack"
    if not usage.convolution_count:
        log_message(
            "--fp8-attack has no effect on this step. It needs a traced attack of two or more steps, convolutions "
            "with a multiple of 32 channels, and a CPU or a GPU on which the FP8 kernels are faster."
        )
    elif usage.is_simulated:
        log_message(f"Simulating FP8 on the CPU for {convolutions}. This is slower than without --fp8-attack.")
    else:
        log_message(f"FP8 is used for {convolutions}.")


def _is_in_attack_loop(index: GraphIndex, node: Node) -> bool:
    """Whether `node` is in a loop that computes no weight gradient and updates no weights or statistics."""
    block = index.blocks[node]
    if block % 2 == 0:
        return False
    backwards = index.find_calls(torch.ops.aten.convolution_backward.default)
    if any(index.blocks[other] == block and get_arguments(other)["output_mask"][1] for other in backwards):
        return False
    written = [
        storage for other, storages in index.writes.items() if index.blocks[other] == block for storage in storages
    ]
    return all(storage.op == "call_function" for storage in written)


def build_fp8_candidates(
    index: GraphIndex, node: Node, geometry: tuple[Node, int, list[int]], epilogue: Epilogue, bias: Node | None = None
) -> dict[str, Candidate]:
    """`node` is a convolution or its backward. Empty where FP8 is not allowed."""
    if not get_fp8_usage() or not _is_in_attack_loop(index, node):
        return {}
    weight, stride, padding = geometry
    source = node.args[0]
    spec = get_spec(epilogue.result)
    column_count = spec.shape[1]
    transposed = is_call(node, torch.ops.aten.convolution_backward.default)
    tiles = list_fp8_tiles(column_count, get_spec(source).shape[1])
    # These stand for intermediate values. Dead code elimination removes them if another candidate wins.
    with index.graph.inserting_before(node):
        *quantized, fp8_result = [index.graph.call_function(operator.index) for _ in range(5)]
    candidates: dict[str, Candidate] = {}
    for tile in shortlist_tiles(tiles, spec.shape.numel() // column_count, column_count):
        options = stride, padding, transposed, list(spec.shape), spec.dtype, list(tile)
        arguments = *quantized, *options, *epilogue.get_operands(bias)
        candidates[f"fp8 {tile.name}"] = [
            Call(quantize.target, (weight, transposed), quantized[2:], is_loop_invariant=True),
            Call(quantize.target, (source, False), quantized[:2]),
            Call(fp8_convolution.target, arguments, [*epilogue.results, fp8_result]),
        ]
    return candidates


def select_fp8(regions: Sequence[Region]) -> list[str]:
    """The selector of a simulation: FP8 wherever it is a candidate, and no other change."""
    return [next(iter(region.approximate_candidates), UNFUSED) for region in regions]


class _Quantized(NamedTuple):
    scales: Node
    depth: int
    """The number of layers since `scales` were measured."""
    producer: Node | None = None
    """The call whose last output is the FP8 form of the value, if it is usable."""


def _reuse_fp8_outputs(graph: Graph, layers: Sequence[Node]) -> None:
    """Makes each layer read the FP8 output of the layer before it, in place of a `quantize` launch."""
    known: dict[Any, _Quantized] = {}
    for layer in layers:
        arguments = get_arguments(layer)
        value = arguments["source"].args[0].args[0]
        quantized = known.get(value)
        if quantized and quantized.producer and quantized.depth < _MAX_LAYERS_PER_SCALE:
            output_index = 1 + get_arguments(quantized.producer)["keep_sum"]
            with graph.inserting_before(layer):
                layer.update_arg(0, graph.call_function(operator.getitem, (quantized.producer, output_index)))
            layer.update_arg(1, quantized.scales)
        else:
            quantized = _Quantized(arguments["sample_scales"], depth=0)
            known[value] = quantized
        # An addend with other scales can be of any magnitude: a residual branch may start with weights near zero.
        addend = known.get(arguments["addend"])
        if arguments["addend"] is None or (addend and addend.scales is quantized.scales):
            known[get_item(layer, 0)] = _Quantized(quantized.scales, quantized.depth + 1, layer)


def optimize_fp8_layers(graph: Graph, usage: Fp8Usage) -> None:
    """Runs after selection. Weights are quantized before their loop, and a feature map at most once."""
    for begin, end in find_loops(graph):
        hoist_loop_invariants(graph, begin, end)
    eliminate_common_subexpressions(graph)
    layers = [node for node in graph.nodes if is_call(node, fp8_convolution.target)]
    _reuse_fp8_outputs(graph, layers)
    eliminate_dead_code(graph)
    usage.convolution_count += len(layers)
