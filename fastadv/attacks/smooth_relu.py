"""A smooth backward pass for ReLU. The outputs are unchanged.

An inactive unit has no gradient, even if a perturbation within eps could activate it. Adversarial training produces
many such units, which hide the strongest perturbation from exact gradients.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastadv.instrumentation.call_graph import CallId, CallInterceptor

_MIN_WIDTH = 1e-12


def _compute_derivatives(inputs: Tensor, temperature: Tensor, batch_axis: int) -> Tensor:
    inputs = inputs.detach().float()
    feature_axes = [axis for axis in range(inputs.dim()) if axis != batch_axis]
    norm = torch.linalg.vector_norm(inputs, dim=feature_axes, keepdim=True)
    feature_count = inputs.numel() // len(temperature)
    width = (norm * temperature.view(norm.shape) / feature_count**0.5).clamp(min=_MIN_WIDTH)
    return functional.hardsigmoid(inputs / width)


def _apply_derivatives(
    derivatives: Tensor, _input_gradients: tuple[Tensor | None, ...], output_gradients: tuple[Tensor | None, ...]
) -> tuple[Tensor | None]:
    (gradient,) = output_gradients
    return (None if gradient is None else derivatives * gradient,)


class SmoothReluInterceptor(CallInterceptor):
    """Replaces the derivative of each ReLU by `hardsigmoid(input / (temperature * rms))`.

    `temperature` has one value per sample, and `rms` is that of the sample's inputs to the ReLU.
    """

    def __init__(self, temperature: Tensor) -> None:
        super().__init__()
        self._temperature = temperature

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call[0] != "relu" or not args[0].requires_grad or args[0].dim() < 2:
            return function(*args, **kwargs)
        inputs = args[0]
        # The batch is last in HWCN layout, and second in a sequence-first transformer.
        batch_axes = [axis for axis in (0, inputs.dim() - 1, 1) if inputs.shape[axis] == len(self._temperature)]
        if not batch_axes:
            return function(*args, **kwargs)
        derivatives = _compute_derivatives(inputs, self._temperature, batch_axes[0]).to(inputs.dtype)
        outputs = function(*args, **kwargs)
        # A hook leaves the saved tensors as they are, which activation checkpointing requires.
        # An in-place call on a view has a node of another type, and keeps its exact gradient.
        if outputs.grad_fn and outputs.grad_fn.name() == "ReluBackward0":
            outputs.grad_fn.register_hook(partial(_apply_derivatives, derivatives))
        return outputs
