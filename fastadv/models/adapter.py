"""Presents any classifier that works in a plain PyTorch loop as a module from float32 images to a logit matrix."""

import copy
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastadv.instrumentation.call_graph import CallId, CallInterceptor
from fastadv.instrumentation.compatibility import NumpyInterceptor, SigmoidInputRecorder, disable_checkpointing
from fastadv.instrumentation.module_state import apply_training_mode
from fastadv.models.function_module import Model, to_module
from fastadv.models.outputs import extract_logits
from fastadv.models.probing import CallingConvention, accepts_images, probe_network

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def _find_eval_mode_layers(network: nn.Module) -> list[nn.Module]:
    """Return the submodules that the user left in eval mode, or none if that is the mode of every layer."""
    # A container's mode is ignored: a new wrapper around a network in eval mode starts in training mode.
    layers = [module for module in network.modules() if next(module.children(), None) is None]
    has_weights = [layer for layer in layers if next(layer.parameters(), None) is not None]
    if not any(layer.training for layer in has_weights or layers):
        return []
    return [module for module in network.modules() if not module.training]


def _upcast_half_weights(network: nn.Module, example: Tensor) -> None:
    """Convert half-precision tensors to fp32, in which small updates are not rounded away, if `network` allows it."""
    tensors = [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.dtype in _HALF_DTYPES]
    originals = [tensor.data for tensor in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.float()
    if tensors and not accepts_images(network, example):
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


class ModelAdapter(nn.Module):
    """Calls `network`, the user's own module, as it requires. An ordinary network gets no additional operator."""

    def __init__(
        self, network: Model, example: Tensor, class_count: int | None = None, *, for_training: bool = False
    ) -> None:
        """`example` gives the image shape and the device. `class_count` helps to find the logits among outputs."""
        super().__init__()
        self.network = to_module(network)
        self.training = self.network.training
        self._eval_mode_layers = _find_eval_mode_layers(self.network)
        if for_training:
            _upcast_half_weights(self.network, example)
        self.convention: CallingConvention = probe_network(
            self.network, example, class_count, for_training=for_training
        )

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        apply_training_mode(self.network, mode)
        for layer in self._eval_mode_layers:
            layer.training = False
        return self

    def forward(self, images: Tensor) -> Tensor:
        if batch_size := self.convention.fixed_batch_size:
            return torch.cat([self._run_padded(chunk, batch_size) for chunk in images.split(batch_size)])
        if self.convention.rejects_single_image and images.shape[0] == 1:
            return self._run_padded(images, 2)
        return self._run_network(images)

    def _run_padded(self, images: Tensor, batch_size: int) -> Tensor:
        padding = images[:1].expand(batch_size - len(images), -1, -1, -1)
        return self._run_network(torch.cat([images, padding]))[: len(images)]

    def _run_network(self, images: Tensor) -> Tensor:
        convention = self.convention
        if convention.copies_input:
            images = images.to(convention.input_dtype or images.dtype, memory_format=torch.contiguous_format, copy=True)
        if convention.uses_checkpointing or convention.uses_numpy or convention.ends_in_sigmoid:
            logits = self._run_intercepted(images)
        else:
            logits = extract_logits(self.network(images), images.shape[0], convention.logit_width)
        if convention.input_dtype:
            logits = logits.float()
        if logits.shape[1] == 1:
            # The softmax of (0, z) is (1 - sigmoid(z), sigmoid(z)).
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

    def _run_intercepted(self, images: Tensor) -> Tensor:
        convention = self.convention
        sigmoid_recorder = SigmoidInputRecorder()
        with ExitStack() as stack:
            if convention.uses_checkpointing:
                stack.enter_context(disable_checkpointing())
            if convention.uses_numpy:
                stack.enter_context(NumpyInterceptor())
            if convention.ends_in_sigmoid:
                stack.enter_context(sigmoid_recorder)
            output = self.network(images)
        scores = extract_logits(output, images.shape[0], convention.logit_width)
        if not convention.ends_in_sigmoid:
            return scores
        sigmoid_input = sigmoid_recorder.last_input
        if sigmoid_input is None or sigmoid_input.numel() != scores.numel():
            # The final sigmoid was not interceptable, as in TorchScript.
            return scores.float().logit(torch.finfo(torch.float32).eps)
        return sigmoid_input.reshape(scores.shape)


def adapt_model(model: Model, images: Tensor, *, for_training: bool = False) -> ModelAdapter:
    """Adapt a module or a function to batches with the image shape and the device of `images`."""
    if isinstance(model, ModelAdapter) and not for_training:
        return model
    return ModelAdapter(model, images, for_training=for_training)


class _NonLeafCopier(CallInterceptor):
    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call[0] == "deepcopy" and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs)


def copy_model[T](model: T) -> T:
    """Return a deep copy. Unlike `copy.deepcopy`, accept the non-leaf tensors that weight hooks store on layers."""
    with _NonLeafCopier():
        return copy.deepcopy(model)
