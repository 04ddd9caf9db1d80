"""Imports a user's method class from `file.py:Class` or `package.module:Class`."""

import dataclasses
import inspect
from pathlib import Path

from fastadv.config_parsing import get_field_types
from fastadv.errors import InputError, require, summarize_error
from fastadv.methods.base import Method
from fastadv.models.factory import import_user_module


def get_short_name(method_name: str) -> str:
    """Return `method_name` without any file or module, which may move between runs and cannot be in a filename."""
    return method_name.rpartition(":")[2]


def import_method_class(name: str) -> type[Method]:
    source, _, class_name = name.rpartition(":")
    require(
        Path(source).expanduser().is_file() or not source.endswith(".py"), f"The method file {source} does not exist."
    )
    try:
        method_class = getattr(import_user_module(source), class_name)
        is_method = inspect.isclass(method_class) and issubclass(method_class, Method)
        if is_method:
            get_field_types(method_class)
    except Exception as error:  # The user's module may raise anything, and so may its annotations.
        raise InputError(f"Cannot load the method {name}: {type(error).__name__}: {summarize_error(error)}") from error
    require(is_method, f"{name} is not a subclass of fastadv.Method.")
    require(
        method_class.loss is not Method.loss or method_class.step is not Method.step,
        f"{name} must define loss(self, model, batch, threat) or step(self, context).",
    )
    # Without the decorator, `__init__` would overwrite a redefined default with the inherited one.
    field_names = {field.name for field in dataclasses.fields(method_class)}
    declares_fields = inspect.get_annotations(method_class) or field_names & vars(method_class).keys()
    require(
        "__dataclass_fields__" in vars(method_class) or not declares_fields,
        f"{name} declares options, so it needs @dataclass(frozen=True, kw_only=True).",
    )
    return method_class
