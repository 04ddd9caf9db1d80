"""One registry entry makes an attack available to the library and the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest

from fastadv.errors import InputError
from fastadv.evaluation.config import EvaluationConfig

# Runs in a subprocess, since the choices of --attack are read from the registry at import time.
NEW_ATTACK_SCRIPT = """
import json
from dataclasses import dataclass

import torch

from fastadv.attacks.base import Attack
from fastadv.attacks.functional import run_attack
from fastadv.attacks.registry import ATTACKS, AttackSpec


@dataclass(frozen=True, kw_only=True)
class Brighten(Attack):
    @property
    def name(self):
        return f"brighten-{self.steps}"

    def init_state(self, state, threat):
        return {"adversarial": state["clean"]}

    def step(self, model, state, threat):
        return {"adversarial": threat.step(state["clean"], torch.ones_like(state["clean"]))}


def build_brighten(eps, *, steps=3):
    return Brighten(steps=steps)


ATTACKS["brighten"] = AttackSpec(build_brighten, keep="last")

from fastadv.cli import main
from threshold_model import build_model

images = run_attack("brighten", build_model(), torch.full((1, 1, 4, 4), 0.5), torch.tensor([0]), eps=0.25, norm="linf")
print(json.dumps(images.unique().tolist()))
arguments = "eval --model threshold_model.py:build_model --data data.npz --eps 0.1 --attack brighten --json".split()
assert main(arguments) == 0
assert main([*arguments, "--restarts", "2"]) == 2
assert main([*arguments[:-1], "--steps", "7"]) == 0
"""
MODEL_SOURCE = """
import torch


def build_model(*args, **kwargs):
    # Predicts class 1 if the mean pixel exceeds 0.55.
    linear = torch.nn.Linear(16, 2)
    linear.weight.data = torch.stack([torch.zeros(16), torch.full((16,), 1 / 16)])
    linear.bias.data = torch.tensor([0.55, 0.0])
    return torch.nn.Sequential(torch.nn.Flatten(), linear)
"""


def test_registered_attack_runs_in_library_and_cli(tmp_path):
    (tmp_path / "threshold_model.py").write_text(MODEL_SOURCE)
    images = np.stack([np.full((4, 4), value, dtype=np.float32) for value in (0.2, 0.3, 0.5, 0.9)])
    np.savez("data.npz", x_test=images, y_test=[0, 0, 0, 1])
    process = subprocess.run([sys.executable, "-c", NEW_ATTACK_SCRIPT], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    pixel_line, remaining_output = process.stdout.split("\n", 1)
    assert json.loads(pixel_line) == [0.75]
    result, _ = json.JSONDecoder().raw_decode(remaining_output)
    assert result["attacks"] == {"brighten-3": 0.75}
    assert "--restarts requires --attack pgd" in process.stderr
    assert "brighten-7" in remaining_output


@pytest.mark.parametrize(
    ("option_name", "value", "expected_attacks"),
    [
        ("steps", 5, "ifgsm or mi-fgsm or pgd or apgd-ce or apgd-t or square or deepfool or cw"),
        ("step_size", 0.1, "ifgsm or mi-fgsm or pgd or cw"),
        ("restarts", 2, "pgd or apgd-ce or apgd-t or square"),
        ("loss", "margin", "pgd"),
        ("start_radius", 0.0, "pgd"),
    ],
)
def test_unsupported_option_error_lists_supporting_attacks(option_name, value, expected_attacks):
    with pytest.raises(InputError, match=rf"requires --attack {expected_attacks}\."):
        EvaluationConfig(attack="fgsm", **{option_name: value})
