"""Newton-Schulz orthogonalization. It needs only matrix products, where an SVD would synchronize with the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

CUBIC_COEFFICIENTS = (1.5, -0.5, 0.0)
"""The classical iteration, which multiplies a small singular value by 1.5."""
QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Muon's (Jordan et al., 2024). It triples a small singular value, and leaves all of them between 0.7 and 1.2."""


def orthogonalize_matrix(matrix: Tensor, iterations: int, polynomial: tuple[float, float, float]) -> Tensor:
    """Approximate U V^T by applying the odd `polynomial` to the singular values `iterations` times.

    A 3-D `matrix` is a batch of matrices.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize_matrix(matrix.mT, iterations, polynomial).mT
    linear, cubic, quintic = polynomial
    multiply_add = torch.addmm if matrix.dim() == 2 else torch.baddbmm
    factor = matrix / torch.linalg.vector_norm(matrix, dim=(-2, -1), keepdim=True).clamp(min=1e-20)
    for _ in range(iterations):
        gram = factor @ factor.mT
        gram_terms = multiply_add(gram, gram, gram, beta=cubic, alpha=quintic) if quintic else cubic * gram
        factor = multiply_add(factor, gram_terms, factor, beta=linear)
    return factor


def _get_padded_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, int, int]:
    counts, row_counts, column_counts = zip(*shapes, strict=True)
    return sum(counts), max(row_counts), max(column_counts)


def _count_iteration_flops(shapes: Sequence[Sequence[int]]) -> int:
    count, row_count, column_count = _get_padded_shape(shapes)
    return count * row_count**2 * (4 * column_count + 2 * row_count)


def group_batches(shapes: Sequence[Sequence[int]], launch_flops: float) -> list[list[int]]:
    """Return the indices of the batches to pad to one shape, wherever that adds under `launch_flops` of work."""
    groups: list[list[int]] = []
    for index in sorted(range(len(shapes)), key=lambda index: tuple(shapes[index][1:])):
        if groups:
            members = [shapes[member] for member in groups[-1]]
            separate_flops = _count_iteration_flops(members) + _count_iteration_flops([shapes[index]])
            if _count_iteration_flops([*members, shapes[index]]) < separate_flops + launch_flops:
                groups[-1].append(index)
                continue
        groups.append([index])
    return groups


def _concatenate_padded(batches: Sequence[Tensor]) -> Tensor:
    if len(batches) == 1:
        return batches[0]
    _, row_count, column_count = _get_padded_shape([batch.shape for batch in batches])
    paddings = [(0, column_count - batch.shape[2], 0, row_count - batch.shape[1]) for batch in batches]
    return torch.cat([pad(batch, padding) for batch, padding in zip(batches, paddings, strict=True)])


def orthogonalize_batches(
    batches: Sequence[Tensor], iterations: int, polynomial: tuple[float, float, float], launch_flops: float
) -> list[Tensor]:
    """Orthogonalize 3-D `batches` of several shapes in few launches. Zero padding changes no singular value."""
    is_tall = [batch.shape[1] > batch.shape[2] for batch in batches]
    matrices = [batch.mT if transposes else batch for batch, transposes in zip(batches, is_tall, strict=True)]
    for group in group_batches([batch.shape for batch in matrices], launch_flops):
        members = [matrices[index] for index in group]
        factors = orthogonalize_matrix(_concatenate_padded(members), iterations, polynomial)
        for index, factor in zip(group, factors.split([len(member) for member in members]), strict=True):
            _, row_count, column_count = matrices[index].shape
            matrices[index] = factor[:, :row_count, :column_count]
    return [batch.mT if transposes else batch for batch, transposes in zip(matrices, is_tall, strict=True)]
