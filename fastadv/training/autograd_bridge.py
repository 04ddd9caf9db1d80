"""Connects a loss that fastadv computes to the caller's backward pass and to DistributedDataParallel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *weights: Tensor) -> Tensor:
        # Saved tensors are freed by the backward pass, even if the caller keeps the loss.
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * loss_gradient for gradient in ctx.saved_tensors)


def attach_gradients(loss: Tensor, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Return `loss` as a node of the autograd graph, whose gradients for `weights` are `gradients`."""
    with torch.enable_grad():
        return _PrecomputedGradients.apply(loss, gradients, *weights)


def call_as_ddp_forward(model: nn.Module, compute_loss: Callable[[], Tensor], images: Tensor) -> Tensor:
    """Call `compute_loss` as the single forward pass of any DistributedDataParallel wrapper in `model`'s chain.

    The wrapper then broadcasts the buffers, honours `no_sync` and reduces the gradients, whatever passes the loss runs.
    """
    wrapper = dict(model.named_children()).get("_orig_mod", model)
    if not isinstance(wrapper, DistributedDataParallel):
        return compute_loss()
    attributes = vars(wrapper.module)
    instance_forward = attributes.get("forward")

    def restore_forward() -> None:
        attributes.pop("forward", None)
        if instance_forward is not None:
            attributes["forward"] = instance_forward

    def run_redirected_forward(_images: Tensor) -> Tensor:
        restore_forward()
        return compute_loss()

    attributes["forward"] = run_redirected_forward
    try:
        return wrapper(images)
    finally:
        restore_forward()
