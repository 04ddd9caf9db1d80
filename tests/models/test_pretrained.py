"""Pretrained networks, with random weights in place of the hubs' downloads."""

from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from timm.models import _builder
from torchvision.transforms.functional import normalize

import fastadv
from fastadv.errors import InputError
from fastadv.models.factory import build_model
from fastadv.models.pretrained import get_pretrained_input
from fastadv.training.setup import prepare_job
from tests.helpers import make_random_dataset, write_image_folder


@pytest.fixture
def pretrained_state(monkeypatch):
    state = timm.create_model("resnet18").state_dict()
    monkeypatch.setattr(_builder, "load_state_dict_from_hf", lambda *_, **__: dict(state))
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: dict(state))
    return state


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "torchvision:resnet18"])
def test_pretrained_model_keeps_preprocessing_and_resets_head(pretrained_state, name):
    write_image_folder("data", {"a": 5, "b": 5}, side=100)
    model = prepare_job("sads", name, "data", {"pretrained": True, "device": "cpu"}).model
    assert (model.shape, model.preprocessing["mean"]) == ((3, 224, 224), [0.485, 0.456, 0.406])
    assert torch.equal(model.network.conv1.weight, pretrained_state["conv1.weight"])
    assert model.network.fc.out_features == 2
    assert not torch.equal(
        build_model(name, model.shape, 1000, pretrained=True).fc.weight, pretrained_state["fc.weight"]
    )


def test_fine_tuning_lr_scales_with_weight_magnitude(pretrained_state):
    def resolve_lr(weight_scale, **overrides):
        for weight in pretrained_state.values():
            weight.fill_(weight_scale)
        return prepare_job("sads", "timm:resnet18", make_random_dataset(20), {"pretrained": True} | overrides).config.lr

    assert (resolve_lr(0.25), resolve_lr(0.025), resolve_lr(0.25, lr=0.3)) == (0.01, 0.001, 0.3)


def test_model_upsamples_array_inputs(pretrained_state):
    model = prepare_job(
        "sads", "timm:resnet18", make_random_dataset(20, channels=1), {"pretrained": True, "device": "cpu"}
    ).model
    assert (model.shape, model.network_shape) == ((1, 8, 8), (3, 224, 224))
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 4)


@pytest.mark.parametrize(("name", "message"), [("resnet18", "goes with"), ("timm:nothing", "no pretrained weights")])
def test_pretrained_requires_hub_weights(name, message):
    with pytest.raises(InputError, match=message):
        fastadv.train("sads", model=name, pretrained=True)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["timm:test_vit", "timm:test_convnext"])
def test_vit_and_convnext_train_traced_and_reload(name, capsys):
    write_image_folder("data", {"a": 20, "b": 20}, side=32)
    run = fastadv.train("sads", model=name, data="data", epochs=4, batch_size=8, optimizer="adamw", device="cpu")
    assert run.summary["fast_path"] == "fp32, rewritten, traced"
    assert "Dropout goes after" in capsys.readouterr().err
    assert fastadv.load(run)(torch.rand(1, 3, 32, 32)).shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "model_class"),
    [("googlenet", torchvision.models.GoogLeNet), ("inception_v3", torchvision.models.Inception3)],
)
def test_inception_normalization_includes_transform_input(name, model_class):
    images = torch.rand(2, 3, 4, 4)
    transforms = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    normalized = normalize(images, transforms.mean, transforms.std)
    expected = model_class._transform_input(SimpleNamespace(transform_input=True), normalized)
    pretrained_input = get_pretrained_input(f"torchvision:{name}")
    torch.testing.assert_close(normalize(images, pretrained_input.mean, pretrained_input.std), expected)
