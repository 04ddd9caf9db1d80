"""A user's callbacks, and a user's method class on the command line."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fastadv
from fastadv.cli import main
from fastadv.errors import InputError, Interrupted
from fastadv.methods import METHODS
from tests.helpers import build_small_cnn, call_after_step

METHOD_SOURCE = """
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import fastadv

Path("imported").touch()


@dataclass(frozen=True, kw_only=True)
class Scaled(fastadv.Method):
    scales: list[float] = field(default_factory=lambda: [1.0])
    size: Literal["auto"] | float = "auto"
    ceiling: float | None = 5.0

    def loss(self, model, batch, threat):
        size = threat.eps if self.size == "auto" else self.size * threat.eps
        gradient = model.input_gradient(batch.images, batch.labels)
        images = threat.step(batch.images, gradient, size)
        return sum(self.scales) * self.cross_entropy(model(images), batch.labels).clamp(0, self.ceiling)


class Undecorated(Scaled):
    size = 2.0


@dataclass(frozen=True, kw_only=True)
class Required(Scaled):
    weight: float
"""


@pytest.fixture(autouse=True)
def _write_method_file(_seed_and_isolate):
    Path("mine.py").write_text(METHOD_SOURCE)


def assert_same_weights(*runs):
    torch.testing.assert_close(*(load_file(f"{run}/last.safetensors") for run in runs), rtol=0, atol=0)


def test_callbacks_receive_each_line_and_cannot_change_the_run(small_npz, monkeypatch):
    def build_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Dropout(0.2), build_small_cnn())

    def modify_record_and_rng(record):
        record.clear()
        torch.rand(1)

    options = {"data": small_npz, "total_steps": 8, "device": "cpu"}
    fastadv.train("normal", model=build_model(), out="whole", **options)
    records = []
    callbacks = [modify_record_and_rng, records.append]
    with monkeypatch.context() as patch:
        call_after_step(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train("normal", model=build_model(), out="stopped", callbacks=callbacks, **options)
    assert len(records) == 3
    assert fastadv.resume("stopped", model=build_model(), callbacks=callbacks).metrics == records
    assert "probe" in records[-1]
    assert_same_weights("whole", "stopped")
    with pytest.raises(InputError, match="callbacks must be a list"):
        fastadv.train("normal", callbacks=print)


def test_method_file_trains_repeats_and_resumes_but_is_never_imported_by_the_run(small_npz, monkeypatch, capsys):
    flags = f"--data {small_npz} --model slim --total-steps 20 --device cpu --out whole"
    main(["train", "mine.py:Scaled", *f"{flags} --scales 1/2,0.25 --scales 1 --size 1/2 --ceiling none".split()])
    config = fastadv.Run.open("whole").config
    assert [config[name] for name in ("scales", "size", "ceiling")] == [[0.5, 0.25, 1.0], 0.5, "none"]
    with monkeypatch.context() as patch:
        call_after_step(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        assert main(["train", "mine.py:Scaled", "--config", "whole/config.toml", "--out", "stopped"]) == 130
    assert "fastadv resume stopped --method mine.py:Scaled" in capsys.readouterr().err

    Path("imported").unlink()
    for command in ("resume stopped", "train --config whole/config.toml"):
        assert main(command.split()) == 2
        assert "imports user code" in capsys.readouterr().err
    with pytest.raises(InputError, match="imports user code"):
        fastadv.train(config="whole/config.toml")
    fastadv.evaluate("whole", attack="fgsm", limit=8, device="cpu")
    assert not Path("imported").exists()

    Path("mine.py").rename("moved.py")
    main(["resume", "stopped", "--method", "moved.py:Scaled"])
    assert_same_weights("whole", "stopped")


def test_method_object_keeps_a_none_field_and_is_not_taken_for_a_built_in(small_npz):
    @dataclass(frozen=True, kw_only=True)
    class Normal(METHODS["normal"]):
        ceiling: float | None = 5.0

        def loss(self, model, batch, threat):
            ceilings.add(self.ceiling)
            return super().loss(model, batch, threat)

    ceilings = set()
    run = fastadv.train(Normal(ceiling=None), data=small_npz, model="slim", total_steps=2, device="cpu")
    assert ceilings == {None}
    with pytest.raises(InputError, match="passed as an object"):
        fastadv.train(config=run.config_path)


@pytest.mark.parametrize("command", ["bench --seconds 0.01", "profile --out out", "profile --estimate"])
def test_timing_commands_take_a_method_file(command, capsys, monkeypatch):
    monkeypatch.setattr("fastadv.benchmarking.profiler._TIMING_SECONDS", 0)
    name, *flags = f"{command} --data mnist --model mnist-d --batch-size 8 --no-compile --device cpu --json".split()
    assert main([name, "./mine.py:Scaled", *flags]) == 0
    document = json.loads(capsys.readouterr().out)
    (result,) = document.get("results") or document["estimates"]
    assert result["method"] == "./mine.py:Scaled" and document["complete"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py:Scaled", "The method file absent.py does not exist"),
        ("mine.py:Absent", "no attribute 'Absent'"),
        ("mine.py:Path", "not a subclass of fastadv.Method"),
        ("fastadv:Method", "must define loss"),
        ("mine.py:Undecorated", "needs @dataclass"),
        ("mine.py:Required", "needs --weight"),
        ("mine.py:Scaled --size large", "--size must be of type"),
        ("mine.py:Scaled --augment cutmix", "accepts_soft_labels"),
    ],
)
def test_invalid_method_is_refused(arguments, message, capsys):
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
