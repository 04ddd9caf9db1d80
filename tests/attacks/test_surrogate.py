"""Blocked gradients are restored or refused, and sound ones are left alone."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from bench.masking_defenses import DefendedModel
from fastadv.attacks.surrogate import build_surrogate
from fastadv.data.dataset import Batch
from fastadv.errors import InputError
from fastadv.models.factory import build_model
from tests.helpers import build_tiny_cnn, load_sample, make_random_dataset


class ZeroBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images):
        return images.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


def run_backbone_under(context):
    def run_model(model, images):
        with context():
            features = model[:-1](images)
        return model[-1](features.clone())

    return run_model


def round_trip_through_png(images):
    decoded = []
    for image in images.detach().numpy():
        file = io.BytesIO()
        Image.fromarray((255 * image.transpose(1, 2, 0)).round().astype(np.uint8).squeeze()).save(file, "png")
        decoded.append(torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1) / 255)
    return torch.stack(decoded)


BARRIERS = {
    "round": lambda model, x: model((x * 255).round() / 255),
    "round in place": lambda model, x: model(x.mul(255).round_().div_(255)),
    "floor division": lambda model, x: model(x * 255 // 1 / 255),
    "byte": lambda model, x: model((x * 255).byte() / 255),
    "integer operators": lambda model, x: model((x * 255).to(torch.int32).mul(2).div(2) / 255),
    "detach": lambda model, x: model(x.detach()),
    "data": lambda model, x: model(x.data),
    "no_grad": run_backbone_under(torch.no_grad),
    "inference_mode": run_backbone_under(torch.inference_mode),
    "numpy": lambda model, x: model(torch.from_numpy(x.detach().numpy().copy())),
    "png": lambda model, x: model(round_trip_through_png(x)),
    "partial": lambda model, x: 0.95 * model((x * 255).byte() / 255) + 0.05 * model(x),
}


def compute_input_gradient(model, batch):
    images = batch.images.clone().requires_grad_()
    return torch.autograd.grad(functional.cross_entropy(model(images), batch.labels), images)[0]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", BARRIERS)
def test_surrogate_has_gradient_of_undefended_model(name, training):
    network = build_tiny_cnn().eval()
    batch = make_random_dataset(6).to_batch()
    model = DefendedModel(network, BARRIERS[name])
    surrogate = build_surrogate(model, batch, training=training)
    assert torch.equal(surrogate(batch.images.clone().requires_grad_()), model(batch.images))
    actual, expected = (compute_input_gradient(module, batch) for module in (surrogate, network))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_threshold_has_identity_backward_pass():
    network = build_tiny_cnn().eval()
    batch = make_random_dataset(6).to_batch()
    surrogate = build_surrogate(DefendedModel(network, lambda model, x: model((x > 0.5).float())), batch)
    expected = compute_input_gradient(network, Batch((batch.images > 0.5).float(), batch.labels))
    torch.testing.assert_close(compute_input_gradient(surrogate, batch), expected)


def test_weights_under_no_grad_stay_frozen():
    network = build_tiny_cnn().eval()
    batch = make_random_dataset(6).to_batch()
    surrogate = build_surrogate(DefendedModel(network, BARRIERS["no_grad"]), batch, training=True)
    surrogate(batch.images.requires_grad_()).sum().backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is not None] == ["7.weight", "7.bias"]


@pytest.mark.parametrize(
    "defense",
    [
        lambda model, x: model(ZeroBackward.apply(x)),
        lambda model, x: model(ZeroBackward.apply(x)) + 0.05 * model(x),
        lambda model, x: model(torch.linspace(0, 1, 256)[(x * 255).long()]),
        lambda model, x: torch.from_numpy(model(x.detach()).detach().numpy()[:, ::-1].copy()),
    ],
    ids=["custom function", "partial", "lookup table", "numpy permutation"],
)
def test_unrestorable_gradient_is_refused(defense):
    with pytest.raises(InputError, match=r"finite differences.*--attack square"):
        build_surrogate(DefendedModel(build_tiny_cnn(), defense), make_random_dataset(16).to_batch())


def build_deep_mlp(gain):
    layers = [nn.Flatten(), nn.Linear(784, 48)]
    for _ in range(40):
        layers += [nn.ReLU(), nn.Linear(48, 48)]
        nn.init.normal_(layers[-1].weight, std=(gain / 48) ** 0.5)
    return nn.Sequential(*layers)


def build_constant_predictor():
    model = build_model("slim", (1, 28, 28), 10)
    nn.init.constant_(model[0].bias, -100)
    return model


def wrap_slim(defense):
    return DefendedModel(build_model("slim", (1, 28, 28), 10), defense)


SOUND_MODELS = {
    **{
        name: lambda name=name: build_model(name, (1, 28, 28), 10)
        for name in ("slim-contrast", "slim-foreground", "lenet-plus")
    },
    "vanishing gradient": lambda: build_deep_mlp(0.3),
    "deep": lambda: build_deep_mlp(2),
    "constant": build_constant_predictor,
    "mask": lambda: wrap_slim(lambda model, x: model((x - 0.3) * (x > 0.3))),
    "clamp": lambda: wrap_slim(lambda model, x: model(x.clamp(0.2, 0.8))),
    "straight-through": lambda: wrap_slim(lambda model, x: model(x + ((x * 255).round() / 255 - x).detach())),
    "half precision": lambda: wrap_slim(lambda model, x: model(x.bfloat16().float())),
}


@pytest.mark.parametrize("sample_count", [1, 16])
@pytest.mark.parametrize("name", SOUND_MODELS)
def test_sound_model_is_returned_unchanged(name, sample_count):
    model = SOUND_MODELS[name]()
    assert build_surrogate(model, load_sample().test[:sample_count].to_batch()) is model


@pytest.mark.parametrize("defense", [lambda model, x: 1e5 * model(x), lambda model, x: (1e5 * model(x)).softmax(1)])
def test_saturated_outputs_are_rescaled_except_in_training(defense):
    model = DefendedModel(build_tiny_cnn().eval(), defense)
    images = make_random_dataset(8).to_batch().images
    batch = Batch(images, model(images).argmax(1))
    assert not compute_input_gradient(model, batch).any()
    assert compute_input_gradient(build_surrogate(model, batch), batch).flatten(1).any(1).all()
    assert build_surrogate(model, batch, training=True) is model


def test_model_and_rng_state_are_unchanged():
    model = DefendedModel(build_tiny_cnn(), lambda model, x: model(x.detach() + 0.1 * torch.randn_like(x)))
    batch = make_random_dataset(4).to_batch()
    expected_state = copy.deepcopy(model.state_dict())
    expected_rng_state = torch.get_rng_state()
    assert build_surrogate(model, batch).diagnostics.is_stochastic
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
