"""Inductor's output for one graph, in a form that can be stored, and loaded without importing Inductor."""

import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

CompiledFunction = Callable[[list[Tensor]], tuple[Any, ...]]
"""It clears the list of inputs that it is given."""

KERNEL_LOADER_NAME = "load_kernel"


class Artifact(NamedTuple):
    source: str
    """A Python module that defines `call`. On a GPU it also holds the source of the Triton kernels."""
    libraries: list[bytes]
    """Shared libraries with the CPU kernels."""
    constants: dict[str, Tensor]
    """Globals of `source`."""


def _load_library(content: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "kernels.so"
        path.write_bytes(content)
        return ctypes.CDLL(str(path))


def load_artifact(artifact: Artifact) -> CompiledFunction:
    libraries = [_load_library(content) for content in artifact.libraries]

    def load_kernel(name: str, argument_count: int) -> Callable[..., None]:
        function = next(getattr(library, name) for library in libraries if hasattr(library, name))
        function.restype = ctypes.c_char_p
        pointer_array = ctypes.c_void_p * argument_count

        def run_kernel(*tensors: Tensor) -> None:
            if message := function(pointer_array(*map(Tensor.data_ptr, tensors))):
                raise RuntimeError(message.decode())

        return run_kernel

    namespace: dict[str, Any] = {"__name__": "fastadv_compiled_graph", KERNEL_LOADER_NAME: load_kernel}
    exec(compile(artifact.source, "<compiled graph>", "exec"), namespace)
    namespace.update(artifact.constants)
    function: CompiledFunction = namespace["call"]
    return function
