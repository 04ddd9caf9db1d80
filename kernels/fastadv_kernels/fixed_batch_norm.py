"""NHWC BatchNorm with running statistics and an epilogue, for a layer that no convolution's weights can absorb.

Without `mean` and `bias`, it is that layer's input gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, Kernel, count_blocks, jit, tl
from fastadv_kernels.epilogue import allocate_outputs, compute_epilogue, pack_epilogue, store_epilogue
from fastadv_kernels.layout import to_nhwc


def compute_reference(
    features: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    variance: Tensor,
    eps: float,
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    values = features.float()
    if mean is not None:
        values = values - mean.view(-1, 1, 1)
    values = values * (weight / (variance + eps).sqrt()).view(-1, 1, 1)
    outputs = compute_epilogue(values, bias, addend, mask, saved, activation, keep_sum)
    return [tensor.to(features.dtype) for tensor in outputs]


@jit
def fixed_batch_norm_kernel(
    features: tl.tensor,
    weight: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: float,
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
    channels = offsets % channel_count
    values = tl.load(features + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    if mean is not None:
        values -= tl.load(mean + channels)
    values *= tl.load(weight + channels) * tl.rsqrt(tl.load(variance + channels) + eps)
    store_epilogue(
        values, offsets, in_bounds, offsets // sample_size, channels, channel_count,
        out, sum_out, bias, addend, mask, saved, activation,
    )  # fmt: skip


def launch_kernel(
    features: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    variance: Tensor,
    eps: float,
    bias: Tensor | None,
    addend: Tensor | None,
    mask: Tensor | None,
    saved: Tensor | None,
    activation: str,
    keep_sum: bool,
) -> list[Tensor]:
    outputs = allocate_outputs(features, features.shape, keep_sum)
    sizes = features.numel(), features.shape[1:].numel(), features.shape[1]
    operands = pack_epilogue(outputs, bias, addend, mask, saved, activation)
    fixed_batch_norm_kernel[(count_blocks(features.numel()),)](
        to_nhwc(features), weight, mean, variance, eps, *sizes, BLOCK_SIZE, **operands
    )
    return outputs


def _allocate(features: Tensor, *rest: Any) -> list[Tensor]:
    return allocate_outputs(features, features.shape, keep_sum=rest[-1])


fixed_batch_norm = Kernel("fixed_batch_norm", compute_reference, launch_kernel, _allocate)
