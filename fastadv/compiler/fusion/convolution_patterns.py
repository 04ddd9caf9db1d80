"""Matches convolutions and their input gradients, each with the operators that follow it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fastadv.compiler.fusion.canonicalize import is_conversion
from fastadv.compiler.fusion.epilogue_pattern import match_epilogue
from fastadv.compiler.fusion.fp8 import build_fp8_candidates
from fastadv.compiler.fusion.graph_index import GraphIndex, find_user, get_arguments, get_item, is_call
from fastadv.compiler.fusion.region import Call, Candidate, Region
from fastadv.compiler.fusion.tensor_specs import get_spec, is_feature_map
from fastadv_kernels import linf_step
from fastadv_kernels.convolution import convolution
from fastadv_kernels.epilogue import epilogue as epilogue_kernel
from fastadv_kernels.implicit_gemm import Tile, list_tiles, shortlist_tiles
from fastadv_kernels.input_gradient import input_gradient
from fastadv_kernels.max_pool import max_pool
from fastadv_kernels.stem_gradient import MAX_CHANNELS, MAX_STRIDE, list_stem_tiles, stem_gradient

aten = torch.ops.aten
LIBRARY = "library + epilogue"
"""The candidate that runs PyTorch's convolution, which is cuDNN on a GPU, and then one elementwise kernel."""
_SIGN_MISMATCH_FRACTION = 1e-3
_ARGMAX_MISMATCH_FRACTION = 0.03
"""In bf16, the two largest values of about 1% of pooling windows round to the same number."""


class Geometry(NamedTuple):
    weight: Node
    stride: int
    padding: list[int]


def _match_geometry(node: Node, source: Node) -> Geometry | None:
    """The arguments of a dense 2-D convolution, or of its backward, that reads `source`."""
    arguments = get_arguments(node)
    weight = arguments["weight"]
    is_dense = arguments["groups"] == 1 and not arguments["transposed"] and set(arguments["dilation"]) == {1}
    has_supported_inputs = is_feature_map(source) and is_feature_map(weight)
    if not is_dense or not has_supported_inputs or len(set(arguments["stride"])) > 1:
        return None
    return Geometry(weight, arguments["stride"][0], [arguments["padding"][0], arguments["padding"][-1]])


def _name_tiles(tiles: list[Tile]) -> dict[str, list[int]]:
    return {f"triton {tile.name}": list(tile) for tile in tiles}


def _list_tiles(geometry: Geometry, product: Node) -> dict[str, list[int]]:
    weight = get_spec(geometry.weight)
    shape = get_spec(product).shape
    tiles = list_tiles(shape[1], weight.shape.numel() // shape[1], weight.dtype.itemsize)
    return _name_tiles(shortlist_tiles(tiles, shape.numel() // shape[1], shape[1]))


def _match_pooled_convolution(index: GraphIndex, node: Node, geometry: Geometry, pool: Node) -> Region | None:
    images, _, bias, *options = node.args
    _, window, stride, padding, output_size, _, *operands = pool.args
    results = [get_item(pool, position) for position in range(3 if operands[-1] else 2)]
    nodes = index.sort_nodes([node, pool, *results])
    if node in operands or not index.can_merge(nodes, results):
        return None
    candidates: dict[str, Candidate] = {}
    if (window, stride, padding) == (2, 2, 0) and output_size == [size // 2 for size in get_spec(node).shape[2:]]:
        for name, tile in _list_tiles(geometry, node).items():
            candidates[name] = [Call(convolution.target, (images, *geometry, True, tile, bias, *operands), results)]
    if bias is not None:
        candidates[LIBRARY] = [
            Call(node.target, (images, geometry.weight, None, *options), [node]),
            Call(pool.target, (*pool.args[:5], bias, *operands), results),
        ]
    if not candidates:
        return None
    return Region(
        "pooled convolution", nodes, candidates, weights=[geometry.weight], mismatch_fraction=_ARGMAX_MISMATCH_FRACTION
    )


def match_convolutions(index: GraphIndex) -> Iterator[Region]:
    for node in index.find_calls(aten.convolution.default):
        arguments: tuple[Any, ...] = node.args
        images, weight, bias, *options = arguments
        geometry = _match_geometry(node, images)
        if not geometry or not is_feature_map(node):
            continue
        pool = find_user(node, max_pool.target)
        if pool and (region := _match_pooled_convolution(index, node, geometry, pool)):
            yield region
            continue
        epilogue = match_epilogue(index, [node], node)
        if not epilogue or (bias is None and not epilogue.nodes):
            continue
        operands = epilogue.get_operands(bias)
        candidates = build_fp8_candidates(index, node, geometry, epilogue, bias)
        candidates |= {
            name: [Call(convolution.target, (images, *geometry, False, tile, *operands), epilogue.results)]
            for name, tile in _list_tiles(geometry, node).items()
        }
        # Where the convolution's own node is a result, it cannot also hold the value without the bias.
        if node not in epilogue.results:
            candidates[LIBRARY] = [
                Call(node.target, (images, weight, None, *options), [node]),
                Call(epilogue_kernel.target, (node, *operands), epilogue.results),
            ]
        elif epilogue.nodes:
            activate = Call(epilogue_kernel.target, (node, None, *operands[1:-1], False), [epilogue.result])
            candidates[LIBRARY] = [node, activate]
        yield Region("convolution", [node, *epilogue.nodes], candidates, weights=[weight])


def _find_input_gradients(index: GraphIndex) -> Iterator[tuple[Node, Node, Geometry]]:
    for node in index.find_calls(aten.convolution_backward.default):
        value = get_item(node, 0)
        geometry = _match_geometry(node, node.all_input_nodes[0])
        if value and len(node.users) == 1 and geometry and is_feature_map(value):
            yield node, value, geometry


def match_input_gradients(index: GraphIndex) -> Iterator[Region]:
    for node, value, geometry in _find_input_gradients(index):
        epilogue = match_epilogue(index, [node, value], value)
        if not epilogue or not epilogue.nodes or value in epilogue.results:
            continue
        arguments = node.args[0], *geometry, list(get_spec(value).shape)
        candidates = build_fp8_candidates(index, node, geometry, epilogue)
        candidates |= {
            name: [Call(input_gradient.target, (*arguments, tile, *epilogue.get_operands()), epilogue.results)]
            for name, tile in _list_tiles(geometry, value).items()
        }
        elementwise = Call(epilogue_kernel.target, (value, *epilogue.get_operands()), epilogue.results)
        candidates[LIBRARY] = [node, value, elementwise]
        yield Region("input gradient", [node, value, *epilogue.nodes], candidates, weights=[geometry.weight])


def _match_linf_step(value: Node) -> tuple[list[Node], Node | None] | None:
    """The nodes from the gradient `value` to a Linf step, and the divisor of any input normalisation between them."""
    nodes = []
    divisor: Any = None
    while len(value.users) == 1:
        (user,) = value.users
        nodes.append(user)
        if is_call(user, linf_step.target) and user.args[1] is value and user.args.count(value) == 1:
            return nodes, divisor
        if is_call(user, aten.div.Tensor) and divisor is None and user.args[0] is value:
            divisor = user.args[1]
            spec = get_spec(divisor)
            if spec.dtype != torch.float32 or spec.shape[-2:] != (1, 1) or spec.shape[:-3].numel() != 1:
                return None
        elif not is_conversion(user) or get_spec(user).dtype != torch.float32:
            return None
        value = user
    return None


def match_stem_gradients(index: GraphIndex) -> Iterator[Region]:
    for node, value, geometry in _find_input_gradients(index):
        weight = get_spec(geometry.weight)
        is_padding_partial = all(pad < size for pad, size in zip(geometry.padding, weight.shape[2:], strict=True))
        if weight.shape[1] > MAX_CHANNELS or geometry.stride > MAX_STRIDE or not is_padding_partial:
            continue
        nodes = [node, value]
        operands: tuple[Any, ...] = None, []
        if (step := _match_linf_step(value)) and index.can_merge([*nodes, *step[0]], step[0][-1:]):
            nodes += step[0]
            current, _, *step_operands = nodes[-1].args
            operands = step[1], [current, *step_operands]
        arguments = node.args[0], *geometry, list(get_spec(value).shape)
        candidates = {
            name: [Call(stem_gradient.target, (*arguments, tile, *operands), nodes[-1:])]
            for name, tile in _name_tiles(list_stem_tiles(weight.dtype.itemsize)).items()
        }
        fraction = _SIGN_MISMATCH_FRACTION if operands[1] else 0.0
        yield Region("stem gradient", nodes, candidates, weights=[geometry.weight], mismatch_fraction=fraction)
