"""Exact rewrites that remove launches, or that leave fewer forms for the patterns to match."""

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node

from fastadv.compiler.fusion.graph_index import GraphIndex, get_item, is_call
from fastadv.compiler.fusion.tensor_specs import get_spec
from fastadv.compiler.loops import LOOP_MARKER
from fastadv.compiler.passes import eliminate_dead_code, find_loops, get_storage_node
from fastadv_kernels import dropout_masks

aten = torch.ops.aten
_FUNCTIONAL_FORMS = {
    aten.relu_.default: aten.relu.default,
    aten.silu_.default: aten.silu.default,
    aten.gelu_.default: aten.gelu.default,
    aten.add_.Tensor: aten.add.Tensor,
}
CONVERSIONS = (aten._to_copy.default, aten.clone.default)
_COPY_FREE_USERS = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.silu_backward.default,
    aten._to_copy.default,
)
"""These return no view of an input, so removing a copy before them cannot make a program's result alias its input."""


def is_conversion(node: Any) -> bool:
    """Whether `node` is a copy that changes at most the dtype and the strides."""
    if not is_call(node, *CONVERSIONS):
        return False
    return get_spec(node).device == get_spec(node.args[0]).device


def _replace_in_place_operators(graph: Graph) -> None:
    index = GraphIndex(graph)
    for node in index.nodes:
        if node.target not in _FUNCTIONAL_FORMS:
            continue
        source = node.all_input_nodes[0]
        is_temporary = source.op == "call_function" and get_storage_node(source) is source
        is_carry = any(parent.target is LOOP_MARKER for parent in source.all_input_nodes)
        other_users = [user for user in source.users if user is not node]
        is_last_use = all(
            get_storage_node(user) is user and index.positions[user] < index.positions[node] for user in other_users
        )
        has_same_spec = all(get_spec(operand) == get_spec(node) for operand in node.all_input_nodes)
        is_local = index.blocks[source] == index.blocks[node]
        if is_temporary and not is_carry and is_last_use and has_same_spec and is_local:
            node.target = _FUNCTIONAL_FORMS[node.target]


def _replace_copies_into_empty_tensors(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, source = node.args[:2]
        spec = get_spec(node)
        is_fresh = is_call(destination, aten.empty_like.default) and len(destination.users) == 1
        if is_fresh and spec.is_supported and spec.shape == get_spec(source).shape:
            memory_format = torch.contiguous_format if spec.is_contiguous else torch.channels_last
            node.target = aten._to_copy.default
            node.args = (source,)
            node.kwargs = {"dtype": spec.dtype, "device": spec.device, "memory_format": memory_format}


def _remove_identities(graph: Graph) -> None:
    index = GraphIndex(graph)
    reshaped = {
        get_storage_node(node) for node in index.writes if torch.Tag.inplace_view in getattr(node.target, "tags", ())
    }
    for node in index.nodes:
        source = next(iter(node.all_input_nodes), node)
        if is_call(node, aten.t.default) and is_call(source, aten.t.default) and get_storage_node(node) not in reshaped:
            node.replace_all_uses_with(source.all_input_nodes[0])
        elif is_call(node, aten.alias.default) and get_storage_node(node) not in reshaped:
            node.replace_all_uses_with(source)
        elif is_conversion(node) and index.written.isdisjoint([node, get_storage_node(source)]):
            spec = get_spec(node)
            # The strides of an axis of size 1 can differ, but address the same memory.
            has_same_layout = spec.is_supported and spec._replace(strides=()) == get_spec(source)._replace(strides=())
            if has_same_layout and all(is_call(user, *_COPY_FREE_USERS) for user in node.users):
                node.replace_all_uses_with(source)


def _skip_unused_carries(graph: Graph) -> None:
    """A loop that draws no random numbers need not advance its key."""
    for begin, end in find_loops(graph):
        updated: list[Node] = list(end.args[0])  # type: ignore[arg-type]
        for position, node in enumerate(updated):
            carry = get_item(begin, position)
            if carry and list(carry.users) == [node] and list(node.users) == [end] and not get_item(end, position):
                updated[position] = carry
        end.update_arg(0, updated)


def _split_convolution_backward(graph: Graph) -> None:
    """cuDNN computes the input gradient and the weight gradient with separate kernels in any case."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        *arguments, output_mask = node.args
        input_gradient = get_item(node, 0)
        if input_gradient and any(output_mask[1:]):
            node.args = (*arguments, [False, *output_mask[1:]])
            with graph.inserting_before(input_gradient):
                input_gradient.update_arg(0, graph.call_function(node.target, (*arguments, [True, False, False])))


def _is_dropout_mask(node: Any) -> bool:
    while isinstance(node, Node) and (is_conversion(node) or get_storage_node(node) is not node):
        node = node.args[0]
    return is_call(node, dropout_masks.target)


def _read_masked_activations(graph: Graph) -> None:
    """A masked gradient is zero where the mask is, so the ReLU's backward can test the masked output.

    The unmasked output then need not be stored.
    """
    index = GraphIndex(graph)
    for node in index.find_calls(aten.threshold_backward.default):
        gradient: Any = node.args[0]
        saved: Any = node.args[1]
        if node.args[2] != 0 or not is_call(gradient, aten.mul.Tensor) or not _is_dropout_mask(gradient.args[1]):
            continue
        for user in list(saved.users):
            is_masked = is_call(user, aten.mul.Tensor) and user.args == (saved, gradient.args[1])
            if is_masked and user not in index.written and index.positions[user] < index.positions[node]:
                node.update_arg(1, user)


def _batch_counter_updates(graph: Graph) -> None:
    """One launch for the `num_batches_tracked` of all BatchNorm layers, if nothing else in the graph reads them."""
    index = GraphIndex(graph)
    increments = [
        node
        for node in index.find_calls(aten.add_.Tensor)
        if node.args[1:] == (1,) and not node.kwargs and get_spec(node).dtype == torch.int64
        if get_storage_node(node).op != "call_function" and not get_spec(node).shape and index.blocks[node] % 2 == 0
    ]
    others = set(index.nodes).difference(increments)
    read_elsewhere = {get_storage_node(source) for node in others for source in node.all_input_nodes}
    increments = [node for node in increments if get_storage_node(node) not in read_elsewhere]
    counts = Counter(map(get_storage_node, increments))
    if len(counts) > 1:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten._foreach_add_.ScalarList, (list(counts), list(counts.values())))
        for node in increments:
            graph.erase_node(node)


def canonicalize_graph(graph: Graph) -> None:
    for rewrite in (
        _replace_in_place_operators,
        _replace_copies_into_empty_tensors,
        _remove_identities,
        _skip_unused_carries,
        _split_convolution_backward,
        _read_masked_activations,
        _batch_counter_updates,
    ):
        rewrite(graph)
        eliminate_dead_code(graph)
