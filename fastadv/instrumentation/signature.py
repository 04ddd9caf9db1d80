"""Records what a trace of a function would freeze, so that a caller can detect that a cached trace is stale."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fastadv.instrumentation.call_graph import iterate_tensors


@dataclass(frozen=True)
class Signature:
    """Equal for two calls that run the same operators, with the same scalars, on tensors at the same addresses.

    An in-place update of a weight keeps it. A replaced layer, a reassigned or moved weight, a new hook, and a changed
    attribute or global variable each change it, if they affect the computation.
    """

    operators: tuple[Hashable, ...]
    trainable_tensors: tuple[Tensor, ...] = field(default=(), compare=False)
    """The tensors that require a gradient, among those that the call read and did not create."""


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.operators: list[Hashable] = []
        self.trainable_tensors: dict[int, Tensor] = {}
        # Holding each tensor keeps its address from being reused.
        self._temporaries: list[Tensor] = []
        self._indices_by_address: dict[int, int] = {}
        self._register_temporaries(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch otherwise wraps every dispatch in a guard against Dynamo, which this mode never runs under."""
        return False

    def _register_temporaries(self, value: Any) -> None:
        for tensor in iterate_tensors(value):
            self._indices_by_address[tensor.data_ptr()] = len(self._temporaries)
            self._temporaries.append(tensor)

    def _describe_argument(self, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(self._describe_argument, value))
        if not isinstance(value, Tensor):
            return value
        address = value.data_ptr()
        if address in self._indices_by_address:
            return "temporary", self._indices_by_address[address]
        if value.requires_grad:
            self.trainable_tensors[id(value)] = value
        return address, value.shape, value.stride(), value.dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            # A literal such as `torch.tensor(mean)` has a new address in each call, and a trace freezes its values.
            self.operators.append(tuple(args[0].flatten().tolist()))
        else:
            self.operators.append((func, self._describe_argument((*args, *kwargs.items()))))
        result = func(*args, **kwargs)
        self._register_temporaries(result)
        return result


def record_signature(function: Callable[..., object], *inputs: Tensor) -> Signature:
    """Call `function` on `inputs` without gradients. If that fails, the signature equals no other."""
    recorder = _OperatorRecorder(inputs)
    try:
        with torch.no_grad(), recorder:
            function(*inputs)
    except Exception:  # A sparse tensor has no address, and the caller's checks report an error of `function` itself.
        return Signature((object(),))
    return Signature(tuple(recorder.operators), tuple(recorder.trainable_tensors.values()))
