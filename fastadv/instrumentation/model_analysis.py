"""Trial forward passes that validate a model's output and measure its FLOPs and activation memory."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fastadv.errors import InputError, require, summarize_error
from fastadv.instrumentation.module_state import fork_rng, preserve_module_state, set_training_mode

_BATCH_DEPENDENCE_TOLERANCE = 1e-3
"""Relative to the largest logit."""


def _run_isolated(model: nn.Module, images: Tensor) -> Any:
    """Run an eval-mode pass and restore the buffers and every global RNG, so that each call starts from one state."""
    python_rng_state = random.getstate()
    numpy_rng_state = np.random.get_state()
    try:
        with (
            torch.no_grad(),
            fork_rng(images.device),
            preserve_module_state(model, include_parameters=False),
            set_training_mode(model, False),
        ):
            return model(images.clone())
    except InputError:
        raise
    except Exception as error:
        size = "x".join(map(str, images.shape[1:]))
        raise InputError(f"The model fails on a batch of float32 {size} images: {summarize_error(error)}") from error
    finally:
        random.setstate(python_rng_state)
        np.random.set_state(numpy_rng_state)


def _require_batch_independence(model: nn.Module, images: Tensor, logits: Tensor) -> None:
    """Replace the second of two `images`, and require that the first one's `logits` do not change."""

    def measure_change(batch: Tensor) -> Tensor:
        return (_run_isolated(model, batch)[0] - logits[0]).abs().max()

    altered = images.clone()
    altered[1] = 1
    altered[1, :, ::2, ::2] = 0
    change = measure_change(altered)
    if not change > _BATCH_DEPENDENCE_TOLERANCE * logits[0].abs().max():
        return
    # A model with a private RNG also changes its output for an identical batch.
    require(
        measure_change(images) > _BATCH_DEPENDENCE_TOLERANCE * change,
        "In eval mode, the model's output for an image depends on the other images in its batch, so its accuracy "
        "depends on the batch size and order. Common causes are BatchNorm with track_running_stats=False or fixed in "
        "training mode, and normalizing by a statistic of the batch. Use running statistics or per-image statistics.",
    )


def require_logits(model: nn.Module, images: Tensor, class_count: int) -> int:
    """Return the number of logits per image. There must be at least `class_count`, independent of the batch."""
    # Reduced contrast leaves room for the second image to change the batch's minimum and maximum.
    images = 0.25 + 0.5 * images[[0, 0]]
    logits = _run_isolated(model, images)
    require(
        isinstance(logits, Tensor), f"The model returns a {type(logits).__name__}. It must return a tensor of logits."
    )
    require(
        logits.dim() == 2 and len(logits) == len(images) and logits.shape[1] >= max(class_count, 2),
        f"The model returns shape {tuple(logits.shape)} for {len(images)} images, but needs one logit for each "
        f"of {max(class_count, 2)} classes.",
    )
    if not logits.is_meta:
        _require_batch_independence(model, images, logits.clone())
    return logits.shape[1]


def count_forward_flops(model: nn.Module, images: Tensor) -> float:
    """Return the FLOPs of a forward pass, per image."""
    with (
        torch.no_grad(),
        fork_rng(images.device),
        set_training_mode(model, False),
        FlopCounterMode(display=False) as counter,
    ):
        model(images)
    return counter.get_total_flops() / len(images)


def measure_activation_bytes(model: nn.Module, images: Tensor) -> int:
    """Return the bytes that autograd saves for the backward pass, per image."""

    def measure_saved_bytes(batch_size: int) -> int:
        storages = {}

        def record_storage(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                storages[storage.data_ptr()] = storage
            return tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor)
        with torch.enable_grad(), fork_rng(images.device), set_training_mode(model, False), hooks:
            model(images[[0] * batch_size].requires_grad_())
        return sum(storage.nbytes() for storage in storages.values())

    # The difference excludes the weights, which are saved once per batch.
    return measure_saved_bytes(3) - measure_saved_bytes(2)
