"""Each method's update against the same mathematics written out with stock PyTorch."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.methods import Method, find_method
from fastadv.methods.fgsm import Fgsm
from fastadv.methods.normal import Normal
from fastadv.methods.pgd import PgdTraining
from fastadv.methods.sads import Sads
from fastadv.runtime import classifier
from tests.helpers import TRACED, build_tiny_cnn, flatten_weights, make_engine, make_random_dataset, record_batches


def run_fgsm(forward, images, labels, eps):
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(forward(images), labels), images)
    return (images + eps * gradient.sign()).clamp(0, 1).detach()


def test_sads_is_algorithm_1(monkeypatch):
    draws = []
    draw = classifier.dropout_masks

    def record_masks(probability, *rest):
        draws.append((probability.item(), draw(probability, *rest)))
        return draws[-1][1]

    monkeypatch.setattr(classifier, "dropout_masks", record_masks)
    engine = make_engine(Sads(dropout_p=0.8, dropout_ratio=0.5), build_tiny_cnn(batch_norm=False))
    model = copy.deepcopy(engine.module)
    batches = record_batches(engine)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.2)

    def forward(images, masks):
        return model[7](model[3:7](model[:3](images) * masks[:, :6, None, None]) * masks[:, 6:])

    for iteration in range(8):
        draws.clear()
        engine.step()
        probability = max(0, 0.8 * (1 - iteration / (0.5 * 8)))
        attack_masks, update_masks = [masks for _, masks in draws] or torch.ones(2, 16, 22)
        assert [item for item, _ in draws] == pytest.approx([probability] * 2 if probability else [], abs=1e-3)
        assert not probability or not torch.equal(attack_masks, update_masks)
        images, labels = batches[-1]
        adversarial = run_fgsm(lambda x, masks=attack_masks: forward(x, masks), images, labels, 0.1)
        optimizer.zero_grad()
        cross_entropy(forward(adversarial, update_masks), labels).backward()
        optimizer.step()
        schedule.step()
        torch.testing.assert_close(flatten_weights(engine.module), flatten_weights(model))


def run_first_step(method, model, data=None, **settings):
    engine = make_engine(method, copy.deepcopy(model), data=data, **settings)
    batches = record_batches(engine)
    engine.step()
    return engine.pop_mean_loss(), *batches[0]


def test_normal_trains_on_clean_images():
    loss, images, labels = run_first_step(Normal(), model := build_tiny_cnn())
    assert loss == pytest.approx(cross_entropy(model(images), labels).item(), rel=1e-5)


def test_fgsm_replaces_half_of_the_batch_in_eval_mode():
    loss, images, labels = run_first_step(Fgsm(), model := build_tiny_cnn())
    mixed = images.clone()
    mixed[::2] = run_fgsm(model.eval(), images[::2], labels[::2], 0.1)
    assert loss == pytest.approx(cross_entropy(model.train()(mixed), labels).item(), rel=1e-5)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_pgd_reaches_a_linear_models_worst_case(norm):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    data = make_random_dataset(16, side=2, classes=2)
    data.images.clamp_(64, 192)
    loss, images, labels = run_first_step(PgdTraining(steps=20, step_size=0.05), model, data, norm=norm)
    weight = model[1].weight[1] - model[1].weight[0]
    margin = (model(images) @ torch.tensor([-1.0, 1.0])) * (2 * labels - 1) - 0.1 * weight.norm(
        1 if norm == "linf" else 2
    )
    assert loss == pytest.approx(nn.functional.softplus(-margin).mean().item(), rel=1e-4)


def test_paper_aliases_resolve():
    assert [find_method(name)[0] for name in ("nt", "FAT", "eat", "pat")] == ["normal", "fgsm", "ensemble", "pgd"]


@dataclass(frozen=True, kw_only=True)
class StatefulMethod(Method):
    """Updates inside a loop, keeps a perturbation between batches, trains a second network and changes phase."""

    def setup(self, example):
        torch.manual_seed(1)
        return {"change": torch.zeros_like(example.images), "critic": nn.Linear(4, 1)}

    def phase(self, progress, state):
        return progress >= 0.5

    def step(self, context):
        images, labels = context.batch

        def replay(change):
            gradient = context.model.input_gradient(images + change, labels)
            context.update(cross_entropy(context.model(images + change), labels))
            return (change + gradient,)

        context.state["change"].copy_(context.model.repeat(3, replay, context.state["change"])[0])
        if context.phase:
            context.update(context.state["critic"](context.model.predict(images)).square().mean(), "critic")


def test_interface_supports_a_stateful_method():
    fast, eager = engines = [make_engine(StatefulMethod(), path=path) for path in (TRACED, EAGER_FP32)]
    untrained = flatten_weights(eager.state["critic"])
    for step in range(8):
        for engine in engines:
            engine.step()
        assert torch.equal(flatten_weights(fast.state["critic"]), untrained) == (step < 4)
    torch.testing.assert_close(fast.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)
    assert fast.state_dict()["loss_count"] == 3 * 8


def test_the_ensembles_are_those_of_the_papers_table_7():
    def list_models(letter, grey):
        return [run["model"] for run in find_method("ensemble")[1](ensemble=letter).frozen_runs(grey).values()]

    assert (list_models("d", True), list_models("b", False)) == (
        ["mnist-d", "mnist-a", "mnist-b"],
        ["resnet34", "vgg16"],
    )
