"""Wraps a plain function as a module."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fastadv.errors import require

Model = nn.Module | Callable[[Tensor], Any]
"""A classifier as a user passes it."""
_MAX_REFERENCE_DEPTH = 3


def _list_references(value: object) -> list[object]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        if isinstance(value.__self__, nn.Module):
            return [value.__self__]
        return [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    if inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        # Sorted, because the order of the submodules determines the state dict's keys.
        named_values = sorted((dict(variables.globals) | dict(variables.nonlocals)).items())
        return [*(item for _, item in named_values), *(value.__defaults__ or ())]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if callable(value) and not inspect.isclass(value):
        return list(getattr(value, "__dict__", {}).values())
    return []


def _find_modules(value: object, depth: int = _MAX_REFERENCE_DEPTH) -> list[nn.Module]:
    if isinstance(value, nn.Module):
        return [value]
    if depth == 0:
        return []
    return [module for reference in _list_references(value) for module in _find_modules(reference, depth - 1)]


class FunctionModule(nn.Module):
    """Registers the modules that `function` references, so that they are moved, trained and saved with it."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        # Tuples are not registered as submodules.
        self._referenced_modules = tuple(dict.fromkeys(_find_modules(function)))
        self.function = function
        self.captured = nn.ModuleList(self._referenced_modules)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FunctionModule":
        """A closure cannot be copied, so the copy shares `function` and owns new submodules."""
        duplicate = FunctionModule(self.function)
        duplicate.captured = copy.deepcopy(self.captured, memo)
        duplicate.training = self.training
        return duplicate

    def forward(self, images: Tensor) -> Any:
        pairs = zip(self._referenced_modules, self.captured, strict=True)
        replacements = [(referenced, vars(referenced), own) for referenced, own in pairs if referenced is not own]
        # In a copy, the referenced modules take the attributes of the copied ones for the duration of the call.
        for referenced, _, own in replacements:
            referenced.__dict__ = vars(own)
        try:
            return self.function(images)
        finally:
            for referenced, attributes, _ in replacements:
                referenced.__dict__ = attributes


def to_module(model: Model) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    require(not inspect.isclass(model), f"model is the class {getattr(model, '__name__', '')}. Pass an instance of it.")
    require(callable(model), f"The model must be a torch.nn.Module or a function, not a {type(model).__name__}.")
    return FunctionModule(model)
