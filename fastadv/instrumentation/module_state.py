"""Context managers that restore a model's modes, tensors and device, and the RNG state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn


def get_weight_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype of the first floating-point parameter or buffer, or float32 if there is none."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def get_module_device(module: nn.Module) -> torch.device:
    """Return the device of the first parameter or buffer, or the CPU if there is none."""
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def apply_training_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)
    except NotImplementedError:
        # A `torch.export` module, whose mode is fixed in its graph, raises here, and so does any module that holds one.
        module.training = training
        for child in module.children():
            apply_training_mode(child, training)


@contextmanager
def set_training_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Set the mode of `module`, and restore each submodule's own mode on exit."""
    previous_modes = [(layer, layer.training) for layer in module.modules()]
    # On a small model, assigning every mode twice would take a sixth of an untraced query.
    if training or any(was_training for _, was_training in previous_modes):
        apply_training_mode(module, training)
    try:
        yield
    finally:
        for layer, was_training in previous_modes:
            if layer.training != was_training:
                layer.training = was_training


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


@contextmanager
def restore_tensors_on_exit(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Restore the RNG state and `tensors`, in place so that the addresses in a CUDA graph stay valid."""
    snapshots = [(tensor.data, tensor.detach().clone()) for tensor in tensors]
    try:
        with fork_rng(device):
            yield
    finally:
        for tensor, snapshot in snapshots:
            tensor.copy_(snapshot)


class _TensorSnapshot(NamedTuple):
    owner: nn.Module
    name: str
    tensor: Tensor
    data: Tensor
    """The tensor's original memory, which `Module.to` replaces."""
    values: Tensor

    def restore_tensor(self) -> None:
        # An expanded tensor can be neither modified nor restored in place.
        if self.data.layout != torch.strided or 0 not in self.data.stride():
            # Inference mode permits writing to inference tensors and to ordinary ones.
            with torch.inference_mode():
                self.data.copy_(self.values)
        if self.tensor.layout == torch.strided and self.tensor.data_ptr() != self.data.data_ptr():
            self.tensor.data = self.data
        if getattr(self.owner, self.name, None) is not self.tensor:
            setattr(self.owner, self.name, self.tensor)


def _take_snapshots(module: nn.Module, *, include_parameters: bool) -> Iterator[_TensorSnapshot]:
    for owner in module.modules():
        tensors: dict[str, Tensor] = dict(owner.named_buffers(recurse=False))
        if include_parameters:
            tensors.update(owner.named_parameters(recurse=False))
        for name, tensor in tensors.items():
            if not nn.parameter.is_lazy(tensor):
                yield _TensorSnapshot(owner, name, tensor, tensor.data, tensor.detach().clone())


@contextmanager
def preserve_module_state(model: object, *, include_parameters: bool = True) -> Iterator[None]:
    """Restore a module's buffers and parameters on exit, even reassigned ones. Any other `model` is ignored."""
    snapshots = []
    if isinstance(model, nn.Module):
        snapshots = list(_take_snapshots(model, include_parameters=include_parameters))
    try:
        yield
    finally:
        for snapshot in snapshots:
            snapshot.restore_tensor()


@contextmanager
def preserve_rng_and_device(model: object) -> Iterator[None]:
    """Disable inference mode, and restore the caller's RNG state and a module's device on exit."""
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    original_device = None if weight is None else weight.device
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpu_indices), torch.inference_mode(False):
        try:
            yield
        finally:
            if isinstance(model, nn.Module) and original_device is not None:
                model.to(original_device)
