"""Matches max pooling, BatchNorm, and the classifier head of an attack pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fastadv.compiler.fusion.canonicalize import is_conversion
from fastadv.compiler.fusion.epilogue_pattern import match_epilogue
from fastadv.compiler.fusion.graph_index import GraphIndex, find_user, get_arguments, get_item, is_call
from fastadv.compiler.fusion.region import Call, Region
from fastadv.compiler.fusion.tensor_specs import get_spec, is_feature_map
from fastadv_kernels.batch_norm import batch_norm, batch_norm_backward
from fastadv_kernels.classifier_head import IGNORE_INDEX, MAX_CLASSES, classifier_head
from fastadv_kernels.fixed_batch_norm import fixed_batch_norm
from fastadv_kernels.max_pool import max_pool, max_pool_backward

aten = torch.ops.aten
TRITON = "triton"
_MAX_POOL_WINDOW = 5
"""The kernel unrolls the window."""
_NO_REDUCTION = 0


def _match_pooling_geometry(node: Node) -> tuple[int, int, int] | None:
    arguments = get_arguments(node)
    sizes = arguments["kernel_size"], arguments["stride"] or arguments["kernel_size"], arguments["padding"]
    if any(len(set(size)) > 1 for size in sizes) or set(arguments["dilation"]) != {1}:
        return None
    window, stride, padding = (size[0] for size in sizes)
    return (window, stride, padding) if window <= _MAX_POOL_WINDOW else None


def match_max_pools(index: GraphIndex) -> Iterator[Region]:
    """A region holds a pooling and its backward calls, because the kernels' indices are not PyTorch's."""
    for node in index.find_calls(aten.max_pool2d_with_indices.default):
        images = node.args[0]
        value = get_item(node, 0)
        indices = get_item(node, 1)
        backwards = list(indices.users) if indices else []
        geometry = _match_pooling_geometry(node)
        if not geometry or not value or not all(map(is_feature_map, [images, value, *backwards])):
            continue
        if not all(is_call(user, aten.max_pool2d_with_indices_backward.default) for user in backwards):
            continue
        if not (epilogue := match_epilogue(index, [node, value, indices], value, [indices])):
            continue
        forward = index.sort_nodes([node, value, indices, *epilogue.nodes])
        arguments = images, *geometry, list(get_spec(value).shape[2:]), *epilogue.get_operands()
        calls = [Call(max_pool.target, arguments, [*epilogue.results, indices], forward[-1])]
        if any(user.args[0] in forward for user in backwards):
            continue
        for user in backwards:
            backward_arguments = user.args[0], indices, *geometry, list(get_spec(images).shape)
            calls.append(Call(max_pool_backward.target, backward_arguments, [user], user))
        yield Region("max pool", index.sort_nodes([*forward, *backwards]), {TRITON: calls})


def _are_fp32_tensors(*nodes: Any) -> bool:
    return all(get_spec(node).dtype == torch.float32 and get_spec(node).is_contiguous for node in nodes)


def _match_fixed_batch_norm(
    index: GraphIndex, node: Node, value: Node, operands: tuple[Any, ...], bias: Node | None
) -> Iterator[Region]:
    """There is no match if any output of `node` other than `value` is used."""
    if epilogue := match_epilogue(index, [node, value], value):
        call = Call(fixed_batch_norm.target, (*operands, *epilogue.get_operands(bias)), epilogue.results)
        yield Region("fixed batch norm", [node, value, *epilogue.nodes], {TRITON: [call]})


def match_batch_norms(index: GraphIndex) -> Iterator[Region]:
    for node in index.find_calls(aten.native_batch_norm.default):
        arguments: tuple[Any, ...] = node.args
        features, weight, bias, running_mean, running_var, training, momentum, eps = arguments
        value, *statistics = (get_item(node, position) for position in range(3))
        if not value or not is_feature_map(features) or not is_feature_map(value):
            continue
        if not _are_fp32_tensors(weight, bias, running_mean, running_var):
            continue
        if not training:
            yield from _match_fixed_batch_norm(
                index, node, value, (features, weight, running_mean, running_var, eps), bias
            )
        elif epilogue := match_epilogue(index, [node, value, *statistics], value, statistics):
            operands = features, weight, running_mean, running_var, momentum, eps, *epilogue.get_operands(bias)
            total = epilogue.total if epilogue.total in epilogue.results[1:] else None
            call = Call(batch_norm.target, operands, [epilogue.result, total, *statistics])
            yield Region("batch norm", index.sort_nodes([node, value, *statistics, *epilogue.nodes]), {TRITON: [call]})


def match_batch_norm_backwards(index: GraphIndex) -> Iterator[Region]:
    for node in index.find_calls(aten.native_batch_norm_backward.default):
        gradient, features, weight, _, running_var, mean, inverse_std, training, eps, _ = node.args
        results = [get_item(node, position) for position in range(3)]
        if not results[0] or not all(map(is_feature_map, [gradient, features, results[0]])):
            continue
        nodes = index.sort_nodes([node, *results])
        if not training and _are_fp32_tensors(weight, running_var):
            yield from _match_fixed_batch_norm(
                index, node, results[0], (gradient, weight, None, running_var, eps), None
            )
        elif training and _are_fp32_tensors(weight) and index.can_merge(nodes, results):
            call = Call(batch_norm_backward.target, (gradient, features, weight, mean, inverse_std), results)
            yield Region("batch norm backward", nodes, {TRITON: [call]})


def _trace_inputs(node: Node, *targets: object) -> list[Any]:
    """The producers of `node`'s first argument, nearest first, if they call exactly `targets`."""
    nodes: list[Any] = [node]
    for target in targets:
        nodes.append(nodes[-1].args[0])
        if not is_call(nodes[-1], target):
            return []
    return nodes[1:]


def _match_cross_entropy_gradient(node: Node) -> tuple[list[Node | None], Node, Node] | None:
    """From `nll_loss_backward` of a plain sum of losses: all nodes from the logits to their gradient, in order."""
    _, log_probabilities, labels, *options, _ = node.args
    forward = find_user(log_probabilities, aten.nll_loss_forward.default)  # type: ignore[arg-type]
    seed = _trace_inputs(node, aten.expand.default, aten.ones_like.default, aten.sum.default)
    backward = find_user(node, aten._log_softmax_backward_data.default)
    if not forward or not seed or not backward or options != [None, _NO_REDUCTION, IGNORE_INDEX]:
        return None
    losses = get_item(forward, 0)
    is_same_loss = losses is seed[-1].args[0] and forward.args == (log_probabilities, labels, *options)
    is_softmax = is_call(log_probabilities, aten._log_softmax.default) and backward.args[1] is log_probabilities
    if not losses or not is_same_loss or not is_softmax or forward.all_input_nodes[0].args[1] not in (1, -1):
        return None
    return [forward.all_input_nodes[0], forward, *forward.users, *seed, node], losses, backward


def match_classifier_heads(index: GraphIndex) -> Iterator[Region]:
    for node in index.find_calls(aten.nll_loss_backward.default):
        if not (matched := _match_cross_entropy_gradient(node)):
            continue
        nodes, losses, logit_gradient = matched
        logits: Any = node.all_input_nodes[1].args[0]
        product = find_user(logit_gradient, aten.mm.default)
        if not is_call(logits, aten.addmm.default) or logits.kwargs or not product:
            continue
        bias, features, transposed = logits.args
        weight: Any = product.args[1]
        class_count = get_spec(logits).shape[1]
        if not is_call(transposed, aten.t.default) or transposed.args[0] is not weight or class_count > MAX_CLASSES:
            continue
        if not _are_fp32_tensors(weight, bias) or get_spec(bias).shape != (class_count,):
            continue
        nodes += [logits, logit_gradient, product]
        gradient = product
        cast = find_user(product, aten._to_copy.default)
        if cast and is_conversion(features) and get_spec(cast) == get_spec(features.args[0]):
            nodes += [features, cast]
            features = features.args[0]
            gradient = cast
        derivative = find_user(gradient, aten.threshold_backward.default)
        has_relu = False
        if derivative and is_call(features, aten.relu.default) and derivative.args == (gradient, features, 0):
            nodes += [features, derivative]
            features = features.args[0]
            gradient = derivative
            has_relu = True
        results = [gradient, logits, losses]
        if get_spec(features).is_supported and get_spec(gradient).is_contiguous and index.can_merge(nodes, results):
            call = Call(classifier_head.target, (features, weight, bias, node.args[2], has_relu), results)
            members = index.sort_nodes(nodes)
            yield Region("classifier head", members, {TRITON: [call]}, weights=[weight], views=[transposed])
