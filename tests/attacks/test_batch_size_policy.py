import pytest
import torch

from fastadv.attacks.algorithms.square import Square
from fastadv.attacks.batch_size_policy import BatchSizePolicy


@pytest.mark.parametrize(
    ("device", "flops_per_sample", "first_size", "last_size"),
    [("cpu", 1e3, 64, 64), ("cpu", 1e6, 64, 44), ("cpu", 1e8, None, 44), ("cuda", 3e7, 1024, 64)],
)
def test_a_long_attack_on_few_samples_gets_a_smaller_program(device, flops_per_sample, first_size, last_size):
    policy = BatchSizePolicy(torch.device(device), 1024, flops_per_sample)
    sizes = [policy.select_padded_size(Square(), 50, 42) for _ in range(100)]
    assert (sizes[0], sizes[-1]) == (first_size, last_size)
