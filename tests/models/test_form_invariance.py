"""Wrapping a model in any supported form leaves its figures unchanged through the library's entry points."""

import copy
import functools
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fastadv
from tests.helpers import build_tiny_cnn
from tests.models.model_forms import CLASS_COUNT, FORMS, SHAPE, build_network, make_form

EPS = 0.025
TRAINING_METHODS = {
    "sads": {},
    "pgd": {"steps": 2, "averaging": 0.5},
    "trades": {"steps": 2},
    "grad-align": {},
}


@functools.cache
def make_data():
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randn(CLASS_COUNT, *SHAPE, generator=generator).sign()
    labels = torch.arange(193) % CLASS_COUNT
    images = (0.5 + 0.08 * patterns[labels] + 0.1 * torch.randn(len(labels), *SHAPE, generator=generator)).clamp(0, 1)
    # At a batch size of 32, the last test batch has one image.
    return {"train": (images[:160], labels[:160]), "test": (images[160:], labels[160:])}


@functools.cache
def build_trained_network():
    torch.manual_seed(0)
    network = build_network()
    images, labels = make_data()["train"]
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(25):
        cross_entropy(network(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network.eval()


def evaluate_model(model, **options):
    result = fastadv.evaluate(model, make_data()["test"], eps=EPS, attack="pgd", batch_size=32, device="cpu", **options)
    return result.clean_accuracy, result.robust_accuracy


def train_model(model, method, output_directory, **overrides):
    options = {"eps": EPS, "total_steps": 4, "batch_size": 16, "lr": 0.01, "probes": 1, "device": "cpu"}
    options |= TRAINING_METHODS[method] | overrides
    return fastadv.train(method, model=model, data=make_data(), out=output_directory, **options)


@functools.cache
def evaluate_reference():
    return evaluate_model(build_trained_network())


def flatten_saved_weights(run, model):
    """Sorted, since a form may rename or reorder the parameters."""
    weights = fastadv.load(run, model=model, checkpoint="last").parameters()
    return torch.cat([weight.detach().float().flatten() for weight in weights]).sort().values


@pytest.mark.parametrize("form", FORMS)
def test_form_preserves_evaluation(form):
    clean_accuracy, robust_accuracy = evaluate_reference()
    assert 0.1 < robust_accuracy < clean_accuracy - 0.1
    assert evaluate_model(make_form(form, build_trained_network())) == (clean_accuracy, robust_accuracy)


@pytest.mark.parametrize("form", FORMS)
def test_form_preserves_attack(form):
    attack = random.Random(form).choice([fastadv.attacks.pgd, fastadv.attacks.mi_fgsm, fastadv.attacks.square])
    results = []
    for model in (make_form(form, build_trained_network()), build_trained_network()):
        torch.manual_seed(0)
        results.append(attack(model, *make_data()["test"], eps=EPS, steps=5))
    torch.testing.assert_close(*results)


@pytest.fixture(scope="module")
def get_reference_run(tmp_path_factory):
    @functools.cache
    def train_reference(method):
        return train_model(copy.deepcopy(build_trained_network()), method, tmp_path_factory.mktemp(method))

    return train_reference


@pytest.mark.parametrize("form", FORMS)
def test_form_preserves_training(form, get_reference_run):
    # Editing `.data` hides a factor from autograd, which the sign of a gradient ignores and a penalty on it does not.
    methods = [name for name in TRAINING_METHODS if (form, name) != ("in-place input data", "grad-align")]
    method = random.Random(form).choice(methods)
    network = build_trained_network()
    expected = get_reference_run(method)
    actual = train_model(make_form(form, network), method, "form")
    for key in ("status", "clean_accuracy", "robust_accuracy"):
        assert actual.summary[key] == expected.summary[key]
    torch.testing.assert_close(
        flatten_saved_weights(actual, make_form(form, network)), flatten_saved_weights(expected, copy.deepcopy(network))
    )


def test_training_keeps_frozen_layers_and_eval_mode_statistics():
    model = build_tiny_cnn(channels=1)
    model[:2].requires_grad_(False).eval()
    frozen_state = copy.deepcopy(model[:2].state_dict())
    head_weight = model[-1].weight.clone()
    train_model(model, "pgd", "run")
    torch.testing.assert_close(model[:2].state_dict(), frozen_state, rtol=0, atol=0)
    assert not torch.equal(model[-1].weight, head_weight)


def test_evaluation_and_attack_restore_caller_state():
    run = train_model(make_form("stateful", build_trained_network()), "sads", "run")
    model = make_form("stateful", build_network())
    expected = copy.deepcopy(model.state_dict())
    fastadv.evaluate(run, make_data()["test"], model=model, attack="fgsm", device="cpu")
    fastadv.attacks.fgsm(model, *make_data()["test"], eps=EPS)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert model.call_count == 0


@pytest.mark.parametrize("entry_point", ["train", "evaluate", "attack"])
def test_entry_point_rejects_batch_dependent_model(entry_point):
    model = nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), build_network())
    call_entry_point = {
        "train": lambda: train_model(model, "sads", "run"),
        "evaluate": lambda: evaluate_model(model),
        "attack": lambda: fastadv.attacks.pgd(model, *make_data()["test"], eps=EPS),
    }[entry_point]
    with pytest.raises(fastadv.InputError, match="depends on the other images in its batch"):
        call_entry_point()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_give_figures_of_fp32_copy(dtype):
    half_network = copy.deepcopy(build_trained_network()).to(dtype)
    fp32_network = copy.deepcopy(half_network).float()
    # Half-precision activations can move one of the 33 test images across the decision boundary.
    assert evaluate_model(half_network) == pytest.approx(evaluate_model(fp32_network), abs=1.5 / 33)
    train_model(half_network, "sads", "half")
    train_model(fp32_network, "sads", "fp32")
    torch.testing.assert_close(half_network.state_dict(), fp32_network.state_dict())


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_single_output_gives_closed_form_robust_accuracy(activation):
    images, _ = make_data()["test"]
    images = images.clamp(EPS, 1 - EPS)
    linear = nn.Linear(64, 1)
    nn.init.constant_(linear.bias, -linear.weight.sum().item() / 2)
    logits = linear(images.flatten(1)).detach()[:, 0]
    expected = (logits.abs() > EPS * linear.weight.abs().sum()).double().mean().item()
    model = nn.Sequential(nn.Flatten(), linear, activation)
    result = fastadv.evaluate(model, (images, (logits > 0).long()), eps=EPS, attack="pgd", device="cpu")
    assert 0 < expected < 1
    assert (result.clean_accuracy, result.robust_accuracy) == (1, pytest.approx(expected))


def test_weights_file_gives_figures_of_its_run():
    run = train_model(copy.deepcopy(build_trained_network()), "sads", "run", mean=[0.4], std=[0.5])
    expected = evaluate_model(fastadv.load(run, model=build_network()))
    weights_path = run.path / "model.safetensors"
    unnormalized = build_network()
    unnormalized.load_state_dict(safetensors.torch.load_file(weights_path))
    assert evaluate_model(unnormalized) != expected
    assert evaluate_model(build_network(), weights=str(weights_path)) == expected
