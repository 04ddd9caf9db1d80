"""One recorded step of a method with fixed noise, and the stock PyTorch operations that repeat it."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from fastadv.attacks.threat_model import ThreatModel
from fastadv.methods import METHODS
from fastadv.rng import CounterRng
from tests.helpers import build_tiny_cnn, flatten_weights, make_engine, make_random_dataset, record_batches

EPS = 0.1
STEP = 0.03


def disable_noise(monkeypatch, uniform_value=0.75):
    """Every draw becomes a fixed one, which a test can repeat."""
    monkeypatch.setattr(ThreatModel, "random_start", lambda self, images, scale=1.0: add_fixed_noise(images, scale))
    monkeypatch.setattr(CounterRng, "sample_normal", lambda self, like: torch.ones_like(like))
    monkeypatch.setattr(CounterRng, "sample_uniform", lambda self, like: torch.full_like(like, uniform_value))


def add_fixed_noise(images, scale=1.0):
    return (images + 0.5 * scale * EPS).clamp(0, 1)


def project_to_ball(point, images):
    return (images + (point - images).clamp(-EPS, EPS)).clamp(0, 1)


def compute_gradient(function, point, **kwargs):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(function(point).sum(), point, **kwargs)[0]


def compute_kl(first, second):
    return kl_div(second.log_softmax(1), first.softmax(1), reduction="none").sum(1)


def build_fitted_cnn():
    """It is right about some images and wrong about others, so that stop rules have work to do."""
    model = build_tiny_cnn(batch_norm=False)
    images, labels = make_random_dataset(64).to_batch()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(25):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


class RecordedStep:
    """One step of a method, taken after `after` of its eight steps."""

    def __init__(self, name, step_index=0, **options):
        self.engine = make_engine(METHODS[name](**options), build_fitted_cnn(), momentum=0.0, weight_decay=0.0)
        batches = record_batches(self.engine)
        for _ in range(step_index):
            self.engine.step()
        self.engine.pop_mean_loss()
        self.model = copy.deepcopy(self.engine.module)
        self.state = copy.deepcopy(self.engine.state)
        self.engine.step()
        self.loss = self.engine.pop_mean_loss()
        (self.images, self.labels) = batches[-1]
        self.lr = 0.02 * 0.2 ** (step_index // 2)
        self.frozen = [frozen.module for frozen in self.engine.frozen_models]

    def compute_loss(self, images, reduction="mean"):
        return cross_entropy(self.model(images), self.labels, reduction=reduction)

    def compute_input_gradient(self, images, **kwargs):
        return compute_gradient(lambda x: self.compute_loss(x, "none"), images, **kwargs)

    def run_pgd(self, start, steps=3, objective=None):
        for _ in range(steps):
            gradient = compute_gradient(objective, start) if objective else self.compute_input_gradient(start)
            start = project_to_ball(start + STEP * gradient.sign(), self.images)
        return start

    def attack_per_sample(self, attack):
        results = []
        for row, (image, label) in enumerate(zip(self.images.split(1), self.labels.split(1), strict=True)):
            results.append(
                attack(
                    row, image, label, lambda x, y=label: compute_gradient(lambda u: cross_entropy(self.model(u), y), x)
                )
            )
        return torch.cat(results)

    def assert_gradient_step(self, loss):
        """Both the value and the gradient must agree."""
        assert self.loss == pytest.approx(loss.item(), rel=1e-3)
        gradient = torch.cat([item.flatten() for item in torch.autograd.grad(loss, list(self.model.parameters()))])
        applied_gradient = (flatten_weights(self.model) - flatten_weights(self.engine.module)) / self.lr
        assert (applied_gradient - gradient).norm() < 0.02 * gradient.norm()
