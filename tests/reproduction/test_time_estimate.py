import pytest

from fastadv.reproduction import time_estimate
from fastadv.reproduction.config import ReproductionConfig
from fastadv.reproduction.run_cache import RunCache
from fastadv.reproduction.runner import select_experiments

MODEL_A_FLOPS = 2 * (24**2 * 64 * 5**2 + 20**2 * 64 * 64 * 5**2 + 20**2 * 64 * 128 + 128 * 10)
MODEL_B_FLOPS = 2 * (21**2 * 64 * 8**2 + 16**2 * 64 * 128 * 6**2 + 12**2 * 128 * 128 * 5**2 + 12**2 * 128 * 10)
MODEL_D_FLOPS = 2 * (784 * 300 + 3 * 300 * 300 + 300 * 10)


def test_an_ensemble_counts_the_attacks_on_its_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(time_estimate, "_measure_flop_rate", lambda device_name, amp: 1.0)
    config = ReproductionConfig(out=str(tmp_path), only=("eat-d",))
    experiments = list(select_experiments(["table-1"], config).values())
    estimate = time_estimate.estimate_time(RunCache(config), experiments)

    source_flops = MODEL_A_FLOPS + MODEL_B_FLOPS + MODEL_D_FLOPS
    # An input gradient is two passes, on half of each batch, through one of four networks.
    ensemble_flops = 3 * MODEL_D_FLOPS + (source_flops + MODEL_D_FLOPS) / 4
    assert estimate.runs == 4
    assert estimate.training_seconds == pytest.approx(50 * 60_000 * (3 * source_flops + ensemble_flops))
