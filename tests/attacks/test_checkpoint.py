"""An attack that is interrupted at any point resumes there, and returns the same result."""

import itertools

import pytest
import torch

from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.algorithms.square import Square
from fastadv.attacks.checkpoint import AttackCheckpoint, CheckpointStore
from fastadv.attacks.restarts import run_with_fp32_stage
from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.screen import run_screen
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.data.dataset import Batch
from tests.attacks.test_closed_forms import build_linear_problem, compute_boundary_distance
from tests.helpers import CPU

SEARCHES = {
    "square": lambda runner, *arguments, **options: runner.run(Square(steps=150), *arguments, **options),
    "screen": lambda runner, *arguments, **options: run_screen(runner, *arguments, **options).worst_case,
    "restarts, targets and fp32": lambda runner, *arguments, **options: run_with_fp32_stage(
        runner, Apgd(steps=20, targeted=True), *arguments, restarts=2, **options
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_repeatedly_interrupted_attack_repeats_no_step(name):
    model, images, labels = build_linear_problem(3)
    eps = compute_boundary_distance(model, images, labels, 1).median().item()
    runners = [AttackRunner(model, ExecutionConfig(torch.bfloat16), "linf", CPU) for _ in range(2)]
    expected = SEARCHES[name](runners[0], Batch(images, labels), eps)

    def interrupt():
        raise KeyboardInterrupt

    store = CheckpointStore(on_update=interrupt)
    for interrupt_count in itertools.count():
        assert interrupt_count < 100
        try:
            actual = SEARCHES[name](runners[1], Batch(images, labels), eps, checkpoint=AttackCheckpoint(store))
            break
        except KeyboardInterrupt:
            store.tensors = {key: tensor.clone() for key, tensor in store.tensors.items()}
    assert interrupt_count >= 3
    assert all(map(torch.equal, actual, expected))
    assert runners[1].program_cache.sample_iteration_counts == runners[0].program_cache.sample_iteration_counts
