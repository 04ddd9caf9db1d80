"""Trial forward passes that determine how a user's network has to be called."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.instrumentation.compatibility import NumpyInterceptor, SigmoidOutputRecorder, disable_checkpointing
from fastadv.instrumentation.module_state import fork_rng, get_weight_dtype, preserve_module_state, set_training_mode
from fastadv.models.outputs import extract_logits, list_logit_candidates, select_logit_width


@dataclass(frozen=True)
class CallingConvention:
    """The defaults describe a network that needs no adaptation."""

    input_dtype: torch.dtype | None = None
    """Set if the network rejects float32 images."""
    copies_input: bool = False
    """Whether the network modifies its input, or requires NCHW strides even for a single channel."""
    uses_checkpointing: bool = False
    uses_numpy: bool = False
    logit_width: int | None = None
    """The column count that identifies the logits among several outputs."""
    ends_in_sigmoid: bool = False
    """Whether the network's single output is a probability."""
    fixed_batch_size: int | None = None
    """The only batch size that the network accepts."""
    rejects_single_image: bool = False


@contextmanager
def _isolate_trial(network: nn.Module, device: torch.device, *, training: bool = False) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        fork_rng(device),
        preserve_module_state(network, include_parameters=False),
        set_training_mode(network, training),
    ):
        yield


def _make_input(example: Tensor, batch_size: int, convention: CallingConvention) -> Tensor:
    """Return a non-leaf batch that requires a gradient, with the least favorable strides that a caller can pass."""
    shape = (batch_size, *example.shape[1:])
    pixels = torch.rand(shape, device=example.device, generator=torch.Generator(example.device).manual_seed(0))
    images = pixels.to(convention.input_dtype or torch.float32).requires_grad_()
    # A single-channel batch with channels_last strides counts as contiguous, yet convolves to channels_last.
    if shape[1] == 1 and not convention.copies_input:
        return images.clone(memory_format=torch.channels_last)
    return images.clone()


def _run_trial(
    network: nn.Module, example: Tensor, convention: CallingConvention, batch_size: int, *, training: bool = False
) -> tuple[CallingConvention, Any] | None:
    """Return `convention` with what the pass revealed, and the output; or None if the network raises."""
    with _isolate_trial(network, example.device, training=training):
        try:
            images = _make_input(example, batch_size, convention)
            original = images.detach().clone()
            with disable_checkpointing() as bypass, NumpyInterceptor() as numpy_interceptor:
                output = network(images)
        except Exception:  # If no convention works, `require_logits` reports the network's error.
            return None
    modifies_input = images._version > 0 or not torch.equal(images, original)
    observed = replace(
        convention,
        copies_input=convention.copies_input or modifies_input,
        uses_checkpointing=convention.uses_checkpointing or bypass.was_called,
        uses_numpy=convention.uses_numpy or numpy_interceptor.was_called,
    )
    return observed, output


def _find_fixed_batch_size(network: nn.Module) -> int | None:
    """Return the batch size of a `torch.export` module that has no dynamic batch axis."""
    if not isinstance(network, torch.fx.GraphModule):
        return None
    for node in network.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, Tensor) and isinstance(value.shape[0], int):
            return value.shape[0]
    return None


def _detect_final_sigmoid(network: nn.Module, example: Tensor, convention: CallingConvention, batch_size: int) -> bool:
    with _isolate_trial(network, example.device), torch.no_grad():
        images = _make_input(example, batch_size, convention).detach()
        with SigmoidOutputRecorder() as recorder:
            output = network(images)
    if recorder.last_output is None:
        return False
    return torch.equal(recorder.last_output.flatten().float(), extract_logits(output, batch_size, 1).flatten().float())


def _find_input_convention(network: nn.Module, example: Tensor, batch_size: int) -> tuple[CallingConvention, Any]:
    """Return the cheapest convention that the network accepts, and its output; or the most permissive one and None."""
    conventions = [CallingConvention(), CallingConvention(copies_input=True)]
    if (weight_dtype := get_weight_dtype(network)) != torch.float32:
        conventions.append(CallingConvention(input_dtype=weight_dtype, copies_input=True))
    for convention in conventions:
        if trial := _run_trial(network, example, convention, batch_size):
            return trial
    return replace(conventions[-1], uses_checkpointing=True, uses_numpy=True), None


def accepts_images(network: nn.Module, example: Tensor) -> bool:
    _, output = _find_input_convention(network, example, _find_fixed_batch_size(network) or 2)
    return output is not None


def probe_network(
    network: nn.Module, example: Tensor, class_count: int | None, *, for_training: bool
) -> CallingConvention:
    """Only the image shape and the device of `example` are used. The network's state is restored."""
    if example.is_meta:
        return CallingConvention()
    fixed_batch_size = _find_fixed_batch_size(network)
    batch_size = fixed_batch_size or 2
    convention, output = _find_input_convention(network, example, batch_size)
    with torch.inference_mode(False), torch.enable_grad():
        candidates = list_logit_candidates(output, batch_size)
    if not candidates:
        return convention
    logit_width = select_logit_width(candidates, class_count)
    convention = replace(convention, logit_width=logit_width, fixed_batch_size=fixed_batch_size)
    if logit_width == 1:
        ends_in_sigmoid = _detect_final_sigmoid(network, example, convention, batch_size)
        convention = replace(convention, ends_in_sigmoid=ends_in_sigmoid)
    if not fixed_batch_size and not _run_trial(network, example, convention, 1):
        convention = replace(convention, rejects_single_image=True)
    if for_training:
        for candidate in (convention, replace(convention, copies_input=True)):
            if trial := _run_trial(network, example, candidate, batch_size, training=True):
                return trial[0]
    return convention
