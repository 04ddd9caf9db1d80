"""Half precision and TF32 never weaken an attack."""

import pytest
import torch
from torch import nn

import fastadv
from fastadv import attacks
from fastadv.attacks.algorithms.pgd import Pgd
from fastadv.attacks.restarts import run_with_fp32_stage
from fastadv.attacks.runner import AttackRunner
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.data.dataset import Batch
from tests.helpers import CPU


class ReducedPrecisionMaskedModel(nn.Module):
    """Predicts class 1 if the mean pixel exceeds 0.55.

    In reduced precision, that logit peaks at a mean of 0.53. It equals fp32 near the inputs, so parity checks pass.
    """

    def forward(self, images):
        mean = images.mean((1, 2, 3))
        if torch.is_autocast_enabled("cpu") or torch.backends.cudnn.conv.fp32_precision == "tf32":
            mean = torch.minimum(mean, 1.06 - mean)
        return torch.stack([torch.zeros_like(mean), mean - 0.55], 1)


@pytest.fixture
def batch():
    return Batch(torch.full((40, 1, 16, 16), 0.5), torch.zeros(40, dtype=torch.int64))


@pytest.fixture
def _force_bf16(monkeypatch):
    monkeypatch.setattr("fastadv.evaluation.runner_factory.select_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr("fastadv.attacks.functional.get_amp_dtype", lambda *_: torch.bfloat16)


@pytest.mark.usefixtures("_force_bf16")
def test_standard_suite_has_an_fp32_stage(batch):
    result = fastadv.evaluate(ReducedPrecisionMaskedModel(), batch, eps=0.1, classes="0,1", amp=True, device="cpu")
    assert result.provenance["fast_path"].startswith("bf16")
    assert result.attacks["apgd-t"] == 1
    assert result.attacks["apgd-fp32"] == result.robust_accuracy == 0


@pytest.mark.usefixtures("_force_bf16")
@pytest.mark.parametrize("options", [{"suite": "quick"}, {"suite": "paper"}, {"attack": "pgd"}], ids=str)
def test_every_other_evaluation_ends_in_fp32(batch, options):
    model = ReducedPrecisionMaskedModel()
    result = fastadv.evaluate(model, batch, eps=0.1, classes="0,1", amp=True, device="cpu", **options)
    assert result.provenance["fast_path"].startswith("bf16")
    assert set(result.attacks.values()) == {0}


@pytest.mark.usefixtures("_force_bf16")
@pytest.mark.parametrize("attack", [attacks.pgd, attacks.ifgsm, attacks.apgd_ce])
def test_attack_function_ends_in_fp32(batch, attack):
    assert attack(ReducedPrecisionMaskedModel(), *batch, eps=0.1, amp=True).mean((1, 2, 3)).min() > 0.55


def test_fp32_stage_covers_only_the_nearest_samples_if_it_makes_no_difference(batch):
    runner = AttackRunner(ReducedPrecisionMaskedModel(), ExecutionConfig(torch.bfloat16), "linf", CPU)
    assert run_with_fp32_stage(runner, Pgd(steps=10), batch, 0.01).robust.all()
    assert sum(runner.program_cache.sample_iteration_counts.values()) == 10 * (40 + 16)


def test_search_ignores_the_default_tf32_setting(batch):
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    model = ReducedPrecisionMaskedModel()
    assert fastadv.evaluate(model, batch, eps=0.1, classes="0,1", attack="pgd", device="cpu").robust_accuracy == 0
    assert attacks.pgd(model, *batch, eps=0.1).mean((1, 2, 3)).min() > 0.55
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
