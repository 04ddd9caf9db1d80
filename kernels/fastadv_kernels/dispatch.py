"""Chooses between a kernel's Triton launcher and its PyTorch reference."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "BLOCK_SIZE",
    "HAS_TRITON",
    "LAUNCH_OPTIONS",
    "REFERENCE_TARGETS",
    "Kernel",
    "can_use_triton",
    "count_blocks",
    "jit",
    "round_up_to_power_of_two",
    "tl",
    "use_triton",
]

HAS_TRITON = find_spec("triton") is not None
if HAS_TRITON:
    import triton.language as tl
    from triton import jit
else:  # Triton has no wheel for macOS or Windows. Kernel source is then defined and never called.
    tl = None

    def jit(function: Any) -> Any:
        return function


BLOCK_SIZE = 1024
"""Elements per program: two 16-byte loads per thread with four warps."""
LAUNCH_OPTIONS = {"enable_fp_fusion": True}
"""Passed to every launch. Triton is changing this default, and warns unless it is set."""
REFERENCE_TARGETS: dict[Any, Any] = {}
"""For each kernel that only approximates PyTorch's operators: its reference, as the target of a graph node."""

_triton_override: ContextVar[bool | None] = ContextVar("use_triton", default=None)


@contextmanager
def use_triton(enabled: bool) -> Iterator[None]:
    """Overrides the default, which is Triton on CUDA. On a CPU, Triton needs `TRITON_INTERPRET=1`."""
    token = _triton_override.set(enabled)
    try:
        yield
    finally:
        _triton_override.reset(token)


@functools.cache
def can_use_triton(device: torch.device) -> bool:
    """Whether Triton can launch kernels on `device`. It builds its launchers with a C compiler and Python's headers."""
    if not HAS_TRITON or device.type != "cuda":
        return False
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return False
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception:  # The build can fail with a compiler's, a loader's or the driver's error.
        return False
    return True


def count_blocks(size: int, block_size: int = BLOCK_SIZE) -> int:
    return -(-size // block_size)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class Kernel[**Arguments, Result]:
    """A Triton launcher, registered as a custom operator so that it is traced as one node, and its reference."""

    def __init__(
        self,
        name: str,
        reference: Callable[Arguments, Result],
        launcher: Callable[Arguments, Result],
        allocate: Callable[..., Result],
        mutates_args: tuple[str, ...] = (),
        *,
        register_reference: bool = False,
    ) -> None:
        self.name = name
        self.reference = reference
        self.launcher = launcher
        self.operator = torch.library.custom_op(f"fastadv::{name}", launcher, mutates_args=mutates_args)
        self.operator.register_fake(allocate)
        self.target = getattr(torch.ops.fastadv, name).default
        """The operator as the target of a graph node."""
        if register_reference:
            torch.library.custom_op(f"fastadv::{name}_reference", reference, mutates_args=()).register_fake(allocate)
            REFERENCE_TARGETS[self.target] = getattr(torch.ops.fastadv, f"{name}_reference").default

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        enabled = _triton_override.get()
        if enabled is None:
            enabled = isinstance(args[0], Tensor) and can_use_triton(args[0].device)
        if enabled:
            return self.operator(*args, **kwargs)
        return self.reference(*args, **kwargs)
