"""Records which torch functions a model calls and how they feed each other.

Intercepting calls, unlike module hooks, covers layers, shared layers and functional calls alike.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastadv.instrumentation.module_state import fork_rng, preserve_module_state, set_training_mode

ACTIVATIONS = frozenset(
    "relu relu6 leaky_relu prelu rrelu elu celu selu gelu silu mish hardswish "
    "glu softplus softsign tanh hardtanh".split()
)
GATES = frozenset({"sigmoid", "hardsigmoid"})
RESHAPES = frozenset({"flatten", "view", "reshape"})
EXPORTS = frozenset({"numpy", "array", "tolist"})

CallId = tuple[str, int]
"""A function's name, and the call's index among that function's calls in one forward pass."""


class BatchNormOperands(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def get_batch_norm_operands(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BatchNormOperands | None:
    """Return the operands if the call is a BatchNorm that uses running statistics."""
    if function is not functional.batch_norm:
        return None
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.arguments["training"]:
        return None
    return BatchNormOperands(*(bound.arguments[name] for name in BatchNormOperands._fields))


@dataclass(eq=False)
class Call:
    id: CallId
    shape: torch.Size
    inputs: list["Call"]
    """The producers of the arguments that depend on the input images."""
    users: list["Call"] = field(default_factory=list)
    mutates_view: bool = False
    """Whether the call modifies a view in place."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    batch_norm: BatchNormOperands | None = None

    @property
    def name(self) -> str:
        return self.id[0]

    @property
    def weight_shape(self) -> torch.Size | None:
        """The shape of a convolution's kernel."""
        return self.args[1].shape if self.name == "conv2d" and len(self.args) > 1 else None


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from iterate_tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_tensors(item)


def _get_function_name(function: Callable[..., Any]) -> str:
    """Omit the overload from the name of an ATen operator, which is what a `torch.export` module calls."""
    return getattr(function, "__name__", "").partition(".")[0]


def is_in_place(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    return _get_function_name(function).endswith("_") or bool(kwargs.get("inplace"))


class CallInterceptor(TorchFunctionMode):
    """Dispatches each torch call of one forward pass to `on_call`, with its `CallId`."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        name = _get_function_name(func).strip("_")
        self._counts[name] += 1
        return self.on_call((name, self._counts[name] - 1), func, tuple(args), kwargs)

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _CallRecorder(CallInterceptor):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.calls = [Call(("images", 0), images.shape, [])]
        # Holding each tensor keeps its id from being reused.
        self._producers = {id(images): (images, self.calls[0])}
        self._exported: Call | None = None

    def _link_imported_tensor(self, arguments: Sequence[Tensor]) -> None:
        """Treat the first unknown batch after an export as its result, since NumPy's calls are not intercepted."""
        for tensor in arguments:
            is_batch = tensor.dim() > 1 and len(tensor) == self.calls[0].shape[0]
            is_unknown = id(tensor) not in self._producers and not isinstance(tensor, nn.Parameter)
            if self._exported and is_batch and is_unknown:
                node = Call(("from_numpy", len(self.calls)), tensor.shape, [self._exported])
                self.calls.append(node)
                self._exported.users.append(node)
                self._producers[id(tensor)] = (tensor, node)
                self._exported = None

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = list(iterate_tensors((args, kwargs)))
        if self._exported:
            self._link_imported_tensor(arguments)
        inputs = [self._producers[id(tensor)][1] for tensor in arguments if id(tensor) in self._producers]
        if inputs and call[0] in EXPORTS:
            self._exported = inputs[0]
        mutates_view = False
        if call[0] in ACTIVATIONS | GATES and is_in_place(function, kwargs):
            # Running on a copy reveals whether later calls read the result or the overwritten argument.
            mutates_view = args[0]._base is not None
            args = (args[0].clone(), *args[1:])
        result = function(*args, **kwargs)
        outputs = list(iterate_tensors(args[0] if call[0] == "setitem" else result))
        if inputs and outputs:
            batch_norm = get_batch_norm_operands(function, args, kwargs)
            node = Call(call, outputs[0].shape, inputs, [], mutates_view, args, kwargs, batch_norm)
            self.calls.append(node)
            for producer in inputs:
                producer.users.append(node)
            self._producers.update({id(tensor): (tensor, node) for tensor in outputs})
        return result


def record_call_graph(model: nn.Module, images: Tensor, training: bool) -> list[Call]:
    """Return the calls of one forward pass that depend on `images`, in order. The model's state is restored."""
    recorder = _CallRecorder(images)
    with (
        preserve_module_state(model, include_parameters=False),
        fork_rng(images.device),
        set_training_mode(model, training),
        torch.no_grad(),
        recorder,
    ):
        model(images)
    return recorder.calls
