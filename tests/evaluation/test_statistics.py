import math

import pytest
from scipy.stats import hypergeom

from fastadv.evaluation.statistics import (
    TOLERATED_FRACTION,
    compute_audit_bound,
    compute_wilson_interval,
    exceeds_tolerance,
)


@pytest.mark.parametrize(
    ("success_count", "trial_count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_interval_matches_published_values(success_count, trial_count, expected):
    """Newcombe (1998), Statistics in Medicine 17, 857-872."""
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("trial_count", [1, 10, 64, 300])
def test_exceeds_tolerance_matches_binomial_tail(trial_count):
    probabilities = [
        math.comb(trial_count, count) * TOLERATED_FRACTION**count * (1 - TOLERATED_FRACTION) ** (trial_count - count)
        for count in range(trial_count + 1)
    ]
    for count in range(trial_count + 1):
        assert exceeds_tolerance(count, trial_count) == (sum(probabilities[count:]) < 0.01)


@pytest.mark.parametrize(("population_size", "sample_size"), [(0, 0), (5, 5), (20, 4), (870, 15), (9000, 48)])
def test_audit_bound_is_the_largest_count_that_scipy_does_not_reject(population_size, sample_size):
    bound = compute_audit_bound(population_size, sample_size)
    if population_size == sample_size:
        assert bound == 0
    else:
        at_bound, above_bound = hypergeom.pmf(0, population_size, [bound, bound + 1], sample_size)
        assert at_bound >= 0.05 > above_bound
