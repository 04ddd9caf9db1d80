"""Finds where each rewrite applies, from a model's call graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fastadv.instrumentation.call_graph import ACTIVATIONS, Call, CallId, iterate_tensors

MONOTONIC_ACTIVATIONS = frozenset({"relu", "relu6", "hardtanh", "tanh", "elu", "selu"})
_MIN_LARGE_KERNEL_SIZE = 5


@dataclass(frozen=True)
class RewritePlan:
    before_pooling: frozenset[CallId]
    """Activations and convolutions whose only consumer is a max pooling, which commutes with them and with a bias."""
    allows_hwcn: frozenset[CallId]
    """Convolutions whose output reaches a pooling or a large kernel through no layer that needs a standard layout."""
    head: CallId | None
    """The last dense layer."""
    before_dense: frozenset[CallId]
    """Calls whose only consumer is a dense layer."""
    foldable_batch_norms: Mapping[CallId, Call]
    """For each convolution whose only consumer is a BatchNorm with running statistics, that BatchNorm."""


def _feeds_only_pooling(call: Call) -> bool:
    if len(call.users) != 1:
        return False
    user = call.users[0]
    return user.name == "max_pool2d" or (user.name in MONOTONIC_ACTIVATIONS and _feeds_only_pooling(user))


def _allows_hwcn(call: Call) -> bool:
    return all(
        user.name == "max_pool2d"
        or (user.weight_shape is not None and min(user.weight_shape[2:]) >= _MIN_LARGE_KERNEL_SIZE)
        or (user.name in ACTIVATIONS and _allows_hwcn(user))
        for user in call.users
    )


def _is_sole_consumer(call: Call) -> bool:
    return len(call.inputs[0].users) == 1


def plan_rewrites(calls: Sequence[Call], model: nn.Module) -> RewritePlan:
    state_ids = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def can_fold_batch_norm(call: Call) -> bool:
        if len(call.users) != 1 or call.users[0].batch_norm is None:
            return False
        return all(id(tensor) in state_ids for tensor in iterate_tensors(call.users[0].batch_norm))

    convolutions = [call for call in calls if call.name == "conv2d"]
    activations = [
        call
        for call in calls
        if call.name in MONOTONIC_ACTIVATIONS and _is_sole_consumer(call) and not call.mutates_view
    ]
    dense_layers = [call for call in calls if call.name == "linear" and len(call.shape) == 2]
    return RewritePlan(
        before_pooling=frozenset(call.id for call in (*convolutions, *activations) if _feeds_only_pooling(call)),
        allows_hwcn=frozenset(call.id for call in convolutions if _allows_hwcn(call)),
        head=dense_layers[-1].id if dense_layers else None,
        before_dense=frozenset(
            call.id
            for call in calls[1:]
            if [user.name for user in call.users] == ["linear"] and _is_sole_consumer(call)
        ),
        foldable_batch_norms={call.id: call.users[0] for call in convolutions if can_fold_batch_norm(call)},
    )
