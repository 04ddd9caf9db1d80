"""Binomial confidence intervals and significance tests. scipy is imported lazily, since its import is slow."""

import bisect
import math
from statistics import NormalDist

TOLERATED_FRACTION = 0.03
"""Of the samples, per masking check. Square exceeds APGD by about this much on MNIST models without masking."""
_SIGNIFICANCE_LEVEL = 0.01
_AUDIT_SIGNIFICANCE_LEVEL = 0.05


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval."""
    z_squared = NormalDist().inv_cdf(0.975) ** 2
    denominator = trial_count + z_squared
    center = (success_count + z_squared / 2) / denominator
    radius = math.sqrt(z_squared * (success_count * (1 - success_count / trial_count) + z_squared / 4)) / denominator
    return max(0.0, center - radius), min(1.0, center + radius)


def compute_audit_bound(population_size: int, sample_size: int) -> int:
    """Return the 95% hypergeometric upper bound on a population's failures, if a random sample of it has none."""
    sample_choices = math.comb(population_size, sample_size)

    def is_rejected(failure_count: int) -> bool:
        return math.comb(population_size - failure_count, sample_size) / sample_choices < _AUDIT_SIGNIFICANCE_LEVEL

    return bisect.bisect_left(range(population_size + 1), True, key=is_rejected) - 1


def exceeds_tolerance(count: int, trial_count: int) -> bool:
    """Return whether a one-sided binomial test shows that the true fraction exceeds `TOLERATED_FRACTION`."""
    if count <= TOLERATED_FRACTION * trial_count:
        # The usual case, which needs no import.
        return False
    from scipy.stats import binomtest  # type: ignore[import-untyped, unused-ignore]

    return bool(binomtest(count, trial_count, TOLERATED_FRACTION, alternative="greater").pvalue < _SIGNIFICANCE_LEVEL)
