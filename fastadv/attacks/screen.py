"""The screen: one short untargeted margin attack, then one on each of up to nine classes, in order of logit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastadv.attacks.algorithms.margin_pgd import MarginPgd, SmoothedMarginPgd
from fastadv.attacks.checkpoint import NO_CHECKPOINT, AttackCheckpoint
from fastadv.attacks.losses import MAX_TARGET_CLASSES, select_target_classes
from fastadv.attacks.runner import AttackResult, AttackRunner, ignore_progress
from fastadv.data.dataset import Batch

SCREEN_NAME = "screen"
_UNTARGETED_ATTACK = MarginPgd(steps=10)
_LEADING_CLASS_ATTACKS = (SmoothedMarginPgd(steps=20, temperature=0.2), MarginPgd(steps=10))
LEADING_CLASS_COUNT = len(_LEADING_CLASS_ATTACKS)
_OTHER_CLASS_ATTACK = SmoothedMarginPgd(steps=3, temperature=0.1)
"""A class with a low logit can have a large gradient, so each target class needs an estimate of its margin."""
_TARGETED_ATTACKS = (*_LEADING_CLASS_ATTACKS, *[_OTHER_CLASS_ATTACK] * (MAX_TARGET_CLASSES - LEADING_CLASS_COUNT))
SCREEN_STEPS = sum(attack.steps for attack in (_UNTARGETED_ATTACK, *_TARGETED_ATTACKS))


class ScreenResult(NamedTuple):
    worst_case: AttackResult
    targets: Tensor
    """Each sample's likeliest incorrect classes, one per column. After `LEADING_CLASS_COUNT`, the attacks are short."""
    margins: Tensor
    """The best margin for each entry of `targets`. It is negative infinity where no attack ran."""
    untargeted_success: Tensor
    """The successes of the first attack, whose gradients are exact."""


def run_screen(
    runner: AttackRunner,
    batch: Batch,
    eps: float,
    *,
    active_mask: Tensor | None = None,
    on_progress: Callable[[float], None] = ignore_progress,
    checkpoint: AttackCheckpoint = NO_CHECKPOINT,
    **options: Any,
) -> ScreenResult:
    """The parameters are those of `AttackRunner.run`."""
    if active_mask is None:
        active_mask = torch.ones_like(batch.labels, dtype=torch.bool)
    finished_steps: list[int] = []

    def run_attack(attack: MarginPgd, run_mask: Tensor, **state_overrides: Tensor) -> AttackResult:
        run_index = len(finished_steps)
        steps = attack.steps
        result = runner.run(
            attack,
            batch,
            eps,
            active_mask=run_mask,
            run_index=run_index,
            state_overrides=state_overrides,
            on_progress=lambda fraction: on_progress((sum(finished_steps) + fraction * steps) / SCREEN_STEPS),
            checkpoint=checkpoint.open_scope(str(run_index)),
            **options,
        )
        finished_steps.append(steps)
        return result

    worst_case = run_attack(_UNTARGETED_ATTACK, active_mask)
    untargeted_success = worst_case.success
    targets = select_target_classes(runner.compute_logits(worst_case.images), batch.labels)
    # The untargeted attack ended at the first target class, so its margin counts for that class.
    margins = torch.full(targets.shape, -torch.inf, device=targets.device)
    margins[:, 0] = worst_case.margin
    for column, column_targets in enumerate(targets.unbind(1)):
        result = run_attack(_TARGETED_ATTACKS[column], active_mask & worst_case.robust, targets=column_targets)
        margins[:, column] = torch.fmax(margins[:, column], result.margin)
        worst_case = worst_case.merge_worst_case(result)
    return ScreenResult(worst_case, targets, margins, untargeted_success)
