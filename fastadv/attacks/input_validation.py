"""Validates a user's batch, and sets the modes that an attack requires."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from fastadv.attacks.bpda import BpdaMode
from fastadv.attacks.surrogate import GradientDiagnostics, Surrogate
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.console import log_warning
from fastadv.data.arrays import require_pixel_range
from fastadv.data.dataset import Batch
from fastadv.device import can_compile, disable_tf32, enable_autotuning
from fastadv.errors import require
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.parity_check import PARITY_SAMPLE_COUNT, ParityChecker

_PROBABILITY_TOLERANCE = 0.02
"""Covers probabilities that were rounded to bf16."""


def select_attack_execution(model: nn.Module, batch: Batch, requested: ExecutionConfig) -> ExecutionConfig:
    """Return `requested` without the optimizations that fail the parity check on `batch`."""
    diagnostics = model.diagnostics if isinstance(model, Surrogate) else GradientDiagnostics()
    # The parity check cannot validate random outputs, nor notice that a trace has frozen the result of a NumPy step.
    if diagnostics.is_stochastic or diagnostics.is_blocked or diagnostics.bpda_mode is not BpdaMode.OFF:
        return EAGER_FP32
    if diagnostics.outputs_probabilities:
        requested = replace(requested, dtype=torch.float32)
    if requested.compile and not can_compile(batch.images.device):
        log_warning("Running without compiling, which is slower: no compiler was found.")
        requested = replace(requested, compile=False)
    if requested == EAGER_FP32:
        return requested
    images = batch.images[:PARITY_SAMPLE_COUNT]
    labels = batch.labels[:PARITY_SAMPLE_COUNT]
    checker = ParityChecker(model, images, labels, training=False)
    return select_execution_config(requested, checker.find_error, log_warning)


@contextmanager
def override_caller_modes(device: torch.device) -> Iterator[None]:
    """Disable inference mode, gradients and autocast. The caller's TF32 setting is kept."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        enable_autotuning(device),
    ):
        yield


@contextmanager
def set_attack_modes(device: torch.device) -> Iterator[None]:
    """Override the caller's modes and TF32 setting, so that fp32 means IEEE fp32."""
    # `disable_tf32` comes first, since it also disables the autotuning that the second one enables.
    with disable_tf32(), override_caller_modes(device):
        yield


def require_image_batch(images: Tensor) -> None:
    is_valid_batch = isinstance(images, Tensor) and images.dim() == 4 and images.is_floating_point() and len(images)
    require(is_valid_batch, "images must be a float NCHW tensor of one or more images, with pixels in [0, 1].")


def validate_images(images: Tensor) -> Tensor:
    """Return a contiguous fp32 copy of a batch that passed `require_image_batch`, outside any autograd graph."""
    images = images.detach()
    min_value, max_value = torch.stack(images.aminmax()).tolist()
    require_pixel_range(min_value, max_value, "images")
    return images.to(torch.float32, memory_format=torch.contiguous_format, copy=True).clamp_(0, 1)


def validate_labels(labels: Tensor, images: Tensor, *, allow_soft: bool) -> Tensor:
    """Return a copy of `labels`: int64 class indices or, with `allow_soft`, fp32 rows of class probabilities."""
    labels = torch.as_tensor(labels, device=images.device).detach()
    if allow_soft and labels.dim() == 2 and labels.is_floating_point() and len(labels) == len(images):
        is_distribution = (labels >= 0).all() & ((labels.float().sum(1) - 1).abs() < _PROBABILITY_TOLERANCE).all()
        require(is_distribution, "Each row of soft labels must hold class probabilities, which sum to 1.")
        return labels.to(torch.float32, copy=True)
    has_valid_labels = labels.shape == images.shape[:1] and not labels.is_floating_point() and labels.min() >= 0
    expected = "one class index, or one row of float probabilities," if allow_soft else "one class index"
    require(has_valid_labels, f"labels must hold {expected} for each of the {len(images)} images.")
    return labels.to(torch.int64, copy=True)


def to_class_indices(labels: Tensor) -> Tensor:
    """Return the most probable class of soft labels, and class indices unchanged."""
    return labels.argmax(1) if labels.is_floating_point() else labels
