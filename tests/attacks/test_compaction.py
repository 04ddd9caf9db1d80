"""A costly model's samples stop at their first success."""

import pytest
import torch
from torch import nn

from fastadv.attacks.algorithms.pgd import make_ifgsm
from fastadv.attacks.checkpoint import AttackCheckpoint, CheckpointStore
from fastadv.attacks.runner import AttackRunner
from fastadv.data.dataset import Batch
from tests.helpers import CPU, TRACED

ATTACK = make_ifgsm(20)
EPS = 0.2
STEP_SIZE = EPS / ATTACK.steps


def make_runner(flops_per_sample):
    """The model predicts class 0 for a pixel above 0.5."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    model[1].load_state_dict({"weight": torch.tensor([[1.0], [0.0]]), "bias": torch.tensor([0.0, 0.5])})
    return AttackRunner(model, TRACED, "linf", CPU, 4, flops_per_sample=flops_per_sample)


def make_batch(*required_step_counts):
    pixels = 0.5 + STEP_SIZE * (torch.tensor(required_step_counts) - 0.5)
    return Batch(pixels.view(-1, 1, 1, 1), torch.zeros(len(pixels), dtype=torch.long))


def count_iterations(runner):
    return runner.program_cache.sample_iteration_counts[ATTACK.cache_key]


@pytest.mark.parametrize(("flops_per_sample", "expected_count"), [(1e6, 10 + 10 + 20 + 20), (1e10, 2 + 4 + 20 + 20)])
def test_only_a_costly_model_checks_each_early_iteration(flops_per_sample, expected_count):
    runner = make_runner(flops_per_sample)
    result = runner.run(ATTACK, make_batch(1, 3, 20, 21), EPS)
    assert result.success.tolist() == [True, True, True, False]
    assert count_iterations(runner) == expected_count


def test_a_model_that_proves_robust_returns_to_whole_intervals():
    runner = make_runner(1e10)
    runner.run(ATTACK, make_batch(30, 30), EPS)
    runner.run(ATTACK, make_batch(1), EPS)
    assert count_iterations(runner) == 2 * 20 + 10


def test_a_run_that_stopped_within_an_interval_completes_every_step():
    def interrupt(fraction):
        raise KeyboardInterrupt

    checkpoint = AttackCheckpoint(CheckpointStore())
    batch = make_batch(20, 21)
    with pytest.raises(KeyboardInterrupt):
        make_runner(1e10).run(ATTACK, batch, EPS, checkpoint=checkpoint, on_progress=interrupt)
    result = make_runner(1e6).run(ATTACK, batch, EPS, checkpoint=checkpoint)
    assert result.success.tolist() == [True, False]
    torch.testing.assert_close(result.images, batch.images - EPS)
