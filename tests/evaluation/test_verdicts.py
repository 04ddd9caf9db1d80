"""Models with injected gradient masking get the verdict `masked`, and other models get `sound`."""

import pytest
import torch

import fastadv
from bench.masking_defenses import MASKING_DEFENSES, DefendedModel
from fastadv import attacks
from fastadv.evaluation import masking_checks
from tests.helpers import SMALL_CNN

pytestmark = pytest.mark.thorough
EPS = 0.2
FAILED_CHECKS = {
    "input rounding": "Gradients match finite differences",
    "detached input": "Gradients match finite differences",
    "scaled logits": "Gradients are not zero",
    "softmax output": "Outputs are logits",
    "random noise": "Outputs are not random",
    "non-finite gradient": "Gradients are finite",
    "misleading gradient": "Gradients match finite differences",
}


@pytest.mark.parametrize("name", MASKING_DEFENSES)
def test_gradient_masking_is_circumvented_and_reported(plain_model, test_batch, name):
    undefended_accuracy = fastadv.evaluate(plain_model, test_batch, eps=EPS, attack="apgd-ce").robust_accuracy
    result = fastadv.evaluate(DefendedModel(plain_model, MASKING_DEFENSES[name]), test_batch, eps=EPS)
    assert result.clean_accuracy > 0.6 and result.robust_accuracy <= undefended_accuracy + 2 / 64 < 0.1
    assert result.verdict == "masked"
    assert any(check.name.startswith(FAILED_CHECKS[name]) and not check.passed for check in result.checks)


def test_catastrophically_overfitted_model_is_not_robust(get_trained_run, test_batch):
    model = fastadv.load(get_trained_run("fgsm"), model=SMALL_CNN, checkpoint="last")
    fgsm_accuracy = (model(attacks.fgsm(model, *test_batch, eps=0.3)).argmax(1) == test_batch.labels).float().mean()
    assert fgsm_accuracy > 0.3 and fastadv.evaluate(model, test_batch, eps=0.3).robust_accuracy <= 1 / 64


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.7)])
def test_unmasked_models_are_sound(plain_model, robust_model, test_batch, norm, eps):
    plain, robust = (fastadv.evaluate(model, test_batch, eps=eps, norm=norm) for model in (plain_model, robust_model))
    assert (plain.verdict, robust.verdict) == ("sound", "sound")
    assert robust.robust_accuracy > plain.robust_accuracy + 0.1


def test_standard_is_no_weaker_than_autoattack(robust_model, test_batch):
    standard, reference = (
        fastadv.evaluate(robust_model, test_batch, eps=0.1, suite=name, limit=32) for name in ("standard", "autoattack")
    )
    assert 0 < standard.robust_accuracy <= reference.robust_accuracy < reference.clean_accuracy


def list_failed_checks(checks):
    return [check.name for check in checks if not check.passed]


class InactiveUnitModel(torch.nn.Module):
    """Brightening an image activates a unit that changes the class. Until then, the gradient points the other way."""

    def forward(self, images):
        offset = images.flatten(1).mean(1) - 0.5
        units = torch.stack([offset - 0.05, torch.ones_like(offset)], dim=1).relu()
        return torch.stack([2 * units[:, 1], 100 * units[:, 0] - offset], dim=1)


@pytest.mark.parametrize("suite", ["standard", "full"])
def test_weakness_that_apgd_misses_gives_the_same_verdict_in_both_suites(suite):
    data = (torch.full((16, 1, 8, 8), 0.5), torch.zeros(16, dtype=torch.int64))
    result = fastadv.evaluate(InactiveUnitModel(), data, eps=0.1, suite=suite)
    assert (result.clean_accuracy, result.robust_accuracy, result.verdict) == (1, 0, "masked")
    assert "White-box attacks beat black-box, gradient-free ones" in list_failed_checks(result.checks)
    assert result.attacks["apgd-t"] == (suite == "full")


def test_each_masking_check_can_fail():
    assert list_failed_checks(masking_checks.check_attack_ranking({"single-step": 60, "gradient-free": 35}, 1000)) == [
        "Iterative attacks beat one step"
    ]
    counts = {"single-step": 0, "transfer": 60, "gradient-free": 0}
    assert list_failed_checks(masking_checks.check_attack_ranking(counts, 1000)) == [
        "White-box attacks beat black-box ones"
    ]
    all_true = torch.ones(100, dtype=torch.bool)
    for robust_eps, name in (
        (1.0, "An unbounded attack always succeeds"),
        (0.2, "A larger budget does not help the model"),
    ):
        checks = masking_checks.check_larger_eps(
            lambda eps, active_mask, robust_eps=robust_eps: active_mask & (eps == robust_eps),
            all_true,
            all_true,
            0.1,
            1.0,
        )
        assert list_failed_checks(checks) == [name]
