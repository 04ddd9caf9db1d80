"""The schedule of the standard suite: a screen of every image, then costly attacks in order of margin, and an audit.

A search ends when a streak of entries has held, and the next margin is out of reach of the largest gain in margin that
the search has made. Margins are compared only with each other, so the scale of the logits has no effect. Each streak
grows with the square root of the number of survivors, as the confidence interval shrinks.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastadv.attacks.screen import LEADING_CLASS_COUNT
from fastadv.evaluation.progress_cache import StageRecord
from fastadv.evaluation.result import Coverage
from fastadv.evaluation.statistics import compute_audit_bound
from fastadv.evaluation.suite_runner import SuiteRunner
from fastadv.evaluation.suites import Stage


class _RestartLevel(NamedTuple):
    restart_count: int
    streak_factor: float


_OTHER_CLASSES_LEVEL = _RestartLevel(1, 2.0)
_RESTART_LEVELS = (_RestartLevel(2, 2.0), _RestartLevel(4, 0.75), _RestartLevel(12, 0.3))
_MAX_FAILED_RESTART_COUNT = 2000
"""Ends the widening by gain. The largest gain grows with the number of runs, so it alone would reach every pair."""
_AUDIT_RESTART_COUNT = 4
_AUDIT_RESTART_FACTOR = 0.25
"""Above `_AUDIT_FACTOR`, since some of these images break, or come to be among the nearest to breaking."""
_STREAK_FACTOR = 0.3
_AUDIT_FACTOR = 0.2
_GAIN_FACTOR = 1.5
_BASE_WIDENED_COUNT = 50
_WIDENED_COUNT_PER_SUCCESS = 25
"""Limits the full attacks' widening by gain, since one outlier among the gains can reach hundreds of images."""
_MIN_COUNT_BASE = 8


def _compute_count(factor: float, survivor_count: int) -> int:
    return math.ceil(factor * max(_MIN_COUNT_BASE, math.sqrt(survivor_count)))


def compute_prefix_length(robust: Tensor, streak_length: int) -> int:
    """Return the length of the shortest prefix that ends with `streak_length` entries after the last broken one."""
    broken_ranks = (~robust).nonzero()[:, 0].tolist()
    return min(len(robust), max(broken_ranks, default=-1) + 1 + streak_length)


def _read_margins(record: StageRecord) -> Tensor:
    """A success has a margin of at least zero, also where the attack records none."""
    return torch.where(record["success"], record["margin"].clamp(min=0), record["margin"])


def _compute_max_gain(new_margins: Tensor, margins: Tensor) -> float:
    """Return the most by which `new_margins` exceeds a known entry of `margins`."""
    return float((new_margins - margins).nan_to_num(nan=0, posinf=0).max())


def _compute_search_length(
    robust: Tensor, streak_length: int, margins: Tensor, max_gain: float, max_widened_length: int
) -> int:
    """Return the length of the prefix that ends with a streak, or that holds the margins in reach of `max_gain`."""
    reachable_count = int((margins + _GAIN_FACTOR * max_gain >= 0).sum())
    return max(compute_prefix_length(robust, streak_length), min(reachable_count, max_widened_length))


class _Pairs(NamedTuple):
    """One entry per pair of an image and a target class."""

    indices: Tensor
    targets: Tensor
    margins: Tensor
    class_ranks: Tensor
    """The rank of the target among the image's incorrect classes, by logit."""

    def rank_survivors(self, robust: Tensor) -> Tensor:
        """Return the rows of robust images, the nearest to breaking first."""
        rows = self.margins.argsort(descending=True, stable=True)
        return rows[robust[self.indices[rows]]]

    def compute_image_margins(self, image_count: int) -> Tensor:
        return torch.full((image_count,), -torch.inf).scatter_reduce_(0, self.indices, self.margins, "amax")


def _run_screen(suite_runner: SuiteRunner, stage: Stage) -> _Pairs:
    """Return the pairs of every image that was robust before the screen."""
    indices = suite_runner.results.robust_indices
    record = suite_runner.run_stage(stage, indices)
    target_count = record["targets"].shape[1]
    return _Pairs(
        indices=indices.repeat_interleave(target_count),
        targets=record["targets"].flatten(),
        margins=record["margins"].flatten().clone(),
        class_ranks=torch.arange(target_count).repeat(len(indices)),
    )


def _restart_pairs(suite_runner: SuiteRunner, stage: Stage, pairs: _Pairs, rows: Tensor) -> StageRecord:
    """Attack the `rows` of `pairs`, which may repeat, and raise their margins in place."""
    record = suite_runner.run_stage(stage, pairs.indices[rows], pairs.targets[rows])
    pairs.margins.scatter_reduce_(0, rows, _read_margins(record), "amax")
    return record


def _run_restarts(
    suite_runner: SuiteRunner, stage: Stage, pairs: _Pairs, order: Tensor, level: _RestartLevel, max_gain: float = 0.0
) -> None:
    """Attack the rows `order` of `pairs` until a streak of them has held."""
    results = suite_runner.results
    streak_length = _compute_count(level.streak_factor, int(results.robust.sum()))
    has_held = torch.ones_like(pairs.indices, dtype=torch.bool)
    margins = pairs.margins[order]
    start = 0
    while True:
        max_widened_length = compute_prefix_length(has_held[order], _MAX_FAILED_RESTART_COUNT // level.restart_count)
        stop = _compute_search_length(has_held[order], streak_length, margins, max_gain, max_widened_length)
        if stop <= start:
            return
        rows = order[start:stop]
        rows = rows[results.robust[pairs.indices[rows]]].repeat_interleave(level.restart_count)
        start = stop
        if len(rows):
            previous_margins = pairs.margins[rows]
            record = _restart_pairs(suite_runner, stage, pairs, rows)
            max_gain = max(max_gain, _compute_max_gain(_read_margins(record), previous_margins))
            has_held[rows[record["success"]]] = False


def _restart_audit_images(suite_runner: SuiteRunner, stage: Stage, pairs: _Pairs, audit_order: Tensor) -> float:
    """Restart every class of the images that the audit will draw, and return the largest gain of an image's margin.

    What the screen underestimates then widens the restarts, and the full attacks widen only by what restarts miss.
    """
    robust = suite_runner.results.robust
    indices = audit_order[robust[audit_order]][: _compute_count(_AUDIT_RESTART_FACTOR, int(robust.sum()))]
    if not len(indices):
        return 0.0
    previous_margins = pairs.compute_image_margins(len(robust))
    rows = torch.isin(pairs.indices, indices).nonzero()[:, 0]
    restart_counts = torch.where(pairs.class_ranks[rows] < LEADING_CLASS_COUNT, _AUDIT_RESTART_COUNT, 1)
    _restart_pairs(suite_runner, stage, pairs, rows.repeat_interleave(restart_counts))
    return _compute_max_gain(pairs.compute_image_margins(len(robust)), previous_margins)


def _run_full_attacks(
    suite_runner: SuiteRunner,
    stages: list[Stage],
    image_margins: Tensor,
    audit_order: Tensor,
    is_masked: Callable[[], bool],
) -> Coverage:
    """Any success or gain in margin, in the audit too, can extend the attacked prefix of the ranked survivors."""
    survivor_indices = suite_runner.results.robust_indices
    margins, order = image_margins[survivor_indices].sort(descending=True, stable=True)
    ranked_indices = survivor_indices[order]
    survivor_count = len(ranked_indices)
    streak_length = _compute_count(_STREAK_FACTOR, survivor_count)
    audit_count = _compute_count(_AUDIT_FACTOR, survivor_count)
    ranks_in_audit_order = audit_order.argsort()[ranked_indices].argsort()
    finished_stage_counts = torch.zeros(survivor_count, dtype=torch.int64)
    max_gain = 0.0
    while True:
        robust = suite_runner.results.robust[ranked_indices]
        max_widened_length = _BASE_WIDENED_COUNT + _WIDENED_COUNT_PER_SUCCESS * int((~robust).sum())
        prefix_length = _compute_search_length(robust, streak_length, margins, max_gain, max_widened_length)
        if is_masked():
            prefix_length = survivor_count
        selected = torch.arange(survivor_count) < prefix_length
        audit_ranks = ranks_in_audit_order[ranks_in_audit_order >= prefix_length][:audit_count]
        selected[audit_ranks] = True
        pending = selected & robust & (finished_stage_counts < len(stages))
        if not pending.any():
            break
        # Newly selected images catch up first, so that the later, costlier stages run in few batches.
        stage_index = int(finished_stage_counts[pending].min())
        pending &= finished_stage_counts == stage_index
        record = suite_runner.run_stage(stages[stage_index], ranked_indices[pending])
        max_gain = max(max_gain, _compute_max_gain(_read_margins(record), margins[pending]))
        finished_stage_counts[pending] += 1
    return Coverage(
        survivor_count=survivor_count,
        fully_attacked_count=int(selected.sum()),
        streak_length=streak_length,
        audit_count=len(audit_ranks),
        max_missed_count=compute_audit_bound(survivor_count - prefix_length, len(audit_ranks)),
    )


def run_adaptive_search(suite_runner: SuiteRunner, is_masked: Callable[[], bool]) -> Coverage:
    """Once `is_masked` returns True, the margins mean nothing, and every survivor gets the full attacks."""
    screen_stage, restart_stage, *full_stages = suite_runner.suite.stages
    results = suite_runner.results
    image_count = len(results.robust)
    audit_order = torch.randperm(image_count, generator=torch.Generator().manual_seed(suite_runner.stage_runner.seed))
    image_margins = torch.full((image_count,), -torch.inf)
    if results.robust.any():
        pairs = _run_screen(suite_runner, screen_stage)
        rows = pairs.rank_survivors(results.robust)
        # The screen underestimates these margins, so they are ranked only among themselves at first.
        other_class_rows = rows[pairs.class_ranks[rows] >= LEADING_CLASS_COUNT]
        _run_restarts(suite_runner, restart_stage, pairs, other_class_rows, _OTHER_CLASSES_LEVEL)
        max_gain = _restart_audit_images(suite_runner, restart_stage, pairs, audit_order)
        for level in _RESTART_LEVELS:
            _run_restarts(suite_runner, restart_stage, pairs, pairs.rank_survivors(results.robust), level, max_gain)
            # Each later level follows more restarts, so only its own gain predicts what it can reach.
            max_gain = 0.0
        image_margins = pairs.compute_image_margins(image_count)
    return _run_full_attacks(suite_runner, full_stages, image_margins, audit_order, is_masked)
