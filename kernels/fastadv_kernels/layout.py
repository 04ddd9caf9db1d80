"""Helpers for kernels that traverse an image batch in memory order, whether it is NCHW or channels_last."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastadv_kernels.dispatch import jit, tl


def count_interleaved_channels(images: Tensor) -> int:
    """The number of channels that are adjacent in memory: all of them in channels_last, otherwise one."""
    return images.shape[1] if images.stride(1) == 1 else 1


def allocate_like(images: Tensor, *_: object) -> Tensor:
    """An empty fp32 batch: channels_last if the channel stride of `images` is 1, otherwise contiguous."""
    layout = torch.channels_last if images.stride(1) == 1 else torch.contiguous_format
    return torch.empty(images.shape, dtype=torch.float32, device=images.device, memory_format=layout)


def allocate_nhwc(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def to_nhwc(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def match_strides(template: Tensor, images: Tensor) -> Tensor:
    """`images` in the memory order of `template`, copied only if its order differs."""
    strides = zip(template.shape, template.stride(), images.stride(), strict=True)
    if all(size == 1 or expected == actual for size, expected, actual in strides):
        return images
    return torch.empty_like(template, dtype=images.dtype).copy_(images)


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Explicit strides make Inductor store the tensor, which it might otherwise recompute for each consumer."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def broadcast_per_sample(value: Tensor) -> Tensor:
    """A scalar, or one value per sample, reshaped to broadcast over a batch."""
    return value.reshape(-1, 1, 1, 1)


def get_sample_stride(value: Tensor) -> int:
    """The stride between the values of consecutive samples: zero for a scalar."""
    return value.stride(0) if value.numel() > 1 else 0


@jit
def compute_nchw_index(offset: tl.tensor, size: int, channels: int) -> tl.tensor:
    """The NCHW index of a memory offset, so that noise does not depend on the layout."""
    return (offset % channels) * (size // channels) + offset // channels
