"""The standard suite's schedule, on images with known margins and planted weaknesses."""

from types import SimpleNamespace

import pytest
import torch

from fastadv.evaluation.adaptive_search import compute_prefix_length, run_adaptive_search
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.sample_results import PerSampleResults
from fastadv.evaluation.suite_runner import SuiteRunner
from fastadv.evaluation.suites import select_suite

IMAGE_COUNT = 900
STREAK_LENGTH = 9
AUDIT_COUNT = 6


def run_planted_search(
    broken_by_stage, *, seed=0, margin_scale=1.0, gain_by_stage=None, class_count=1, is_masked=lambda results: False
):
    """Image 0 is the nearest to breaking. Return the results, the coverage and the images of each stage."""
    suite = select_suite(EvaluationConfig(), 0.1, "linf", 1, has_source=False)
    attacked = {stage.name: [] for stage in suite.stages}

    def run_stage(_suite, stage, _eps, indices, targets):
        attacked[stage.name] += indices.tolist()
        success = torch.isin(indices, torch.tensor(list(broken_by_stage.get(stage.name, [-1]))))
        if targets is not None:
            # Restarts can break only the last class, whose margin is the lowest.
            success &= targets == class_count
        gains = (gain_by_stage or {}).get(stage.name, torch.zeros(IMAGE_COUNT))
        margin = margin_scale * (gains[indices] - 1.0 - indices).clamp(max=0)
        class_offsets = margin_scale * IMAGE_COUNT * torch.arange(class_count)
        return {
            "success": success,
            "has_nonfinite_gradient": torch.zeros_like(success),
            "distance": success.float(),
            "prediction": success.long(),
            "margin": margin,
            "targets": torch.arange(1, class_count + 1).repeat(len(indices), 1),
            "margins": margin[:, None] - class_offsets,
        }

    correct = torch.ones(IMAGE_COUNT, dtype=torch.bool)
    results = PerSampleResults.from_clean(correct, torch.zeros(IMAGE_COUNT, dtype=torch.int64))
    suite_runner = SuiteRunner(SimpleNamespace(run=run_stage, seed=seed), suite, 0.1, results)
    return results, run_adaptive_search(suite_runner, lambda: is_masked(results)), attacked


def list_broken(results):
    return (~results.robust).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("pattern", "expected"), [("", 0), ("11", 2), ("11111", 3), ("10111111", 5), ("110101", 6)])
def test_prefix_ends_a_streak_after_the_last_broken_entry(pattern, expected):
    assert compute_prefix_length(torch.tensor([digit == "1" for digit in pattern], dtype=torch.bool), 3) == expected


def test_full_attacks_cover_one_streak_and_the_audit_if_all_hold():
    _, coverage, attacked = run_planted_search({})
    assert attacked["screen"] == list(range(IMAGE_COUNT))
    assert attacked["square"] == attacked["apgd-t"] == attacked["apgd-ce"]
    assert attacked["square"][:STREAK_LENGTH] == list(range(STREAK_LENGTH))
    assert len(set(attacked["square"])) == coverage.fully_attacked_count == STREAK_LENGTH + AUDIT_COUNT
    assert attacked["margin-restarts"].count(0) > attacked["margin-restarts"].count(STREAK_LENGTH) > 0


@pytest.mark.parametrize("stage_name", ["margin-restarts", "apgd-t", "square"])
@pytest.mark.parametrize("margin_scale", [1e-6, 1e6])
def test_each_success_extends_the_search_at_any_scale(stage_name, margin_scale):
    broken = list(range(STREAK_LENGTH - 1, 300, STREAK_LENGTH))
    results, _, attacked = run_planted_search({stage_name: broken}, margin_scale=margin_scale)
    assert list_broken(results) == broken
    assert len(attacked["square"]) == len(set(attacked["square"])) <= 1.5 * (broken[-1] + 1) + AUDIT_COUNT


@pytest.mark.parametrize("margin_scale", [1e-6, 1e6])
@pytest.mark.parametrize(("gain", "broken", "expected_count"), [(31, [], 46), (101, [], 50), (101, [0, 60], 100)])
def test_gain_extends_the_search_to_the_margins_in_reach_up_to_a_limit(margin_scale, gain, broken, expected_count):
    gain_by_stage = {"square": torch.full((IMAGE_COUNT,), float(gain))}
    results, coverage, attacked = run_planted_search(
        {"square": broken}, margin_scale=margin_scale, gain_by_stage=gain_by_stage
    )
    assert list_broken(results) == broken
    assert set(attacked["square"]) >= set(range(expected_count))
    assert coverage.fully_attacked_count == expected_count + AUDIT_COUNT


@pytest.mark.parametrize("seed", range(3))
def test_gain_that_restarts_reproduce_widens_only_the_restarts(seed):
    # Only the audit reaches the images whose margins the screen underestimates.
    gains = 101.0 * (torch.arange(IMAGE_COUNT) >= 200)
    gain_by_stage = {"margin-restarts": gains, "square": gains}
    results, coverage, _ = run_planted_search({"margin-restarts": [140]}, seed=seed, gain_by_stage=gain_by_stage)
    assert list_broken(results) == [140]
    assert coverage.fully_attacked_count == STREAK_LENGTH + AUDIT_COUNT


def test_widened_restarts_stop_after_2000_runs_without_a_success():
    # This gain brings all 6,300 pairs of the seven other classes within reach.
    gain_by_stage = {"margin-restarts": torch.full((IMAGE_COUNT,), float(IMAGE_COUNT))}
    _, _, attacked = run_planted_search({}, class_count=9, gain_by_stage=gain_by_stage)
    assert len(attacked["margin-restarts"]) == pytest.approx(4 * 2000, rel=0.05)


def test_restarts_reach_a_class_whose_margin_ranks_after_every_leading_class():
    results, _, _ = run_planted_search({"margin-restarts": [30]}, class_count=3)
    assert list_broken(results) == [30]


@pytest.mark.parametrize("seed", range(5))
def test_audit_finds_a_weakness_that_the_margins_hide(seed):
    broken = list(range(IMAGE_COUNT // 2, IMAGE_COUNT))
    results, coverage, _ = run_planted_search({"square": broken}, seed=seed)
    assert list_broken(results) == broken
    assert (coverage.fully_attacked_count, coverage.max_missed_count) == (IMAGE_COUNT, 0)


def test_masking_that_appears_during_the_search_widens_it_to_every_image():
    broken = [0, IMAGE_COUNT - 1]
    results, coverage, _ = run_planted_search({"square": broken}, is_masked=lambda results: not results.robust.all())
    assert list_broken(results) == broken
    assert coverage.fully_attacked_count == IMAGE_COUNT


def test_audit_bound_holds_in_95_percent_of_searches():
    # The worst case for the bound: slightly more hidden weak images than it allows.
    hidden_count = run_planted_search({})[1].max_missed_count + 1
    broken = range(IMAGE_COUNT - hidden_count, IMAGE_COUNT)
    violation_count = 0
    for seed in range(100):
        results, coverage, _ = run_planted_search({"square": broken}, seed=seed)
        violation_count += hidden_count - len(list_broken(results)) > coverage.max_missed_count
    # 11 is the 99.5th percentile of a binomial count with 100 trials at 5%.
    assert violation_count <= 11
