"""Runs an attack once per restart and target class, each time on the samples that are still robust."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from fastadv.attacks.base import MAX_RESTARTS, Attack, AttackState
from fastadv.attacks.checkpoint import NO_CHECKPOINT, AttackCheckpoint
from fastadv.attacks.losses import margin_loss, select_target_classes
from fastadv.attacks.runner import AttackResult, AttackRunner, IterateSelection, ignore_progress
from fastadv.data.dataset import Batch
from fastadv.errors import require

MAX_RESTART_SUCCESS_RATE = 0.01
"""If fp32 succeeds on more of the robust samples than a random restart would, half precision weakened the attack."""
_FP32_SAMPLE_FRACTION = 0.25
_MIN_FP32_SAMPLE_COUNT = 16


def _list_state_overrides(runner: AttackRunner, attack: Attack, batch: Batch) -> list[AttackState]:
    """Return the state overrides of each run in one restart."""
    if not attack.needs_targets:
        return [{}]
    target_classes = select_target_classes(runner.compute_logits(batch.images), batch.labels)
    return [{"targets": targets} for targets in target_classes.unbind(1)]


def run_with_restarts(
    runner: AttackRunner,
    attack: Attack,
    batch: Batch,
    eps: float,
    *,
    restarts: int = 1,
    active_mask: Tensor | None = None,
    keep: IterateSelection = "first",
    seed: int = 0,
    first_row: int = 0,
    on_progress: Callable[[float], None] = ignore_progress,
    checkpoint: AttackCheckpoint = NO_CHECKPOINT,
) -> AttackResult:
    """Return the per-sample worst case over all runs. The other parameters are those of `AttackRunner.run`."""
    require(1 <= restarts <= MAX_RESTARTS, f"restarts is {restarts}, but must be 1 or more, up to {MAX_RESTARTS:,}.")
    if active_mask is None:
        active_mask = torch.ones_like(batch.labels, dtype=torch.bool)
    overrides_by_run = _list_state_overrides(runner, attack, batch) * restarts

    def report_progress(run_index: int, fraction: float) -> None:
        on_progress((run_index + fraction) / len(overrides_by_run))

    worst_case: AttackResult | None = None
    first_run_index = 0
    if saved := checkpoint.load():
        first_run_index = int(saved["run_count"])
        worst_case = AttackResult(*(saved[name].to(runner.device) for name in AttackResult._fields))
        active_mask = active_mask & ~worst_case.success
    for run_index in range(first_run_index, len(overrides_by_run)):
        result = runner.run(
            attack,
            batch,
            eps,
            active_mask=active_mask,
            keep=keep,
            seed=seed,
            run_index=run_index,
            first_row=first_row,
            state_overrides=overrides_by_run[run_index],
            on_progress=partial(report_progress, run_index),
            checkpoint=checkpoint.open_scope("run"),
        )
        worst_case = result if worst_case is None else worst_case.merge_worst_case(result)
        active_mask = active_mask & ~result.success
        checkpoint.save({"run_count": torch.tensor(run_index + 1), **worst_case._asdict()})
    assert worst_case is not None
    return worst_case


def run_targets_together(
    runner: AttackRunner, attack: Attack, batch: Batch, eps: float, *, first_row: int = 0, **options: Any
) -> AttackResult:
    """Attack all target classes in one run, which fills the batches if there are few samples and most stay robust."""
    targets = select_target_classes(runner.compute_logits(batch.images), batch.labels)
    target_count = targets.shape[1]
    pairs = Batch(*(tensor.repeat_interleave(target_count, dim=0) for tensor in batch))
    state_overrides = {"targets": targets.flatten()}
    result = runner.run(
        attack, pairs, eps, first_row=first_row * target_count, state_overrides=state_overrides, **options
    )
    results_by_target = [
        AttackResult(*(tensor[column::target_count] for tensor in result)) for column in range(target_count)
    ]
    return reduce(AttackResult.merge_worst_case, results_by_target)


def run_with_fp32_stage(
    runner: AttackRunner,
    attack: Attack,
    batch: Batch,
    eps: float,
    *,
    active_mask: Tensor | None = None,
    checkpoint: AttackCheckpoint = NO_CHECKPOINT,
    **options: Any,
) -> AttackResult:
    """`run_with_restarts`, followed by `refine_in_fp32`."""
    search_checkpoint = checkpoint.open_scope("search")
    result = run_with_restarts(
        runner, attack, batch, eps, active_mask=active_mask, checkpoint=search_checkpoint, **options
    )
    return refine_in_fp32(runner, attack, batch, eps, result, active_mask=active_mask, checkpoint=checkpoint, **options)


def refine_in_fp32(
    runner: AttackRunner,
    attack: Attack,
    batch: Batch,
    eps: float,
    result: AttackResult,
    *,
    active_mask: Tensor | None = None,
    checkpoint: AttackCheckpoint = NO_CHECKPOINT,
    **options: Any,
) -> AttackResult:
    """After a half-precision search gave `result`, run `attack` in fp32 on its robust samples.

    Those nearest to the decision boundary come first. The others follow unless fp32 has made no difference.
    """
    robust = result.robust if active_mask is None else result.robust & active_mask
    robust_count = int(robust.sum())
    if runner.execution.dtype == torch.float32 or robust_count == 0:
        return result
    run_in_fp32 = partial(run_with_restarts, runner.with_fp32_search(), attack, batch, eps, **options)
    margins = margin_loss(runner.compute_logits(result.images), batch.labels).masked_fill(~robust, -torch.inf)
    nearest_count = max(_MIN_FP32_SAMPLE_COUNT, int(_FP32_SAMPLE_FRACTION * robust_count))
    nearest_mask = torch.zeros_like(robust)
    nearest_mask[margins.argsort(descending=True, stable=True)[:nearest_count]] = True
    nearest_result = run_in_fp32(active_mask=robust & nearest_mask, checkpoint=checkpoint.open_scope("nearest"))
    result = result.merge_worst_case(nearest_result)
    if nearest_result.success.sum() <= MAX_RESTART_SUCCESS_RATE * robust_count:
        return result
    remaining_result = run_in_fp32(active_mask=robust & ~nearest_mask, checkpoint=checkpoint.open_scope("remaining"))
    return result.merge_worst_case(remaining_result)
