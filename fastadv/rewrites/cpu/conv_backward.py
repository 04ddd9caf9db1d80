"""The gradients of convolutions that oneDNN has no fast kernel for."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastadv.rewrites.geometry import Pair


def compute_stem_input_gradient(
    gradient: Tensor, size: Sequence[int], weight: Tensor, stride: Pair, padding: Pair
) -> Tensor:
    """One matrix product gives each patch's gradient, and col2im sums the overlapping patches."""
    patch_gradients = torch.bmm(weight.flatten(1).T.expand(len(gradient), -1, -1), gradient.flatten(2))
    return functional.fold(patch_gradients, tuple(size), weight.shape[2:], padding=padding, stride=stride)


def compute_depthwise_input_gradient(
    gradient: Tensor, size: Sequence[int], weight: Tensor, stride: int, padding: Sequence[int]
) -> Tensor:
    """Convolve the flipped kernel with `gradient`, dilated by `stride`. `size` is the input's height and width."""
    expanded = gradient.permute(0, 2, 3, 1)[:, :, None, :, None]
    dilated = functional.pad(expanded, (0, 0, 0, stride - 1, 0, 0, 0, stride - 1)).flatten(3, 4).flatten(1, 2)
    pad_sizes = [0, 0]
    for axis in (1, 0):
        pad_sizes.append(weight.shape[2 + axis] - 1 - padding[axis])
        pad_sizes.append(size[axis] + padding[axis] - dilated.shape[1 + axis])
    padded = functional.pad(dilated, pad_sizes).permute(0, 3, 1, 2)
    return torch.conv2d(padded, weight.flip(2, 3), groups=len(weight))


def _view_patches(padded: Tensor, kernel_size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """From NHWC to batch x output height x output width x kernel height x kernel width x channels."""
    return padded.unfold(1, kernel_size[0], stride[0]).unfold(2, kernel_size[1], stride[1]).permute(0, 1, 2, 4, 5, 3)


def compute_im2col_weight_gradient(
    gradient: Tensor, images: Tensor, weight: Tensor, stride: Pair, padding: Pair
) -> Tensor:
    padded = functional.pad(images.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    patches = _view_patches(padded, weight.shape[2:], stride).reshape(-1, weight.shape[1:].numel())
    products = gradient.permute(0, 2, 3, 1).flatten(0, 2).T @ patches
    return products.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)


@torch.library.custom_op("fastadv::im2col_input_gradient", mutates_args=())
def compute_im2col_input_gradient(
    gradient: Tensor, size: list[int], weight: Tensor, stride: list[int], padding: list[int]
) -> Tensor:
    """As `compute_stem_input_gradient`, but in channels_last. It is opaque to the tracer, since it adds to views."""
    kernel_size = weight.shape[2:]
    padded = gradient.new_zeros(len(gradient), size[0] + 2 * padding[0], size[1] + 2 * padding[1], weight.shape[1])
    patches = _view_patches(padded, kernel_size, stride)
    products = gradient.permute(0, 2, 3, 1).flatten(0, 2) @ weight.permute(0, 2, 3, 1).flatten(1)
    patch_gradients = products.view(patches.shape)
    # Within a block of stride x stride taps, no two patches overlap.
    for row, column in itertools.product(range(0, kernel_size[0], stride[0]), range(0, kernel_size[1], stride[1])):
        block = (..., slice(row, row + stride[0]), slice(column, column + stride[1]), slice(None))
        patches[block].add_(patch_gradients[block])
    return padded.narrow(1, padding[0], size[0]).narrow(2, padding[1], size[1]).contiguous().permute(0, 3, 1, 2)


@compute_im2col_input_gradient.register_fake
def _allocate_input_gradient(gradient: Tensor, size: list[int], weight: Tensor, *_geometry: list[int]) -> Tensor:
    return gradient.new_empty(len(gradient), *size, weight.shape[1]).permute(0, 3, 1, 2)
