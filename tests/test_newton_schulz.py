import pytest
import torch

from fastadv.newton_schulz import CUBIC_COEFFICIENTS, group_batches, orthogonalize_batches, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(64, 10), (8, 100), (2, 2)])
def test_newton_schulz_matches_the_svd(shape):
    left, _, right = torch.linalg.svd(matrix := 1e-3 * torch.randn(shape), full_matrices=False)
    torch.testing.assert_close(orthogonalize_matrix(matrix, 20, CUBIC_COEFFICIENTS), left @ right, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("launch_flops", "expected_group_count"), [(0, 5), (5e3, 4), (1e9, 1)])
def test_padded_batches_give_the_polar_factor_of_each_matrix(launch_flops, expected_group_count):
    shapes = [(2, 8, 24), (1, 20, 4), (3, 16, 40), (1, 4, 20), (1, 16, 16)]
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    wide_shapes = [(count, *sorted(sides)) for count, *sides in shapes]
    assert len(group_batches(wide_shapes, launch_flops)) == expected_group_count
    factors = orthogonalize_batches(batches, 40, CUBIC_COEFFICIENTS, launch_flops)
    for batch, factor in zip(batches, factors, strict=True):
        left, _, right = torch.linalg.svd(batch, full_matrices=False)
        torch.testing.assert_close(factor, left @ right)
