"""NHWC BatchNorm with batch statistics and an epilogue, and its gradient. Each is two launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastadv_kernels.channel_sums import compute_partial_sums, load_channel_sums, partition_rows
from fastadv_kernels.dispatch import LAUNCH_OPTIONS, Kernel, jit, tl
from fastadv_kernels.epilogue import allocate_outputs, compute_epilogue, pack_epilogue, store_epilogue
from fastadv_kernels.layout import allocate_nhwc, to_nhwc


def _pack_outputs(outputs: list[Tensor], mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The second tensor is the epilogue's sum, or empty. torch.compile rejects a list from an operator that mutates."""
    total = outputs[1] if len(outputs) > 1 else outputs[0].new_empty(0)
    return outputs[0], total, mean, inverse_std


def compute_reference(
    features: Tensor,
    weight: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Updates the running statistics. See `_pack_outputs` for the result."""
    values, *statistics = torch.native_batch_norm(
        features.float(), weight, None, running_mean, running_var, True, momentum, eps
    )
    outputs = compute_epilogue(values, bias, addend, mask, saved, activation, keep_sum)
    return _pack_outputs([tensor.to(features.dtype) for tensor in outputs], *statistics)


def compute_backward_reference(
    gradient: Tensor, features: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor
) -> list[Tensor]:
    """The gradients of the features, the weight and the bias."""
    input_gradient, *parameter_gradients = torch.ops.aten.native_batch_norm_backward(
        gradient.float(), features.float(), weight, None, None, mean, inverse_std, True, 0.0, [True] * 3
    )
    return [to_nhwc(input_gradient.to(features.dtype)), *parameter_gradients]


@jit
def _update_average(pointers: tl.tensor, values: tl.tensor, momentum: tl.tensor, in_bounds: tl.tensor) -> None:
    tl.store(pointers, (1 - momentum) * tl.load(pointers, mask=in_bounds) + momentum * values, mask=in_bounds)


@jit
def batch_norm_kernel(
    features: tl.tensor,
    partials: tl.tensor,
    weight: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    mean_out: tl.tensor,
    inverse_std_out: tl.tensor,
    momentum: float,
    eps: float,
    sample_rows: tl.constexpr,
    row_count: int,
    channel_count: tl.constexpr,
    partial_count: tl.constexpr,
    iteration_count: tl.constexpr,
    block_rows: tl.constexpr,
    block_channels: tl.constexpr,
    out: tl.tensor,
    sum_out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    mask: tl.tensor,
    saved: tl.tensor,
    activation: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * block_channels + tl.arange(0, block_channels)
    in_channels = channels < channel_count
    total, square_total = load_channel_sums(partials, channels, channel_count, partial_count)
    shift = total / row_count
    mean = tl.load(features + channels, mask=in_channels, other=0.0).to(tl.float32) + shift
    variance = square_total / row_count - shift * shift
    variance = tl.where(variance < 0, 0.0, variance)
    inverse_std = tl.rsqrt(variance + eps)
    if tl.program_id(1) == 0:
        tl.store(mean_out + channels, mean, mask=in_channels)
        tl.store(inverse_std_out + channels, inverse_std, mask=in_channels)
        _update_average(running_mean + channels, mean, momentum, in_channels)
        _update_average(running_var + channels, variance * row_count / (row_count - 1), momentum, in_channels)

    scale = inverse_std * tl.load(weight + channels, mask=in_channels, other=0.0)
    for iteration in range(iteration_count):
        rows = (iteration * partial_count + tl.program_id(1)) * block_rows + tl.arange(0, block_rows)[:, None]
        offsets = rows * channel_count + channels[None, :]
        in_bounds = (rows < row_count) & in_channels[None, :]
        centered = tl.load(features + offsets, mask=in_bounds, other=0.0).to(tl.float32) - mean[None, :]
        store_epilogue(
            centered * scale[None, :], offsets, in_bounds, rows // sample_rows, channels[None, :], channel_count,
            out, sum_out, bias, addend, mask, saved, activation,
        )  # fmt: skip


@jit
def batch_norm_backward_kernel(
    out: tl.tensor,
    weight_gradient: tl.tensor,
    bias_gradient: tl.tensor,
    gradient: tl.tensor,
    features: tl.tensor,
    partials: tl.tensor,
    weight: tl.tensor,
    saved_mean: tl.tensor,
    saved_inverse_std: tl.tensor,
    row_count: int,
    channel_count: tl.constexpr,
    partial_count: tl.constexpr,
    iteration_count: tl.constexpr,
    block_rows: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * block_channels + tl.arange(0, block_channels)
    in_channels = channels < channel_count
    total, centered_total = load_channel_sums(partials, channels, channel_count, partial_count)
    mean = tl.load(saved_mean + channels, mask=in_channels, other=0.0)
    inverse_std = tl.load(saved_inverse_std + channels, mask=in_channels, other=0.0)
    if tl.program_id(1) == 0:
        tl.store(weight_gradient + channels, centered_total * inverse_std, mask=in_channels)
        tl.store(bias_gradient + channels, total, mask=in_channels)

    scale = inverse_std * tl.load(weight + channels, mask=in_channels, other=0.0)
    mean_gradient = total / row_count
    projection = centered_total * inverse_std * inverse_std / row_count
    for iteration in range(iteration_count):
        rows = (iteration * partial_count + tl.program_id(1)) * block_rows + tl.arange(0, block_rows)[:, None]
        offsets = rows * channel_count + channels[None, :]
        in_bounds = (rows < row_count) & in_channels[None, :]
        centered = tl.load(features + offsets, mask=in_bounds, other=0.0).to(tl.float32) - mean[None, :]
        values = tl.load(gradient + offsets, mask=in_bounds, other=0.0).to(tl.float32)
        values = (values - mean_gradient[None, :] - centered * projection[None, :]) * scale[None, :]
        tl.store(out + offsets, values, mask=in_bounds)


def _allocate_channel_vectors(features: Tensor) -> list[Tensor]:
    return [features.new_empty(features.shape[1], dtype=torch.float32) for _ in range(2)]


def _allocate(features: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    outputs = allocate_outputs(features, features.shape, keep_sum=rest[-1])
    return _pack_outputs(outputs, *_allocate_channel_vectors(features))


def launch_kernel(
    features: Tensor,
    weight: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    features = to_nhwc(features)
    outputs = allocate_outputs(features, features.shape, keep_sum)
    mean, inverse_std = _allocate_channel_vectors(features)
    partition = partition_rows(features)
    # Centering on the first pixel avoids the cancellation in E[x^2] - E[x]^2.
    partials = compute_partial_sums(features, features, None, partition)
    batch_norm_kernel[partition.grid](
        *(features, partials, weight, running_mean, running_var, mean, inverse_std),
        momentum,
        eps,
        features.shape[2:].numel(),
        **partition._asdict(),
        **pack_epilogue(outputs, bias, addend, mask, saved, activation),
    )
    return _pack_outputs(outputs, mean, inverse_std)


def _allocate_backward(gradient: Tensor, *_: object) -> list[Tensor]:
    return [allocate_nhwc(gradient, gradient.shape), *_allocate_channel_vectors(gradient)]


def launch_backward_kernel(
    gradient: Tensor, features: Tensor, weight: Tensor, mean: Tensor, inverse_std: Tensor
) -> list[Tensor]:
    gradient = to_nhwc(gradient)
    features = to_nhwc(features)
    outputs = _allocate_backward(gradient)
    partition = partition_rows(features)
    partials = compute_partial_sums(features, mean, gradient, partition)
    batch_norm_backward_kernel[partition.grid](
        *outputs, gradient, features, partials, weight, mean, inverse_std, **partition._asdict(), **LAUNCH_OPTIONS
    )
    return outputs


batch_norm = Kernel("batch_norm", compute_reference, launch_kernel, _allocate, ("running_mean", "running_var"))
batch_norm_backward = Kernel(
    "batch_norm_backward", compute_backward_reference, launch_backward_kernel, _allocate_backward
)
