import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch

import fastadv
from fastadv.training.auto_defaults import DatasetInfo, get_auto_defaults
from fastadv.training.presets import PRESETS
from fastadv.training.setup import prepare_job
from tests.helpers import build_tiny_cnn

GRAYSCALE = DatasetInfo((1, 28, 28), 60_000)


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 8, 8), 40), ((1, 12, 30), 700), ((3, 70, 40), 40), ((4, 16, 16), 40)]
)
def test_the_recipe_fits_any_data(shape, count):
    job = prepare_job("auto", None, (torch.rand(count, *shape), torch.arange(count) % 3), {"device": "cpu"})
    assert job.model(torch.rand(2, *shape)).shape == (2, 3)
    assert len(job.train_set) // job.config.batch_size * job.config.epochs >= 200


@pytest.mark.parametrize(
    ("preset", "threat", "model"),
    [
        ("mnist", {}, "slim-threshold"),
        ("mnist", {"eps": 0.4}, "slim-contrast"),
        ("mnist", {"norm": "l2", "eps": 0.3}, "slim"),
        ("fashion-mnist", {}, "slim-foreground"),
        ("fashion-mnist", {"eps": 0.2}, "slim"),
        ("fashion-mnist", {"norm": "l2", "eps": 0.1}, "slim"),
    ],
)
def test_an_input_curve_is_used_only_under_its_threat_model(preset, threat, model):
    data = torch.rand(40, 1, 28, 28), torch.arange(40) % 4
    job = prepare_job("auto", None, data, {"device": "cpu", "preset": preset} | threat)
    assert (job.config.model, job.model.normalises) == (model, model == "slim")


@pytest.mark.parametrize(
    ("length", "model", "batch"),
    [
        ({}, "slim-wide", 384),
        ({"budget": "10m"}, "slim-wide", 384),
        ({"total_steps": 2000}, "slim-wide", 384),
        ({"model": "compact"}, "compact", 128),
        *(
            (short, "slim", 128)
            for short in ({"budget": "50s"}, {"epochs": 3}, {"limit": 10_000}, {"total_steps": 500})
        ),
    ],
)
def test_only_a_long_run_gets_the_wide_network_and_large_batches(length, model, batch):
    values = get_auto_defaults(length, GRAYSCALE, None)
    assert (values["model"], values["batch_size"]) == (model, batch)


@pytest.mark.parametrize(
    ("length", "model"),
    [
        ({}, "deep-threshold"),
        ({"epochs": 40}, "deep-threshold"),
        ({"budget": "2m"}, "deep-threshold"),
        ({"budget": "1m"}, "slim-threshold"),
        ({"epochs": 2}, "slim-threshold"),
    ],
)
def test_mnist_gets_the_deep_network_from_three_epochs_of_work(length, model):
    assert get_auto_defaults(length, GRAYSCALE, PRESETS["mnist"])["model"] == model


@pytest.mark.parametrize(
    ("device_type", "length", "model", "steps"),
    [
        ("cpu", {"budget": "25m"}, "deep-threshold", None),
        ("cpu", {"budget": "27m"}, "wide-threshold", 4),
        ("cpu", {"model": "wide-threshold"}, "wide-threshold", 4),
        ("cpu", {"budget": "1h", "most_steps": 2}, "wide-threshold", None),
        ("cuda", {}, "deep-threshold", None),
        ("cuda", {"epochs": 12}, "wide-threshold", 4),
    ],
)
def test_mnist_gets_the_wide_network_and_its_attack_from_2e14_flops(device_type, length, model, steps):
    info = DatasetInfo((1, 28, 28), 60_000, device_type=device_type)
    defaults = get_auto_defaults(length, info, PRESETS["mnist"])
    assert (defaults["model"], defaults.get("steps")) == (model, steps)


def test_a_users_model_is_never_normalised():
    data = torch.rand(40, 3, 8, 8), torch.arange(40) % 4
    assert not prepare_job("auto", build_tiny_cnn(), data, {"device": "cpu"}).model.normalises


@pytest.mark.parametrize(
    ("device_type", "length", "model"),
    [
        ("cpu", {}, "slim-resnet"),
        ("cpu", {"budget": "15h"}, "slim-resnet"),
        ("cpu", {"budget": "20h"}, "preact-resnet18"),
        ("cuda", {"budget": "15s"}, "slim-resnet"),
        ("cuda", {"budget": "2m"}, "preact-resnet18"),
        ("cuda", {"epochs": 5}, "slim-resnet"),
        ("cuda", {}, "preact-resnet18"),
    ],
)
def test_network_follows_the_affordable_flops_on_any_device(device_type, length, model):
    info = DatasetInfo((3, 32, 32), 50_000, device_type=device_type)
    assert get_auto_defaults(length, info, PRESETS["cifar10"])["model"] == model


@pytest.mark.parametrize(
    ("overrides", "sample_count"), [({"extra_data": "a.npz"}, 60_000), ({"reuse_perturbation": False}, 60), ({}, 10**6)]
)
def test_a_run_that_cannot_store_perturbations_keeps_two_steps(overrides, sample_count):
    defaults = get_auto_defaults(overrides, DatasetInfo((1, 28, 28), sample_count), PRESETS["fashion-mnist"])
    assert defaults["model"].endswith("-foreground")
    assert not {"reuse_perturbation", "steps", "reach"} & defaults.keys()


def test_a_config_recorded_before_an_option_existed_repeats_its_run():
    data = torch.rand(40, 1, 12, 12), torch.arange(40) % 4
    options = {"preset": "fashion-mnist", "total_steps": 6, "device": "cpu"}
    first = fastadv.train("auto", data=data, out="first", reuse_perturbation=False, loss_exponent=0.0, **options)
    recorded = tomllib.loads(first.config_path.read_text())
    del recorded["reuse_perturbation"], recorded["loss_exponent"]
    Path("old.toml").write_text(tomli_w.dumps(recorded))
    second = fastadv.train(data=data, config="old.toml", out="second")
    assert second.config == first.config
    torch.testing.assert_close(second.load().state_dict(), first.load().state_dict(), rtol=0, atol=0)
