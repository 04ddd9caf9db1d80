"""`build_loss`, against the training engine and against plain PyTorch."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import fastadv
from fastadv import InputError
from fastadv.methods import METHODS
from tests.helpers import (
    build_tiny_cnn,
    flatten_weights,
    launch_torchrun,
    make_engine,
    make_random_dataset,
    record_batches,
)

EPS = 0.1
REFUSED_METHODS = ["auto", "awp", "denoise", "fgsm-pgi", "free", "igam", "jarn", "lat", "teacher-guided"]
TRACED_METHODS = ["sads", "trades", "gat"]


@pytest.fixture
def batch():
    return make_random_dataset(12).to_batch()


def compute_fgsm_loss(model, images, labels):
    """`build_loss(model, "pgd", ...)` has a random start, so the reference is FGSM on the whole batch."""
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(copy.deepcopy(model).eval()(images), labels), images)
    return cross_entropy(model((images.detach() + EPS * gradient.sign()).clamp(0, 1)), labels)


def build_fgsm_loss(model, **options):
    return fastadv.build_loss(model, "fgsm", eps=EPS, adversarial_share=1, **options)


def assert_gradients_match(model, reference):
    actual, expected = ([weight.grad for weight in module.parameters()] for module in (model, reference))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in REFUSED_METHODS])
def test_updates_equal_those_of_engine(name, capsys):
    options = {"steps": 2} if "steps" in METHODS[name].__dataclass_fields__ else {}
    engine = make_engine(METHODS[name](**options), epochs=1, momentum=0.0, weight_decay=0.0, seed=7)
    batches = record_batches(engine)
    model = build_tiny_cnn()
    initial_weights = flatten_weights(model)
    compute_loss = fastadv.build_loss(
        model,
        name,
        eps=EPS,
        total_steps=4,
        seed=7,
        sources=[frozen.module for frozen in engine.frozen_models],
        trace=name in TRACED_METHODS,
        **options,
    )
    for step in range(4):
        engine.step()
        loss = compute_loss(*batches[-1])
        assert loss.item() == pytest.approx(engine.pop_mean_loss(), rel=2e-3)
        optimizer = torch.optim.SGD(model.parameters(), engine.compute_schedules(torch.tensor(step)).lr.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    expected_change = flatten_weights(engine.module) - initial_weights
    assert (flatten_weights(model) - initial_weights - expected_change).norm() < 0.01 * expected_change.norm()
    torch.testing.assert_close(list(model.buffers()), list(engine.module.buffers()), atol=1e-3, rtol=1e-3)
    assert "Running without" not in capsys.readouterr().err


@pytest.mark.parametrize("name", REFUSED_METHODS)
def test_other_methods_are_refused_with_reason(name):
    with pytest.raises(InputError, match=r"not one update on a loss: it \w+"):
        fastadv.build_loss(build_tiny_cnn(), name, eps=EPS, total_steps=4)


def test_user_method_with_two_updates_is_refused(batch):
    @dataclass(frozen=True, kw_only=True)
    class TwoUpdates(fastadv.Method):
        def step(self, context):
            for _ in range(2):
                context.update(self.cross_entropy(context.model(context.batch.images), context.batch.labels))

    with pytest.raises(InputError, match="makes 2 updates"):
        fastadv.build_loss(build_tiny_cnn(), TwoUpdates(), eps=EPS, total_steps=4, trace=False)(*batch)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sads", {}, "requires total_steps"),
        ("gairat", {}, "requires total_steps"),
        ("pgd", {"eps_warmup": 0.5}, "requires total_steps"),
        ("sads", {"total_steps": 0}, "total_steps is 0"),
        ("ensemble", {"total_steps": 4}, "requires sources"),
        ("pgd", {"beta": 1}, "beta"),
        ("pgd", {"norm": "l1"}, "Unknown norm"),
    ],
)
def test_invalid_options_raise_when_built(name, options, message):
    with pytest.raises(InputError, match=message):
        fastadv.build_loss(build_tiny_cnn(), name, eps=EPS, **options)


def test_losses_can_be_scaled_and_summed_before_one_backward_pass(device):
    model = build_tiny_cnn().to(device)
    model[5].requires_grad_(False)
    model.register_parameter("unused", nn.Parameter(torch.ones(1, device=device)))
    reference = copy.deepcopy(model)
    compute_loss = build_fgsm_loss(model)
    images, labels = make_random_dataset(20).to_batch(device)
    soft_labels = 0.7 * one_hot(labels, 4) + 0.3 / 4
    batches = list(zip(images.split(8), soft_labels.split(8), strict=True))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        sum(index * compute_loss(*batch) for index, batch in enumerate(batches, 2)).backward()
        sum(index * compute_fgsm_loss(reference, *batch) for index, batch in enumerate(batches, 2)).backward()
    assert_gradients_match(model, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_layers_frozen_after_tracing_stay_frozen(batch):
    model = build_tiny_cnn()
    compute_loss = build_fgsm_loss(model)
    compute_loss(*batch)
    model[1].eval().requires_grad_(False)
    reference = copy.deepcopy(model)
    for _ in range(2):
        compute_loss(*batch).backward()
        compute_fgsm_loss(reference, *batch).backward()
    assert_gradients_match(model, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert model.training and not model[1].training


def test_gradient_hook_runs_once(batch):
    model = build_tiny_cnn()
    reference = copy.deepcopy(model)
    for module in (model, reference):
        module[0].weight.register_hook(lambda gradient: 3 * gradient)
    build_fgsm_loss(model)(*batch).backward()
    compute_fgsm_loss(reference, *batch).backward()
    assert_gradients_match(model, reference)


def test_validation_call_has_no_side_effects():
    model = build_tiny_cnn().eval()
    expected = compute_fgsm_loss(model, *make_random_dataset(12).to_batch())
    compute_loss = fastadv.build_loss(model, "sads", eps=EPS, total_steps=4)
    with torch.inference_mode():
        loss = compute_loss(*make_random_dataset(12).to_batch())
    assert loss.item() == pytest.approx(expected.item()) and not loss.requires_grad
    assert compute_loss.state_dict() == {"step": 0, "call_count": 0}
    assert model[1].num_batches_tracked == 0 and not model.training


def test_dropout_schedule_resumes(batch):
    model = build_tiny_cnn(batch_norm=False)
    options = {"eps": EPS, "total_steps": 6, "seed": 1, "trace": False}
    compute_loss = fastadv.build_loss(model, "sads", **options)
    compute_loss(*batch)
    resumed = fastadv.build_loss(model, "sads", **options)
    resumed.load_state_dict(compute_loss.state_dict())
    losses = [compute_loss(*batch).item() for _ in range(3)]
    assert [resumed(*batch).item() for _ in range(3)] == losses
    loss_without_dropout = pytest.approx(compute_fgsm_loss(model, *batch).item())
    assert [loss == loss_without_dropout for loss in losses] == [False, False, True]
    assert resumed(*batch, step=0).item() != loss_without_dropout


def test_autocast_selects_precision(batch):
    model = build_tiny_cnn()
    compute_loss = fastadv.build_loss(model, "normal", eps=EPS)
    expected = compute_loss(*batch).item()
    with torch.autocast("cpu"):
        loss = compute_loss(*batch)
    loss.backward()
    assert 0 < abs(loss.item() - expected) < 0.02
    assert model[0].weight.grad.dtype == torch.float32


def test_unsupported_inputs_are_refused(batch):
    compute_loss = fastadv.build_loss(build_tiny_cnn(), "friendly", eps=EPS, total_steps=4)
    with pytest.raises(InputError, match="needs class indices"):
        compute_loss(batch.images, torch.full((12, 4), 0.25))
    with pytest.raises(InputError, match="grad_fn"):
        compute_loss(batch.images * torch.ones((), requires_grad=True), batch.labels)


@pytest.mark.compiles
def test_ddp_averages_gradients_over_ranks():
    process = launch_torchrun("tests.training.ddp_loop")
    output, _ = process.communicate()
    assert process.returncode == 0 and output.count(b"gradients match") == 2
