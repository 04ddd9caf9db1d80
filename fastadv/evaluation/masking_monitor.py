"""Gathers the evidence for the masking checks from a running suite."""

from collections import Counter
from functools import cached_property, partial

from torch import Tensor

from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.surrogate import GradientDiagnostics
from fastadv.distributed import get_distributed_context
from fastadv.evaluation import masking_checks
from fastadv.evaluation.masking_checks import GradientCounts
from fastadv.evaluation.result import Check
from fastadv.evaluation.sample_results import find_broken
from fastadv.evaluation.statistics import exceeds_tolerance
from fastadv.evaluation.suite_runner import SuiteRunner
from fastadv.evaluation.suites import StageCategory

DIAGNOSTIC_SAMPLE_COUNT = 128
_MARGIN_CATEGORIES = ("screen", "restarts")
_WEAK_CATEGORIES: tuple[StageCategory, ...] = ("single-step", "transfer", "gradient-free")


class _FullAttackReplay:
    """Runs the attacks of `full` on the images that the margin attacks broke, without changing the results.

    Smoothed gradients break images that APGD misses, which would hide those images from the checks that rank attacks.
    """

    def __init__(self, suite_runner: SuiteRunner, indices: Tensor) -> None:
        self._suite_runner = suite_runner
        stages = suite_runner.suite.stages
        self._pending_stages = [stage for stage in stages if stage.category not in _MARGIN_CATEGORIES]
        self._indices = indices
        self.success_counts: Counter[StageCategory] = Counter()

    def run_while_relevant(self, other_success_count: int) -> None:
        """Stop once the remaining images and `other_success_count` are too few to fail a check."""
        suite_runner = self._suite_runner
        sample_count = len(suite_runner.results.correct)
        while (
            self._pending_stages
            and len(self._indices)
            and exceeds_tolerance(len(self._indices) + other_success_count, sample_count)
        ):
            stage = self._pending_stages.pop(0)
            record = suite_runner.stage_runner.run(suite_runner.suite, stage, suite_runner.eps, self._indices)
            broken = find_broken(record)
            self.success_counts[stage.category] += int(broken.sum())
            self._indices = self._indices[~broken]


class MaskingMonitor:
    """Construct it before `suite_runner` runs, and query it after the margin attacks. Queries are collectives."""

    def __init__(self, suite_runner: SuiteRunner, diagnostics: GradientDiagnostics, counts: GradientCounts) -> None:
        self._suite_runner = suite_runner
        self._diagnostics = diagnostics
        self._counts = counts
        self._initially_robust = suite_runner.results.robust

    @cached_property
    def _larger_eps_checks(self) -> list[Check]:
        stage_runner = self._suite_runner.stage_runner
        results = self._suite_runner.results
        runner = stage_runner.runner
        data = stage_runner.data
        rows = data.compute_stratified_order(0)[:DIAGNOSTIC_SAMPLE_COUNT]
        batch = stage_runner.load_batch(rows)

        def find_robust(eps: float, active_mask: Tensor) -> Tensor:
            result = runner.run(Apgd(), batch, eps, active_mask=active_mask.to(runner.device), seed=stage_runner.seed)
            return active_mask & ~result.success.cpu()

        max_eps = runner.constraints.get_max_eps(data.shape)
        success = results.attack_index[rows] == 0
        return masking_checks.check_larger_eps(
            find_robust,
            results.correct[rows],
            success,
            self._suite_runner.eps,
            max_eps,
            has_mask=runner.constraints.mask is not None,
            has_target=stage_runner.target_index is not None,
        )

    @cached_property
    def _replay(self) -> _FullAttackReplay:
        stages = self._suite_runner.suite.stages
        margin_stage_count = sum(stage.category in _MARGIN_CATEGORIES for stage in stages)
        results = self._suite_runner.results
        is_replayed = self._initially_robust & ~results.robust & (results.attack_index < margin_stage_count)
        # APGD would break what a short attack with exact gradients broke.
        is_replayed &= ~results.untargeted_success
        return _FullAttackReplay(self._suite_runner, is_replayed.nonzero()[:, 0])

    def _count_successes(self) -> dict[StageCategory, int]:
        attack_indices = self._suite_runner.results.attack_index[self._initially_robust]
        counts = {
            stage.category: int((attack_indices == index).sum())
            for index, stage in enumerate(self._suite_runner.suite.stages)
        }
        self._replay.run_while_relevant(max(counts.get(category, 0) for category in _WEAK_CATEGORIES))
        return {category: count + self._replay.success_counts[category] for category, count in counts.items()}

    def _compute_checks(self, success_counts: dict[StageCategory, int]) -> list[Check]:
        results = self._suite_runner.results
        sample_count = len(results.correct)
        nonfinite_count = int(results.has_nonfinite_gradient.sum())
        return [
            *masking_checks.check_outputs(self._diagnostics, self._counts, nonfinite_count, sample_count),
            *masking_checks.check_attack_ranking(success_counts, sample_count),
            *self._larger_eps_checks,
        ]

    def run_checks(self) -> list[Check]:
        return get_distributed_context().run_on_primary(partial(self._compute_checks, self._count_successes()))

    def is_masked(self) -> bool:
        return not all(check.passed for check in self.run_checks())
