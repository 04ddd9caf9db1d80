"""Backward pass differentiable approximation (BPDA; Athalye et al., 2018): the same outputs, with input gradients."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastadv.instrumentation.call_graph import EXPORTS, CallId, CallInterceptor, iterate_tensors

_IDENTITY_OPERATORS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "detach", "tensor"})
_CASTS = frozenset({"byte", "char", "short", "int", "long", "to", "type", "type_as", "to_copy"})
_DIVISIONS = frozenset({"floordiv", "floor_divide", "div", "divide"})
_COMPARISON_SIGNS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}


class BpdaMode(Enum):
    OFF = auto()
    QUANTIZATION = auto()
    """Rounding, integer casts, `detach`, `no_grad` and NumPy round trips have an identity backward pass."""
    THRESHOLDS = auto()
    """So do comparisons. This is separate because a mask such as `x * (x > 0)` has a correct gradient without it."""


def _is_activation(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)


def _attach_gradient(value: Tensor, source: Tensor) -> Tensor:
    """Return a floating-point tensor that equals `value` and has the gradient of `source`."""
    zeros = (source - source.detach()).to(value.device)
    return value.detach() + (zeros.to(value.dtype) if value.is_floating_point() else zeros)


def _is_in_place(function: Callable[..., Any]) -> bool:
    name = function.__name__
    return (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", "__iadd__", "__imul__")


class BpdaInterceptor(CallInterceptor):
    """Carries the gradient of `images` across non-differentiable calls in one forward pass of `module`.

    An integer tensor cannot hold a gradient, so a floating-point shadow with equal values holds it.
    """

    def __init__(self, module: nn.Module, images: Tensor, mode: BpdaMode) -> None:
        super().__init__()
        self.has_found_barrier = False
        """Whether any call would have blocked the gradient."""
        self._images = images
        self._mode = mode
        self._state_ids = {id(tensor) for tensor in (*module.buffers(), *module.parameters())}
        # Holding each tensor keeps its id from being reused.
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}
        self._exported: list[Tensor] = []

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call[0]
        if name == "get" and function == Tensor.data.__get__ and _is_activation(args[0]):  # type: ignore[attr-defined]
            name = "detach"
        if name in ("get", "set"):
            return function(*args, **kwargs)
        if _is_in_place(function) and args and id(args[0]) in self._state_ids:
            # A running statistic must not keep the graph of this pass.
            with torch.no_grad():
                return function(*args, **kwargs)
        if name in EXPORTS and _is_activation(source := self._get_shadow(args[0])):
            self._exported.append(source)
            return function(args[0].detach(), *args[1:], **kwargs)
        tensors = list(iterate_tensors((args, kwargs)))
        self._match_imported_tensors(tensors)
        if not any(_is_activation(self._get_shadow(tensor)) for tensor in tensors):
            return function(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.has_found_barrier = True
            # Weights that the model uses under no_grad stay frozen.
            args, kwargs = tree_map_only(nn.Parameter, Tensor.detach, (args, kwargs))
            with torch.inference_mode(False), torch.enable_grad():
                return self._run_differentiably(name, function, args, kwargs)
        return self._run_differentiably(name, function, args, kwargs)

    def _get_shadow(self, tensor: Tensor) -> Tensor:
        return self._shadows.get(id(tensor), (tensor, tensor))[1]

    def _match_imported_tensors(self, tensors: list[Tensor]) -> None:
        """Take the first constant with the shape of a tensor that left torch for the result of that round trip."""
        for tensor in tensors if self._exported else ():
            if tensor.requires_grad or id(tensor) in self._state_ids or id(tensor) in self._shadows:
                continue
            sources = [source for source in (self._images, *self._exported) if source.shape == tensor.shape]
            if sources:
                self.has_found_barrier = True
                with torch.enable_grad():
                    self._shadows[id(tensor)] = (tensor, _attach_gradient(tensor, sources[-1]))
                self._exported.clear()
                return

    def _run_differentiably(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _IDENTITY_OPERATORS and _is_activation(args[0]):
            self.has_found_barrier = True
            if _is_in_place(function):
                function(args[0].data, *args[1:], **kwargs)
                return args[0]
            return self._bridge(function(args[0].detach(), *args[1:], **kwargs), args[0])
        has_shadows = any(id(tensor) in self._shadows for tensor in iterate_tensors((args, kwargs)))
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or _is_in_place(function):
            return result
        if has_shadows:
            args, kwargs = tree_map_only(Tensor, self._get_shadow, (args, kwargs))
        if name in _DIVISIONS and ("floor" in name or kwargs.get("rounding_mode")):
            return self._bridge(result, args[0] / args[1])
        if name in _CASTS and not result.is_floating_point() and result.dtype != torch.bool:
            return self._bridge(result, args[0])
        if name in _COMPARISON_SIGNS and len(args) == 2:
            self.has_found_barrier = True
            if self._mode is BpdaMode.THRESHOLDS:
                return self._bridge(result, _COMPARISON_SIGNS[name] * (args[0] - args[1]))
        if not has_shadows:
            return result
        try:
            return self._bridge(result, function(*args, **kwargs))
        except (RuntimeError, IndexError, TypeError):
            # The call, such as indexing or a bitwise operator, is defined for integers only.
            return result

    def _bridge(self, result: Tensor, source: Tensor) -> Tensor:
        """Give `result`, or its shadow, the gradient of `source`."""
        if not source.requires_grad:
            return result
        self.has_found_barrier = True
        bridged = _attach_gradient(result, source)
        if result.is_floating_point():
            return bridged
        self._shadows[id(result)] = (result, bridged)
        return result
