"""The options that all methods share."""

import copy
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastadv
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.config_parsing import coerce_options
from fastadv.methods import METHODS, Method
from fastadv.methods.normal import Normal
from fastadv.training.ema import ModelEma
from tests.helpers import TRACED, build_tiny_cnn, flatten_weights, make_engine, record_batches


@pytest.mark.parametrize("path", [EAGER_FP32, TRACED], ids=str)
def test_adamw_with_label_smoothing_matches_torch(path):
    eager, engine = (
        make_engine(
            Normal(label_smoothing=0.2),
            build_tiny_cnn(batch_norm=False),
            item,
            optimizer="adamw",
            weight_decay=0.1,
            lr=0.002,
        )
        for item in (EAGER_FP32, path)
    )
    model = copy.deepcopy(engine.module)
    batches = record_batches(eager)
    optimizer = torch.optim.AdamW(model.parameters(), 0.002, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.2)
    for _ in range(8):
        eager.step()
        engine.step()
        optimizer.zero_grad()
        cross_entropy(model(batches[-1].images), batches[-1].labels, label_smoothing=0.2).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(flatten_weights(engine.module), flatten_weights(model))


def test_traced_step_follows_the_eps_warmup():
    @dataclass(frozen=True, kw_only=True)
    class EpsRecorder(Method):
        def setup(self, example):
            return {"eps": torch.zeros(())}

        def step(self, context):
            context.state["eps"].copy_(context.threat.eps)

    engine = make_engine(EpsRecorder(), path=TRACED, eps_warmup=0.5)
    recorded_eps = [engine.step() or engine.state["eps"].item() for _ in range(8)]
    assert recorded_eps == pytest.approx([0, 0.025, 0.05, 0.075, 0.1, 0.1, 0.1, 0.1], abs=1e-4)


def test_ema_matches_torchs_averaged_model_once_the_window_is_reached():
    module = build_tiny_cnn()
    ema = ModelEma(module)
    oracle = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / 4), use_buffers=True)
    oracle.update_parameters(module)
    for step in range(100, 108):
        module(torch.rand(4, 3, 8, 8))
        nn.init.normal_(module[0].weight)
        ema.update(torch.tensor(step), torch.tensor(4.0))
        oracle.update_parameters(module)
    for name in ("0.weight", "1.running_mean", "1.running_var"):
        torch.testing.assert_close(ema.module.state_dict()[name], oracle.module.state_dict()[name])


def test_ema_discards_the_initial_weights_at_the_first_step():
    engine = make_engine(Normal(), path=TRACED, averaging=1.0)
    engine.step()
    torch.testing.assert_close(engine.eval_model.state_dict(), engine.module.state_dict())
    engine.step()
    assert not torch.allclose(engine.eval_model[1].running_mean, engine.module[1].running_mean)


def test_ema_weights_are_saved_and_tensorboard_is_written(small_npz):
    options = {"data": small_npz, "eps": 0.05, "epochs": 2, "device": "cpu"}
    reference = fastadv.train("normal", model=build_tiny_cnn(1, 14, 10), **options)
    run = fastadv.train(
        "normal", model=(model := build_tiny_cnn(1, 14, 10)), averaging=0.3, tensorboard=True, **options
    )
    saved, unaveraged = (load_file(item.path / "model.safetensors") for item in (run, reference))
    torch.testing.assert_close(model.state_dict(), saved)
    assert not torch.allclose(saved["0.weight"], unaveraged["0.weight"])
    assert (
        fastadv.evaluate(model, small_npz, eps=0, suite="quick").clean_accuracy == run.summary["clean_accuracy"] > 0.5
    )
    logged = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([record["loss"] for record in run.metrics])


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("option", ["label_smoothing", "dropout_p"])
def test_every_method_applies_label_smoothing_and_dropout(name, option):
    trainers = [make_engine(METHODS[name](**{option: value})) for value in (0.0, 0.3)]
    for engine in trainers:
        engine.step()
    assert not torch.equal(*(flatten_weights(engine.module) for engine in trainers))


def test_run_is_accepted_as_a_path(tmp_path):
    assert coerce_options({"teacher": fastadv.Run(tmp_path)}, METHODS["igam"]) == {"teacher": str(tmp_path)}


def test_dropout_without_decay_is_active_at_the_last_step():
    engine = make_engine(METHODS["sads"](dropout_p=0.4, dropout_fades=False))
    first = engine.prepare_step()
    engine.seek_to(7 / 8)
    assert engine.prepare_step() is first and engine.compute_schedules(torch.tensor(7))[2].item() == pytest.approx(0.4)
