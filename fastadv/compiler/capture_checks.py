"""Raises on any operation that a replay would freeze or that a CUDA graph cannot capture."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_INDEXING_OPERATORS = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)


class NotCapturableError(RuntimeError):
    pass


class _DataDependenceCheck(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise NotCapturableError("it reads a tensor's value on the host")
        if func.overloadpacket in _INDEXING_OPERATORS:
            if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
                raise NotCapturableError("it indexes with a boolean mask")
        elif torch.Tag.dynamic_output_shape in func.tags:
            raise NotCapturableError(f"the shape that {func.overloadpacket} returns depends on the data")
        return func(*args, **(kwargs or {}))


class _HostCopyCheck(TorchFunctionMode):
    """These calls never reach the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__", "cpu"):
            raise NotCapturableError("it copies a tensor to the host")
        return func(*args, **(kwargs or {}))


def _get_host_rng_state() -> object:
    return random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2:]


@contextmanager
def require_capturable() -> Iterator[None]:
    rng_state = _get_host_rng_state()
    with _HostCopyCheck(), _DataDependenceCheck():
        yield
    if _get_host_rng_state() != rng_state:
        raise NotCapturableError("it draws random numbers from Python or NumPy")
