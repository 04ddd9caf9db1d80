"""`--norm l1`, `--mask`, `--quantize` and a user's `--attack`, through `evaluate`."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastadv
from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.algorithms.square import Square
from fastadv.errors import InputError
from fastadv.evaluation import masking_monitor, suites
from fastadv.evaluation.api import open_task
from fastadv.evaluation.formatting import format_threat
from fastadv.evaluation.result import Evaluation
from fastadv.evaluation.saved_results import is_current, load_saved_evaluations, save_evaluation
from fastadv.run_directory import Run

ATTACK_SOURCE = """
import torch

class SignAttack:
    def __call__(self, model, images, labels, threat):
        images.requires_grad_()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        return {}
"""
VALID_OUTPUT = "threat.step(images.detach(), images.grad)"


@pytest.fixture
def problem():
    """A linear model, and 8-bit images that it classifies correctly. `mask.png` selects their top left 2x3 pixels."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    images = torch.randint(40, 215, (24, 1, 6, 6)) / 255
    with torch.no_grad():
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    write_mask("mask.png", columns=slice(0, 3))
    return model, (images, model(images).argmax(1))


@pytest.fixture
def short_attacks(monkeypatch):
    monkeypatch.setattr(suites, "Square", partial(Square, steps=10))
    monkeypatch.setattr(suites, "Apgd", partial(Apgd, steps=10))
    monkeypatch.setattr(masking_monitor, "Apgd", partial(Apgd, steps=10))


def write_mask(path, columns):
    pixels = np.zeros((6, 6), np.uint8)
    pixels[:2, columns] = 255
    Image.fromarray(pixels).save(path)


def write_attack(output=VALID_OUTPUT):
    Path("attacks").mkdir(exist_ok=True)
    Path("attacks/sign.py").write_text(ATTACK_SOURCE.format(output))
    return "attacks/sign.py:SignAttack"


@torch.no_grad()
def test_patch_evaluation_is_exact_and_sound(problem, short_attacks):
    model, (images, labels) = problem
    model[1].weight[:, :9] *= 0.2
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    labels.copy_(model(images).argmax(1))
    result = fastadv.evaluate(*problem, eps=1, mask="mask.png", suite="full", quantize=True, save_adversarial="out.npz")
    gradients = (model[1].weight[1 - labels] - model[1].weight[labels]).view_as(images)
    patched = images.clone()
    patched[..., :2, :3] = (gradients > 0)[..., :2, :3]
    expected_robust = model(patched).argmax(1) == labels
    assert 0 < expected_robust.sum() < len(labels)
    saved = np.load("out.npz")
    assert saved["robust"].tolist() == expected_robust.tolist()
    assert saved["x_test"].dtype == np.uint8
    saved_images = torch.from_numpy(saved["x_test"]).permute(0, 3, 1, 2) / 255
    assert torch.equal(saved_images[..., 2:, :], images[..., 2:, :])
    assert torch.equal(model(saved_images).argmax(1) == labels, expected_robust)
    assert result.verdict == "sound"
    assert format_threat(result) == "Linf eps 1, within a mask of 6 pixels, rounded to 8 bits"


def test_l1_evaluation_equals_optimal_single_step_and_is_sound(problem, short_attacks):
    result = fastadv.evaluate(*problem, eps=0.6, norm="l1", suite="full", limit=12)
    single_step = fastadv.evaluate(*problem, eps=0.6, norm="l1", attack="fgsm", limit=12)
    assert 0 < result.robust_accuracy == single_step.robust_accuracy < 1
    assert (result.verdict, format_threat(result)) == ("sound", "L1 eps 0.6")


def test_restricted_result_is_current_only_for_its_own_threat(problem):
    model, data = problem
    write_mask("other.png", columns=slice(3, 6))
    variants = [{}, {"mask": "mask.png"}, {"mask": "other.png"}, {"quantize": True}, {"norm": "l1"}]
    variants = [{"eps": 0.1, "attack": "fgsm"} | variant for variant in variants]
    results = [fastadv.evaluate(*problem, **options) for options in variants]
    results = [Evaluation.from_dict(json.loads(json.dumps(result.to_dict()))) for result in results]
    assert len({result.provenance["cache_key"]["settings"] for result in results}) == len(variants)
    for expected, options in zip(results, variants, strict=True):
        with open_task(None, data, model, None, options) as task:
            assert [result for result in results if is_current(result, task)] == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 1}, "would allow any image"),
        ({"eps": 8, "mask": "mask.png"}, "Did you mean 8/255"),
        ({"eps": 0.1, "mask": "mask.png", "suite": "autoattack"}, "autoattack does not support --mask"),
        ({"quantize": True, "attack": "deepfool"}, "deepfool does not support --quantize"),
        ({"mask": "mask.png", "attack": "cw"}, "cw does not support --mask"),
        ({"eps": 0.1, "attack": "missing.py:Attack"}, "Cannot load the attack missing.py:Attack: no such file"),
        ({"eps": 0.1, "attack": "torch:pi"}, "must define __call__"),
    ],
)
def test_unsupported_options_are_refused(problem, options, message):
    with pytest.raises(InputError, match=message):
        fastadv.evaluate(*problem, **options)


def test_quantize_refuses_images_off_the_8_bit_grid(problem):
    model, (images, labels) = problem
    with pytest.raises(InputError, match="--quantize needs 8-bit images"):
        fastadv.evaluate(model, (images + 0.001, labels), eps=0.1, quantize=True)


def test_training_refuses_l1():
    with pytest.raises(InputError, match="Choose from: linf, l2"):
        fastadv.train("pgd", data="mnist", norm="l1", eps=5)


def test_autoattack_receives_l1_and_batch_size(problem, monkeypatch):
    pyautoattack = pytest.importorskip("pyautoattack")
    calls = []

    def record_call(attack, images, labels, batch_size):
        calls.append((attack.norm, batch_size))
        return images, labels

    monkeypatch.setattr(pyautoattack.AutoAttack, "run_standard_evaluation", record_call)
    _, (images, _) = problem
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 4))
    fastadv.evaluate(model, (images, model(images).argmax(1)), eps=2, norm="l1", suite="autoattack", batch_size=5)
    assert calls == [("L1", 5)]


@pytest.mark.parametrize("options", [{"eps": 0.03}, {"eps": 1.0, "norm": "l1", "mask": "mask.png", "quantize": True}])
def test_user_attack_matches_its_built_in_equivalent(problem, options):
    expected = fastadv.evaluate(*problem, attack="fgsm", **options).robust_accuracy
    result = fastadv.evaluate(*problem, attack=write_attack(), **options)
    assert result.attacks == {"SignAttack": expected}
    assert 0 < expected < 1
    assert all(parameter.grad is None and parameter.requires_grad for parameter in problem[0].parameters())


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("images.detach().add_(0.11)", "violated the threat model: 24 of 24 images have an Linf distance above eps"),
        ("images + 0.01", "violated the threat model: .* changes outside the mask"),
        ("images - 1", r"violated the threat model: .* values outside \[0, 1\]"),
        ("images * torch.nan", "returned values that are not finite"),
        ("images[0]", "returned torch.float32 of shape"),
        ("images, labels", "returned a tuple"),
        ("1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_invalid_output_names_the_user_attack(problem, output, message):
    with pytest.raises(InputError, match=f"The attack SignAttack {message}"):
        fastadv.evaluate(*problem, attack=write_attack(output), eps=0.1, mask="mask.png")


def test_python_objects_serve_as_mask_and_attack(problem):
    class SignAttack:
        def __call__(self, model, images, labels, threat):
            loss = nn.functional.cross_entropy(model(images.requires_grad_()), labels)
            return threat.step(images, torch.autograd.grad(loss, images)[0])

    expected = fastadv.evaluate(*problem, attack="fgsm", eps=0.2, mask="mask.png")
    array = np.asarray(Image.open("mask.png")) > 0
    for attack, mask in ((SignAttack, array), (SignAttack(), torch.from_numpy(array))):
        result = fastadv.evaluate(*problem, attack=attack, eps=0.2, mask=mask)
        assert result.attacks == {"SignAttack": expected.robust_accuracy}
        assert result.restrictions == expected.restrictions


def test_user_attack_cannot_alter_the_verifying_model(problem):
    attack = write_attack("[parameter.zero_() for parameter in model.parameters()] and images")
    assert fastadv.evaluate(*problem, attack=attack, eps=0.1).robust_accuracy == 1


def test_user_attack_result_is_saved_but_never_reused(problem, tmp_path):
    attack = write_attack()
    results = [fastadv.evaluate(*problem, attack=attack, eps=0.1) for _ in range(2)]
    for result in results:
        save_evaluation(Run(tmp_path), result, attack)
    del sys.modules["fastadv_user_sign"]
    assert len(load_saved_evaluations(Run(tmp_path))) == 2
    assert "fastadv_user_sign" not in sys.modules
