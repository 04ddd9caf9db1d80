"""Changes to a forward pass that keep its result, and let it run under `torch.autograd.grad` and other interceptors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fastadv.instrumentation.call_graph import CallId, CallInterceptor, is_in_place

_checkpoint_patch_lock = threading.RLock()


@dataclass
class CheckpointBypass:
    """Replaces both implementations of activation checkpointing, and runs the function directly."""

    was_called: bool = False

    def apply(self, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        self.was_called = True
        return function(*args)

    def skip_hooks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        self.was_called = True
        yield


@contextmanager
def disable_checkpointing() -> Iterator[CheckpointBypass]:
    """Reentrant checkpointing rejects `autograd.grad`, and either kind would recompute without our interceptors."""
    bypass = CheckpointBypass()
    # torch has no public switch. The generator's name depends on the torch version.
    replacements = {
        "CheckpointFunction": bypass,
        "_checkpoint_without_reentrant_generator": bypass.skip_hooks,
        "_checkpoint_without_reentrant_generator_impl": bypass.skip_hooks,
    }
    namespace = vars(torch.utils.checkpoint)
    with _checkpoint_patch_lock:
        originals = {name: namespace[name] for name in replacements if name in namespace}
        namespace.update({name: replacements[name] for name in originals})
        try:
            yield bypass
        finally:
            namespace.update(originals)


class NumpyInterceptor(CallInterceptor):
    """Lets a model convert a tensor to NumPy even if the tensor requires a gradient."""

    was_called = False

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call[0] not in ("numpy", "array"):
            return function(*args, **kwargs)
        self.was_called = True
        array = args[0].numpy(force=True)
        return array if call[0] == "numpy" else np.asarray(array, *args[1:], **kwargs)


class SigmoidInputRecorder(CallInterceptor):
    """Records the argument of the last sigmoid, whose gradient does not vanish where the sigmoid saturates."""

    last_input: Tensor | None = None

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call[0] == "sigmoid":
            self.last_input = args[0].clone() if is_in_place(function, kwargs) else args[0]
        return function(*args, **kwargs)


class SigmoidOutputRecorder(TorchDispatchMode):
    """Records the result of the last sigmoid. Unlike a `CallInterceptor`, this also sees inside TorchScript."""

    last_output: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.sigmoid, torch.ops.aten.sigmoid_):
            self.last_output = result
        return result
