"""The clock is simulated, so that nothing here depends on this machine's speed."""

import signal
import time

import pytest
import torch
from safetensors.torch import load_file

import fastadv
from fastadv.config_parsing import parse_duration
from fastadv.errors import InputError, Interrupted
from fastadv.training.engine import Engine
from tests.helpers import build_tiny_cnn, call_after_step


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1.5m", 90), ("1h30m", 5400), (" 2 H ", 7200)])
def test_durations_are_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["10", "0s", "-1m", "10ms", "1d", "", "m", "1e9s"])
def test_invalid_duration_is_refused(text):
    with pytest.raises(InputError, match="like 90s"):
        parse_duration(text)


@pytest.fixture
def clock(monkeypatch):
    """Only steps take time."""
    state = {"now": 0.0, "step_seconds": 1.0}
    step = Engine.step
    monkeypatch.setattr(time, "perf_counter", lambda: state["now"])
    monkeypatch.setattr(
        Engine, "step", lambda self: (step(self), state.update(now=state["now"] + state["step_seconds"]))
    )
    return state


@pytest.fixture
def train(small_npz):
    options = {"data": small_npz, "eps": 0.05, "batch_size": 16, "device": "cpu", "compile": False, "limit": 1400}
    return lambda **changes: fastadv.train("auto", model=build_tiny_cnn(1, 14, 10), **options | changes)


def load_last_weights(run):
    return load_file(run.path / "last.safetensors")


@pytest.mark.thorough
def test_time_limit_is_met_recorded_and_not_remeasured(clock, train, monkeypatch):
    uninterrupted_run = train(budget="1m", out="whole")
    assert 52 < uninterrupted_run.summary["train_seconds"] <= 60
    assert (
        uninterrupted_run.config["total_steps"] == uninterrupted_run.summary["steps"]
        and "epochs" not in uninterrupted_run.config
    )
    assert uninterrupted_run.metrics[-1]["lr"] < 0.05 * uninterrupted_run.config["lr"]

    with monkeypatch.context() as patch:
        call_after_step(patch, 20, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            train(budget="1m", out="stopped")
    clock["step_seconds"] = 5.0
    resumed = fastadv.resume("stopped", model=build_tiny_cnn(1, 14, 10))
    # This one takes no trial steps, so they must have left no trace on the others.
    repeated = fastadv.train(config="whole/config.toml", model=build_tiny_cnn(1, 14, 10), out="repeated")
    for run in (resumed, repeated):
        torch.testing.assert_close(load_last_weights(run), load_last_weights(uninterrupted_run), rtol=0, atol=0)

    shorter = fastadv.train(config="whole/config.toml", model=build_tiny_cnn(1, 14, 10), total_steps=3)
    assert shorter.summary["steps"] == 3 and "budget" not in shorter.config


def test_time_limit_shorter_than_setup_warns(clock, train, capsys):
    assert train(budget="2s").summary["steps"] == 10
    assert "try a longer --budget" in capsys.readouterr().err


@pytest.mark.parametrize("lengths", [{"epochs": 3, "budget": "1m"}, {"total_steps": 3, "budget": "1m"}])
def test_two_lengths_are_refused(train, lengths):
    with pytest.raises(InputError, match="Give one"):
        train(**lengths)
