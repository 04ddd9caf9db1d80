"""A stride-1 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

Each 6x6 input tile is transformed to 36 values, and each of those takes one matrix product over the channels.
The operators are opaque to the tracer, since they loop over chunks of the batch that fit the cache.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_TILE_SIZE = 4
_POINT_COUNT = _TILE_SIZE + 2
_FINITE_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""Reciprocal pairs near 1 amplify rounding errors less than small integers do."""
_MIN_TILE_COUNT = 32
"""Over the batch. With fewer, reading the transformed weight takes longer than the products."""
_MIN_TILE_COVERAGE = 0.6
_MIN_CHANNELS = 96
_MIN_CHANNELS_WITH_WEIGHT_GRADIENT = 64
_CHUNK_TILES_PER_THREAD = 128


def _build_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Evaluates a polynomial at each finite point, and at infinity."""
    rows = [[point**power for power in range(coefficient_count)] for point in _FINITE_POINTS]
    rows.append([0.0] * (coefficient_count - 1) + [1.0])
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


_INPUT_TRANSFORM = _build_vandermonde_matrix(_POINT_COUNT).inverse().T.float().contiguous()
_OUTPUT_TRANSFORM = _build_vandermonde_matrix(_TILE_SIZE).float()
_KERNEL_TRANSFORM = torch.kron(_build_vandermonde_matrix(3), _build_vandermonde_matrix(3)).float()


def _count_tiles(size: Sequence[int]) -> tuple[int, int]:
    return math.ceil(size[0] / _TILE_SIZE), math.ceil(size[1] / _TILE_SIZE)


def _get_output_size(images: Tensor, padding: Sequence[int]) -> tuple[int, int]:
    return images.shape[2] + 2 * padding[0] - 2, images.shape[3] + 2 * padding[-1] - 2


def is_faster(images: Tensor, weight: Tensor, padding: Sequence[int], *, needs_weight_gradient: bool = False) -> bool:
    """Return whether the saved multiplications outweigh the transforms, whose cost is linear in the channel count."""
    output_size = _get_output_size(images, padding)
    tile_count = math.prod(_count_tiles(output_size))
    fills_tiles = math.prod(output_size) >= _MIN_TILE_COVERAGE * tile_count * _TILE_SIZE**2
    min_channels = _MIN_CHANNELS_WITH_WEIGHT_GRADIENT if needs_weight_gradient else _MIN_CHANNELS
    is_wide = min(weight.shape[:2]) >= min_channels
    return weight.shape[2:] == (3, 3) and is_wide and fills_tiles and len(images) * tile_count >= _MIN_TILE_COUNT


def transform_weight(weight: Tensor) -> Tensor:
    """Return 36 x output channels x input channels."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (_KERNEL_TRANSFORM @ taps).view(-1, *weight.shape[:2])


def _multiply_leading_axes(matrix: Tensor, tiles: Tensor) -> Tensor:
    row_count, column_count = matrix.shape
    transformed_rows = (matrix @ tiles.reshape(column_count, -1)).view(row_count, column_count, -1)
    return torch.bmm(matrix.expand(row_count, -1, -1), transformed_rows)


def _transform_tiles(features: Tensor, matrix: Tensor, padding: Sequence[int], grid: tuple[int, int]) -> Tensor:
    """Return 36 x tiles x channels. `padding` is the count of zeros above and to the left of `features`."""
    span = matrix.shape[1]
    pad_sizes = [0, 0]
    for axis in (-1, -2):
        padded_size = (grid[axis] - 1) * _TILE_SIZE + span
        pad_sizes += [padding[axis], padded_size - padding[axis] - features.shape[axis]]
    padded = features.permute(0, 2, 3, 1)
    if any(pad_sizes):
        padded = functional.pad(padded, pad_sizes)
    tiles = padded.unfold(1, span, _TILE_SIZE).unfold(2, span, _TILE_SIZE).permute(4, 5, 0, 1, 2, 3)
    return _multiply_leading_axes(matrix, tiles).view(_POINT_COUNT**2, -1, features.shape[1])


def _assemble_tiles(products: Tensor, matrix: Tensor, grid: tuple[int, int]) -> Tensor:
    """The adjoint of `_transform_tiles`, without its padding. Overlapping tiles are summed. The result is NCHW."""
    span = matrix.shape[1]
    channel_count = products.shape[2]
    tiles = _multiply_leading_axes(matrix.T, products).view(span, span, -1, *grid, channel_count)
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)
    if span > _TILE_SIZE:
        sums = tiles.new_zeros(len(tiles), grid[0] + 1, _TILE_SIZE, grid[1] + 1, _TILE_SIZE, channel_count)
        for row, strip in enumerate(tiles.split(_TILE_SIZE, 2)):
            for column, block in enumerate(strip.split(_TILE_SIZE, 4)):
                shifted_sums = sums[:, row : row + grid[0], :, column : column + grid[1]]
                shifted_sums[:, :, : block.shape[2], :, : block.shape[4]].add_(block)
        tiles = sums
    return tiles.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _get_chunk_size(grid: tuple[int, int]) -> int:
    return math.ceil(_CHUNK_TILES_PER_THREAD * torch.get_num_threads() / math.prod(grid))


def _allocate_channels_last(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _allocate_output(images: Tensor, transformed_weight: Tensor, _bias: Tensor | None, padding: list[int]) -> Tensor:
    return _allocate_channels_last(images, len(images), transformed_weight.shape[1], *_get_output_size(images, padding))


@torch.library.custom_op("fastadv::winograd_convolution", mutates_args=())
def convolve(images: Tensor, transformed_weight: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
    output = _allocate_output(images, transformed_weight, bias, padding)
    height, width = output.shape[2:]
    grid = _count_tiles((height, width))
    chunk_size = _get_chunk_size(grid)
    for chunk, output_chunk in zip(images.split(chunk_size), output.split(chunk_size), strict=True):
        products = torch.bmm(_transform_tiles(chunk, _INPUT_TRANSFORM, padding, grid), transformed_weight.mT)
        features = _assemble_tiles(products, _OUTPUT_TRANSFORM, grid)[..., :height, :width]
        if bias is None:
            output_chunk.copy_(features)
        else:
            torch.add(features, bias[:, None, None], out=output_chunk)
    return output


def _allocate_gradients(
    _gradient: Tensor, images: Tensor, transformed_weight: Tensor, _padding: list[int], output_mask: list[bool]
) -> tuple[Tensor, Tensor]:
    """A gradient that `output_mask` excludes is empty."""
    input_shape = images.shape if output_mask[0] else (0, 0, 0, 0)
    weight_shape = (*transformed_weight.shape[1:], 3, 3) if output_mask[1] else (0, 0, 0, 0)
    return _allocate_channels_last(images, *input_shape), _allocate_channels_last(images, *weight_shape)


@torch.library.custom_op("fastadv::winograd_convolution_backward", mutates_args=())
def compute_gradients(
    gradient: Tensor, images: Tensor, transformed_weight: Tensor, padding: list[int], output_mask: list[bool]
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input and of the 3x3 weight, which share the transform of `gradient`."""
    input_gradient, weight_gradient = _allocate_gradients(gradient, images, transformed_weight, padding, output_mask)
    grid = _count_tiles(gradient.shape[2:])
    chunk_size = _get_chunk_size(grid)
    weight_sums = torch.empty_like(transformed_weight)
    for start in range(0, len(images), chunk_size):
        chunk = slice(start, start + chunk_size)
        gradient_tiles = _transform_tiles(gradient[chunk], _OUTPUT_TRANSFORM, (0, 0), grid)
        if output_mask[0]:
            padded = _assemble_tiles(torch.bmm(gradient_tiles, transformed_weight), _INPUT_TRANSFORM, grid)
            input_gradient[chunk] = padded.narrow(2, padding[0], images.shape[2]).narrow(3, padding[1], images.shape[3])
        if output_mask[1]:
            image_tiles = _transform_tiles(images[chunk], _INPUT_TRANSFORM, padding, grid)
            weight_sums.baddbmm_(gradient_tiles.mT, image_tiles, beta=float(start > 0))
    if output_mask[1]:
        taps = (_KERNEL_TRANSFORM.T @ weight_sums.flatten(1)).view(3, 3, *weight_sums.shape[1:])
        weight_gradient.copy_(taps.permute(2, 3, 0, 1))
    return input_gradient, weight_gradient


convolve.register_fake(_allocate_output)
compute_gradients.register_fake(_allocate_gradients)
