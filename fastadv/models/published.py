"""A trained classifier from outside a run directory, with what its source records about its input and its classes."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fastadv.data.resize_rule import ResizeRule
from fastadv.errors import InputError
from fastadv.types import Shape


@dataclass(frozen=True)
class PretrainedInput:
    shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize_rule: ResizeRule | None = None
    """None if the hub's resizing cannot be expressed as one. Only evaluation needs it."""


@dataclass(frozen=True)
class ExportMetadata:
    """What `fastadv export` stores in a file."""

    classes: list[str]
    eps: float
    norm: str


@dataclass(frozen=True, kw_only=True)
class PublishedModel:
    network: nn.Module
    shape: Shape
    classes: list[str]
    """Empty if the outputs have no names."""
    pretrained_input: PretrainedInput | None = None
    export_metadata: ExportMetadata | None = None
    verify_outputs: Callable[[Tensor], None] | None = None
    """For a converted network: raises InputError unless it matches the original on a batch of its inputs."""


def import_extra(module_name: str, extra: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise InputError(f"{module_name} is not installed: pip install 'fastadv[{extra}]'.") from None
