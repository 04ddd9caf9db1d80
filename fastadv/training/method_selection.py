"""Decides which method a call or a config file names. Only the caller's own argument can cause an import."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastadv import methods
from fastadv.errors import require
from fastadv.methods import Method

TRAIN_REMEDY = "fastadv train {} --config FILE"


def identify_method(method: str | Method) -> tuple[str, type[Method]]:
    if isinstance(method, str):
        return methods.load_method(method)
    require(isinstance(method, Method), f"method must be a name or an instance of fastadv.Method, not {method!r}.")
    names_by_class = {method_class: name for name, method_class in methods.METHODS.items()}
    return names_by_class.get(type(method), type(method).__name__), type(method)


def get_recorded_method(config: Mapping[str, Any], origin: Path, remedy_template: str) -> str | None:
    """Return the built-in method that `config` names. `remedy_template` is the command line with `{}` for a method."""
    if "method" not in config:
        return None
    name = str(config["method"])
    remedy = remedy_template.format(shlex.quote(name))
    require(
        ":" not in name,
        f"{origin} specifies method={name!r}, which imports user code. "
        f"Use `{remedy}` (in Python, method=...) if you trust that code.",
    )
    # A run records a built-in method's canonical name, so a class named `Sads` is the user's.
    require(
        name in methods.METHODS or "data_fingerprint" not in config,
        f"{origin} was trained with a {name} that was passed as an object. "
        f"Pass method=... again, or use `{remedy_template.format(f'FILE.py:{name}')}`.",
    )
    return name
