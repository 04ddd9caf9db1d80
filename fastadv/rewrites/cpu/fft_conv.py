"""A stride-1 convolution through the discrete Fourier transform, as five matrix products.

A 5x5 kernel then needs about a quarter of the multiplications, with no loss beyond fp32 rounding. Tensors here are
height x width x channels x batch, which makes every stage one product with no copy in between.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastadv.rewrites.geometry import Pair


class _Transforms(NamedTuple):
    forward_rows: Tensor
    forward_columns: Tensor
    kernel: Tensor
    inverse_columns: Tensor
    inverse_rows: Tensor


def _get_periods(size: Pair, kernel: Pair, padding: Pair) -> Pair:
    """The transform is circular, so the padding of opposite edges can overlap."""
    height, width = (max(n + pad, n + 2 * pad - k + 1) for n, k, pad in zip(size, kernel, padding, strict=True))
    return height, width


def _build_dft_matrix(period: int, frequencies: int, positions: Tensor) -> Tensor:
    return torch.exp(-2j * math.pi / period * torch.outer(torch.arange(frequencies), positions).to(torch.complex128))


def _embed_real_input(dft_matrix: Tensor) -> Tensor:
    """Rows are frequency x (real, imaginary)."""
    return torch.stack([dft_matrix.real, dft_matrix.imag], dim=1).flatten(0, 1)


def _embed_complex_input(dft_matrix: Tensor) -> Tensor:
    """Columns are (real, imaginary) x position."""
    return torch.cat([_embed_real_input(dft_matrix), _embed_real_input(1j * dft_matrix)], dim=1)


@functools.cache
def _build_transforms(size: Pair, kernel: Pair, padding: Pair) -> _Transforms:
    rows, columns = _get_periods(size, kernel, padding)
    frequency_count = rows // 2 + 1
    forward_rows = functools.partial(_build_dft_matrix, rows, frequency_count)
    forward_columns = functools.partial(_build_dft_matrix, columns, columns)
    output_positions = [torch.arange(n + 2 * pad - k + 1) for n, k, pad in zip(size, kernel, padding, strict=True)]
    # A real signal's spectrum is symmetric, so each kept row also stands for its mirror image.
    multiplicity = torch.where(2 * torch.arange(frequency_count) % rows == 0, 1, 2)[:, None]
    taps = torch.kron(
        forward_rows(padding[0] - torch.arange(kernel[0])), forward_columns(padding[1] - torch.arange(kernel[1]))
    )
    matrices = (
        _embed_real_input(forward_rows(torch.arange(size[0]))),
        _embed_complex_input(forward_columns(torch.arange(size[1]))),
        _embed_complex_input(taps),
        _embed_complex_input(forward_columns(output_positions[1])).T,
        _embed_real_input(forward_rows(output_positions[0]) * multiplicity / (rows * columns)).T,
    )
    return _Transforms(*(matrix.float().contiguous() for matrix in matrices))


def is_faster(images: torch.Size, weight: torch.Size, padding: Pair) -> bool:
    """Return whether the saved arithmetic outweighs the larger intermediate tensors."""
    batch, _, height, width = images
    out_channels, in_channels, kernel_height, kernel_width = weight
    rows, columns = _get_periods((height, width), (kernel_height, kernel_width), padding)
    spectrum = (rows // 2 + 1) * columns * 2
    cost = spectrum * (2 * in_channels * out_channels + (in_channels + out_channels) * (height + 2 * width))
    direct_cost = (
        (height + 2 * padding[0] - kernel_height + 1) * (width + 2 * padding[1] - kernel_width + 1) * weight.numel()
    )
    # The weight's spectrum is read once a batch, so a small batch or a wide layer is memory-bound.
    return direct_cost > 3 * cost and batch >= 32 and spectrum * in_channels * out_channels < 2**23


def convolve_with_fft(images: Tensor, weight: Tensor, padding: Pair) -> Tensor:
    height, width, in_channels, batch = images.shape
    out_channels, _, kernel_height, kernel_width = weight.shape
    transforms = _build_transforms((height, width), (kernel_height, kernel_width), padding)
    frequency_count = len(transforms.forward_rows) // 2

    # Each complex weight a + bi becomes the block [[a, -b], [b, a]]. Its right column comes from the taps times i.
    taps = weight.flatten(2).permute(2, 0, 1)
    columns = torch.eye(2).view(2, 1, 1, 2, 1) * taps[:, :, None, :]
    weight_spectrum = (transforms.kernel @ columns.reshape(2 * kernel_height * kernel_width, -1)).view(
        -1, 2 * out_channels, 2 * in_channels
    )

    spectrum = (transforms.forward_rows @ images.reshape(height, -1)).view(frequency_count, 2 * width, -1)
    spectrum = torch.bmm(transforms.forward_columns.expand(frequency_count, -1, -1), spectrum).view(
        -1, 2 * in_channels, batch
    )
    spectrum = torch.bmm(weight_spectrum, spectrum).view(frequency_count, -1, out_channels * batch)
    spectrum = torch.bmm(transforms.inverse_columns.expand(frequency_count, -1, -1), spectrum).view(
        2 * frequency_count, -1
    )
    return (transforms.inverse_rows @ spectrum).view(len(transforms.inverse_rows), -1, out_channels, batch)
