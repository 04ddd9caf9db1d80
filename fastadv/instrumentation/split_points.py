"""Split points of a network, and hooks that replace the activations at them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fastadv.instrumentation.call_graph import ACTIVATIONS, Call, CallId, CallInterceptor, record_call_graph

_BLOCK_ENDS = ACTIVATIONS | {"add", "iadd", "max_pool2d"}


def find_split_points(model: nn.Module, example: Tensor) -> list[Call]:
    """Return, in order, the layer and block outputs that no skip connection bypasses."""
    calls = record_call_graph(model, example[[0, 0]], training=False)
    indices = {call: index for index, call in enumerate(calls)}
    split_points = []
    last_user_index = 0
    for index, call in enumerate(calls[:-1]):
        is_mid_block = len(call.users) == 1 and call.users[0].name in ACTIVATIONS | {"max_pool2d"}
        if last_user_index <= index and call.name in _BLOCK_ENDS and call.users and not is_mid_block:
            split_points.append(call)
        last_user_index = max([last_user_index, *(indices[user] for user in call.users)])
    return split_points


class ActivationHook(CallInterceptor):
    """Applies each function in `hooks` to the result of its call."""

    def __init__(self, hooks: Mapping[CallId, Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self._hooks = hooks

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        return self._hooks[call](result) if call in self._hooks else result
