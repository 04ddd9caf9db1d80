"""The elementwise operators that follow a layer, in either direction, and a kernel that runs them on their own.

Forward:  activation(values + bias + addend) * mask
Backward: (values + addend) * activation'(saved) * mask
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, count_blocks, jit, tl
from fastadv_kernels.layout import allocate_nhwc, to_nhwc

_ACTIVATIONS: dict[str, Any] = {"relu": functional.relu, "silu": functional.silu, "gelu": functional.gelu}
_DERIVATIVES: dict[str, Any] = {
    "relu": lambda gradient, saved: torch.ops.aten.threshold_backward(gradient, saved, 0),
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
}


def compute_epilogue(
    values: Tensor,
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    """The result and, with `keep_sum`, the value before the activation.

    `mask` is N x C x 1 x 1. `activation` is "none", "relu", "silu" or "gelu". `saved` selects the backward form.
    """
    total = values.float()
    if bias is not None:
        total = total + bias.view(-1, 1, 1)
    if addend is not None:
        total = total + addend
    result = total
    if saved is not None:
        result = _DERIVATIVES[activation](total, saved.float())
    elif activation != "none":
        result = _ACTIVATIONS[activation](total)
    if mask is not None:
        result = result * mask
    return [to_nhwc(tensor.to(values.dtype)) for tensor in [result, total][: 1 + keep_sum]]


@jit
def _activate(values: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "relu":
        values = tl.where(values < 0, 0.0, values)  # Unlike `tl.maximum`, this propagates NaN.
    elif activation == "silu":
        values = values * tl.sigmoid(values)
    elif activation == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    return values


@jit
def _multiply_by_derivative(gradient: tl.tensor, saved: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "relu":
        gradient = tl.where(saved <= 0, 0.0, gradient)
    elif activation == "silu":
        sigmoid = tl.sigmoid(saved)
        gradient = gradient * sigmoid * (1 + saved * (1 - sigmoid))
    elif activation == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * saved * saved)
        gradient = gradient * (0.5 * (1 + tl.erf(saved * 0.7071067811865476)) + saved * density)
    return gradient


@jit
def store_epilogue(
    values: tl.tensor,
    offsets: tl.tensor,
    in_bounds: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    channel_count: tl.constexpr,
    out: tl.tensor,
    sum_out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    mask: tl.tensor,
    saved: tl.tensor,
    activation: tl.constexpr,
) -> tl.tensor:
    """Stores and returns the epilogue of the fp32 tile `values`. `samples` and `channels` broadcast to its shape."""
    if bias is not None:
        values += tl.load(bias + channels, mask=channels < channel_count, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    if sum_out is not None:
        tl.store(sum_out + offsets, values, mask=in_bounds)
    if saved is not None:
        saved_values = tl.load(saved + offsets, mask=in_bounds, other=0.0).to(tl.float32)
        values = _multiply_by_derivative(values, saved_values, activation)
    else:
        values = _activate(values, activation)
    if mask is not None:
        values *= tl.load(mask + samples * channel_count + channels, mask=in_bounds, other=0.0).to(tl.float32)
    tl.store(out + offsets, values, mask=in_bounds)
    return values


def allocate_outputs(
    like: Tensor, shape: Sequence[int], keep_sum: bool, dtype: torch.dtype | None = None
) -> list[Tensor]:
    return [allocate_nhwc(like, shape, dtype) for _ in range(1 + keep_sum)]


def pack_epilogue(
    outputs: Sequence[Tensor],
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
) -> dict[str, Any]:
    """The keyword arguments that a kernel passes on to `store_epilogue`."""
    arguments = {"out": outputs[0], "sum_out": outputs[1] if len(outputs) > 1 else None, "activation": activation}
    for name, tensor in {"bias": bias, "mask": mask}.items():
        arguments[name] = None if tensor is None else tensor.contiguous()
    for name, tensor in {"addend": addend, "saved": saved}.items():
        arguments[name] = None if tensor is None else to_nhwc(tensor)
    return arguments | LAUNCH_OPTIONS


@jit
def epilogue_kernel(
    source: tl.tensor,
    size: int,
    sample_size: tl.constexpr,
    channel_count: tl.constexpr,
    block: tl.constexpr,
    out: tl.tensor,
    sum_out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    mask: tl.tensor,
    saved: tl.tensor,
    activation: tl.constexpr,
) -> None:
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    in_bounds = offsets < size
    values = tl.load(source + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    store_epilogue(
        values, offsets, in_bounds, offsets // sample_size, offsets % channel_count, channel_count,
        out, sum_out, bias, addend, mask, saved, activation,
    )  # fmt: skip


def launch_kernel(
    values: Tensor,
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    outputs = allocate_outputs(values, values.shape, keep_sum)
    operands = pack_epilogue(outputs, bias, addend, mask, saved, activation)
    epilogue_kernel[(count_blocks(values.numel()),)](
        to_nhwc(values), values.numel(), values.shape[1:].numel(), values.shape[1], BLOCK_SIZE, **operands
    )
    return outputs


def _allocate(values: Tensor, *arguments: Any) -> list[Tensor]:
    return allocate_outputs(values, values.shape, keep_sum=arguments[-1])


epilogue = Kernel("epilogue", compute_epilogue, launch_kernel, _allocate)
