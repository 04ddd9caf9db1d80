"""CPU layers on tensors laid out as height x width x channels x batch, where the batch fills the vector lanes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastadv.rewrites.geometry import Pair
from fastadv_kernels.layout import materialize_tensor


def to_hwcn(images: Tensor) -> Tensor:
    return images.permute(2, 3, 1, 0).contiguous()


def from_hwcn(images: Tensor) -> Tensor:
    """An NCHW view. Elementwise operators keep its layout."""
    return images.permute(3, 2, 0, 1)


def is_hwcn(images: Tensor) -> bool:
    return images.dim() == 4 and len(images) > 1 and images.stride(0) == 1


class _ExtractPatches(torch.autograd.Function):
    """Autograd's own backward for `unfold` is not vectorised."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, kernel: Pair, stride: Pair) -> Tensor:
        ctx.size = images.shape[:2]
        ctx.stride = stride
        patches = materialize_tensor(images).unfold(0, kernel[0], stride[0]).unfold(1, kernel[1], stride[1])
        return patches.permute(0, 1, 4, 5, 2, 3).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Rows first, since they shrink the tensor most and are read in the longest runs.
        for axis in (0, 1):
            taps = gradient.unbind(2)
            step = ctx.stride[axis]
            shape = list(taps[0].shape)
            span = shape[axis] * step
            shape[axis] = ctx.size[axis]
            gradient = gradient.new_zeros(shape)
            for offset, tap in enumerate(taps):
                gradient.movedim(axis, 0)[offset : offset + span : step].add_(tap.movedim(axis, 0))
        return gradient, None, None


def convolve_with_im2col(images: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """A convolution with few input channels. Ordinary training never needs its input gradient, so oneDNN's is slow."""
    padded = functional.pad(images, (0, 0, 0, 0, padding[1], padding[1], padding[0], padding[0]))
    columns = (padded.shape[1] - weight.shape[3]) // stride[1] + 1
    # Adjacent outputs share most of their patch, so one wider patch computes several, with less memory traffic.
    block = next(size for size in (4, 3, 2, 1) if columns % size == 0)
    shifted = [
        functional.pad(weight, (offset * stride[1], (block - 1 - offset) * stride[1])) for offset in range(block)
    ]
    kernels = torch.cat(shifted).permute(0, 2, 3, 1)
    patches = _ExtractPatches.apply(padded, kernels.shape[1:3], (stride[0], block * stride[1]))
    rows, blocks, *_, batch = patches.shape
    products = torch.bmm(kernels.flatten(1).expand(rows * blocks, -1, -1), patches.view(rows * blocks, -1, batch))
    return products.view(rows, columns, -1, batch)


class _FusibleMaxPool(torch.autograd.Function):
    """2x2 max pooling as elementwise work: slow alone, and one pass each way once compiled. The first maximum wins."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        a, b, c, d = (images[row::2, column::2] for row in (0, 1) for column in (0, 1))
        maximum = torch.maximum(torch.maximum(a, b), torch.maximum(c, d))
        argmax = torch.where(a == maximum, 0.0, torch.where(b == maximum, 1.0, torch.where(c == maximum, 2.0, 3.0)))
        # With both results stored, the large input is read once, and never by the backward pass.
        ctx.save_for_backward(materialize_tensor(argmax.to(images.dtype)))
        return materialize_tensor(maximum)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (argmax,) = ctx.saved_tensors
        window_indices = torch.arange(4, dtype=argmax.dtype).view(1, 2, 1, 2, 1, 1)
        scattered = torch.where(
            argmax[:, None, :, None] == window_indices, materialize_tensor(gradient)[:, None, :, None], 0.0
        )
        return materialize_tensor(scattered).flatten(2, 3).flatten(0, 1)


def apply_max_pool(images: Tensor, window: Pair, stride: Pair, *, fusible: bool) -> Tensor:
    height, width, channels, batch = images.shape
    if fusible and window == stride == (2, 2) and height % 2 == width % 2 == 0:
        return _FusibleMaxPool.apply(images)
    # To torch's kernel this is one channels_last image with `channels` x `batch` channels.
    pooled = functional.max_pool2d(images.view(1, height, width, -1).permute(0, 3, 1, 2), window, stride)
    return pooled.permute(0, 2, 3, 1).reshape(*pooled.shape[2:], channels, batch)


def flatten_features(images: Tensor) -> Tensor:
    """Batch x features in NCHW order, with the batch still innermost."""
    return images.permute(2, 0, 1, 3).flatten(0, 2).T


def is_flattened(features: Tensor) -> bool:
    """Return whether `features` has the layout that `flatten_features` returns."""
    return features.is_cpu and features.dim() == 2 and len(features) > 1 and features.stride() == (1, len(features))


def apply_dense(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` on the result of `flatten_features`. Neither operand is transposed in memory, which is faster in MKL."""
    if bias is None:
        return (weight @ features.T).T.contiguous()
    return torch.addmm(bias.reshape(-1, 1), weight, features.T).T.contiguous()
