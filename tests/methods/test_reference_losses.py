"""Each later method's loss, worked out image by image with stock PyTorch. Only the noise is shared with the method."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, cross_entropy

from fastadv.methods import METHODS
from fastadv.metrics import ValidationMetrics
from fastadv.models.denoising import Denoised
from tests.helpers import build_tiny_cnn, flatten_weights, make_engine
from tests.methods.recorded_step import (
    EPS,
    STEP,
    RecordedStep,
    add_fixed_noise,
    build_fitted_cnn,
    compute_gradient,
    compute_kl,
    disable_noise,
    project_to_ball,
)

THREE_STEPS = {"steps": 3, "step_size": STEP}


@pytest.fixture(autouse=True)
def _disable_noise(monkeypatch):
    disable_noise(monkeypatch)


def test_trades():
    recorded = RecordedStep("trades", **THREE_STEPS)
    clean = recorded.model(recorded.images)
    adversarial = recorded.run_pgd(
        project_to_ball(recorded.images + 0.001, recorded.images),
        objective=lambda x: compute_kl(clean.detach(), recorded.model(x)),
    )
    recorded.assert_gradient_step(
        recorded.compute_loss(recorded.images) + 6 * compute_kl(clean, recorded.model(adversarial)).mean()
    )


def test_mart():
    recorded = RecordedStep("mart", **THREE_STEPS)
    clean = recorded.model(recorded.images)
    attacked = recorded.model(recorded.run_pgd(project_to_ball(recorded.images + 0.001, recorded.images)))
    total = 0
    for p, q, y, divergence in zip(
        clean.softmax(1), attacked.softmax(1), recorded.labels, compute_kl(clean, attacked), strict=True
    ):
        total += -q[y].log() - (1.0001 - max(q[j] for j in range(4) if j != y)).log() + 5 * (1 - p[y]) * divergence
    recorded.assert_gradient_step(total / 16)


@pytest.mark.parametrize("name", ["trades", "mart"])
def test_huge_logits_stay_finite(name):
    model = build_fitted_cnn()
    model[-1].weight.data *= 1e4
    engine = make_engine(METHODS[name](steps=2), model)
    engine.step()
    assert np.isfinite(engine.pop_mean_loss()) and flatten_weights(model).isfinite().all()


def test_awp():
    recorded = RecordedStep("awp", perturb_from=0.0, gamma=0.05, **THREE_STEPS)
    adversarial = recorded.run_pgd(add_fixed_noise(recorded.images))
    before = flatten_weights(recorded.model)
    recorded.model.zero_grad()
    recorded.compute_loss(adversarial).backward()
    for weight in (item for item in recorded.model.parameters() if item.dim() > 1):
        weight.data += 0.05 * weight.norm() * weight.grad / weight.grad.norm()
    assert recorded.loss == pytest.approx(recorded.compute_loss(adversarial).item(), rel=1e-4)
    gradient = torch.cat(
        [
            item.flatten()
            for item in torch.autograd.grad(recorded.compute_loss(adversarial), list(recorded.model.parameters()))
        ]
    )
    torch.testing.assert_close(flatten_weights(recorded.engine.module), before - recorded.lr * gradient)


@pytest.mark.parametrize("step_index", [0, 4])
def test_gairat(step_index):
    recorded = RecordedStep("gairat", step_index, **THREE_STEPS)
    survived = sum(
        recorded.model(recorded.run_pgd(add_fixed_noise(recorded.images), steps)).argmax(1) == recorded.labels
        for steps in range(3)
    )
    weights = (1 + torch.tanh(-1 + 5 * (1 - 2 * survived / 3))) / 2 if step_index else torch.ones(16)
    assert len(survived.unique()) > 1
    recorded.assert_gradient_step(
        (weights * recorded.compute_loss(recorded.run_pgd(add_fixed_noise(recorded.images)), "none")).sum()
        / weights.sum()
    )


@pytest.mark.parametrize(("step_index", "tau"), [(0, 0), (4, 1)])
def test_friendly(step_index, tau):
    recorded = RecordedStep("friendly", step_index, steps=5, step_size=STEP)

    def attack(_, image, label, get_gradient):
        point = project_to_ball(image + 0.001, image)
        remaining_steps = tau
        for _ in range(5):
            if recorded.model(point).argmax() != label:
                if remaining_steps == 0:
                    break
                remaining_steps -= 1
            point = project_to_ball(point + STEP * get_gradient(point).sign() + 0.001, image)
        return point

    recorded.assert_gradient_step(recorded.compute_loss(recorded.attack_per_sample(attack)))


def test_dynamic():
    recorded = RecordedStep("dynamic", 2, steps=6, step_size=STEP)

    def attack(_, image, label, get_gradient):
        point = add_fixed_noise(image)
        for step in range(6):
            if step and EPS * get_gradient(point).abs().sum() - ((point - image) * get_gradient(point)).sum() <= 0.5 * (
                1 - 0.25 * 1.2
            ):
                break
            point = project_to_ball(point + STEP * get_gradient(point).sign(), image)
        return point

    recorded.assert_gradient_step(recorded.compute_loss(recorded.attack_per_sample(attack)))


def test_ates():
    recorded = RecordedStep("ates", 4, steps=6, step_size=STEP)

    def attack(_, image, label, get_gradient):
        point = add_fixed_noise(image)
        for _ in range(6):
            probabilities = recorded.model(point).softmax(1)[0].tolist()
            student_value = probabilities.pop(label)
            if max(probabilities) - student_value > 0.2:
                break
            point = project_to_ball(point + STEP * get_gradient(point).sign(), image)
        return point

    recorded.assert_gradient_step(recorded.compute_loss(recorded.attack_per_sample(attack)))


def test_cat():
    recorded = RecordedStep("cat", 4, steps=3)

    def attack(row, image, label, get_gradient):
        length = row % 3
        point = add_fixed_noise(image) if length else image
        for _ in range(length):
            point = project_to_ball(
                point + 2 * EPS / length * (1 + 0.75 * (10 / length - 1)) * get_gradient(point).sign(), image
            )
        return point

    recorded.assert_gradient_step(recorded.compute_loss(recorded.attack_per_sample(attack)))


def test_cat_advances_on_a_plateau_or_at_the_stage_deadline():
    method = METHODS["cat"](steps=40)
    state = METHODS["cat"]().setup(None)
    lengths = []
    for accuracy in (0.5, 0.6, 0.6, 0.55):
        method.on_probe(ValidationMetrics(100, "pgd-10", accuracy, 0, 0, 1, 1, 1, False), state)
        lengths.append(method.phase(0.01, state))
    assert [*lengths, method.phase(0.35, state), method.phase(0.71, state)] == [0, 0, 0, 6, 18, 40]


def test_ensemble_attacks_each_source_with_its_predictions():
    seen = set()
    for step_index in range(6):
        recorded = RecordedStep("ensemble", step_index)
        seen.add(chosen := recorded.engine.method.phase(step_index / 8, recorded.state))
        source = [recorded.model, *recorded.frozen][chosen].eval()
        images = recorded.images.clone()
        gradient = compute_gradient(lambda x, net=source: cross_entropy(net(x), net(x).argmax(1)), images[::2])
        images[::2] = (images[::2] + EPS * gradient.sign()).clamp(0, 1)
        assert recorded.loss == pytest.approx(recorded.compute_loss(images).item(), rel=1e-4)
    assert 0 in seen and len(seen) > 1


def test_lat():
    recorded = RecordedStep("lat", depth=0.5, latent_steps=2, latent_eps=0.2, slowdown=1.0, **THREE_STEPS)
    hidden = recorded.model[:4](recorded.images).detach()
    top = recorded.model[4:]
    low = hidden.amin((0, 2, 3), keepdim=True)
    high = hidden.amax((0, 2, 3), keepdim=True)
    point = (hidden + 0.1 * (high - low)).clamp(low, high)
    for _ in range(2):
        step = 0.025 * (high - low) * compute_gradient(lambda h: cross_entropy(top(h), recorded.labels), point).sign()
        point = (point + step).clamp(low, high)
    recorded.model.zero_grad()
    cross_entropy(top(point), recorded.labels).backward()
    torch.optim.SGD(top.parameters(), recorded.lr / 4).step()
    recorded.assert_gradient_step(recorded.compute_loss(recorded.run_pgd(add_fixed_noise(recorded.images))))


def test_denoising_is_non_local_means_after_the_stage():
    network = build_tiny_cnn(batch_norm=False)
    images = torch.rand(2, 3, 8, 8)
    model = Denoised(network, images).eval()
    torch.testing.assert_close(model(images), network(images))
    (block,) = model.blocks
    for weight in block.parameters():
        nn.init.normal_(weight)
    features = network[:4](images)
    rows = features.flatten(2).mT
    means = nn.functional.scaled_dot_product_attention(block.query(rows), block.key(rows), rows).mT.view_as(features)
    expected = features + block.norm(nn.functional.conv2d(means, block.mix.weight[..., None, None]))
    torch.testing.assert_close(model(images), network[4:](expected))


def test_free_keeps_its_perturbation_and_counts_updates_as_epochs():
    first, second, third = (RecordedStep("free", step_index, replays=2) for step_index in range(3))
    assert torch.equal(first.images, second.images) and not torch.equal(second.images, third.images)
    change = EPS * first.compute_input_gradient(first.images).sign()
    change = (change + EPS * second.compute_input_gradient((second.images + change).clamp(0, 1)).sign()).clamp(
        -EPS, EPS
    )
    third.assert_gradient_step(third.compute_loss((third.images + change).clamp(0, 1)))
    assert third.engine.total_steps == make_engine(METHODS["normal"]()).total_steps


def test_fgsm_rs():
    recorded = RecordedStep("fgsm-rs")
    recorded.assert_gradient_step(
        recorded.compute_loss(
            project_to_ball(
                add_fixed_noise(recorded.images)
                + 1.25 * EPS * recorded.compute_input_gradient(add_fixed_noise(recorded.images)).sign(),
                recorded.images,
            )
        )
    )


def test_n_fgsm():
    recorded = RecordedStep("n-fgsm")
    recorded.assert_gradient_step(
        recorded.compute_loss(
            (
                add_fixed_noise(recorded.images, 2)
                + EPS * recorded.compute_input_gradient(add_fixed_noise(recorded.images, 2)).sign()
            ).clamp(0, 1)
        )
    )


def test_grad_align():
    recorded = RecordedStep("grad-align", beta=20.0)
    clean_gradient = recorded.compute_input_gradient(recorded.images)
    noisy_gradient = recorded.compute_input_gradient(add_fixed_noise(recorded.images), create_graph=True)
    alignment = cosine_similarity(clean_gradient.flatten(1), noisy_gradient.flatten(1), eps=1e-20).mean()
    recorded.assert_gradient_step(
        recorded.compute_loss((recorded.images + EPS * clean_gradient.sign()).clamp(0, 1)) + 20 * (1 - alignment)
    )


PENALTIES = {
    "gat": lambda z, clean, _: 10 * (z.softmax(1) - clean.softmax(1)).square().sum(1).mean(),
    "nuat": lambda z, clean, step_index: 4.5 * step_index / 8 / 0.9 * torch.linalg.matrix_norm(z - clean, "nuc") / 16,
}


@pytest.mark.parametrize("step_index", [2, 3])
@pytest.mark.parametrize("name", PENALTIES)
def test_gat_and_nuat(name, step_index):
    recorded = RecordedStep(name, step_index)
    clean = recorded.model(recorded.images)
    start = (recorded.images + EPS / 2).clamp(0, 1)
    gradient = compute_gradient(
        lambda x: (
            recorded.compute_loss(x)
            + (step_index == 2) * PENALTIES[name](recorded.model(x), clean.detach(), step_index)
        ),
        start,
    )
    adversarial = project_to_ball(start + EPS * gradient.sign(), recorded.images)
    recorded.assert_gradient_step(
        recorded.compute_loss(recorded.images) + PENALTIES[name](recorded.model(adversarial), clean, step_index)
    )


def standardize_maps(maps):
    return nn.functional.layer_norm(maps, maps.shape[1:], eps=1e-12)


def compute_robust_loss(discriminator, real, fake):
    """The slides' E log D(real) + E log(1 - D(imitation))."""
    targets = torch.cat([torch.ones(16, 1), torch.zeros(16, 1)])
    return -2 * binary_cross_entropy_with_logits(discriminator(standardize_maps(torch.cat([real, fake]))), targets)


def compute_saliency(model, images, labels, transform=lambda z: z):
    return compute_gradient(lambda x: transform(model.eval()(x))[range(16), labels], images, create_graph=True)


@pytest.mark.parametrize("at1", [False, True])
def test_jarn(at1):
    recorded = RecordedStep("jarn", align_from=0.0, at1=at1)
    images = add_fixed_noise(recorded.images)
    images = (
        project_to_ball(images + EPS * recorded.compute_input_gradient(images).sign(), recorded.images)
        if at1
        else images
    )
    maps = recorded.state["adaptor"](
        standardize_maps(compute_saliency(recorded.model, images, recorded.labels, nn.Softmax(1)))
    )
    recorded.assert_gradient_step(
        recorded.compute_loss(images) + compute_robust_loss(recorded.state["critic"], images, maps) / 2
    )
    assert not torch.equal(*(flatten_weights(state["adaptor"]) for state in (recorded.state, recorded.engine.state)))


def test_igam():
    recorded = RecordedStep("igam", align_from=0.0, beta=2.0, gamma=3.0)
    images = add_fixed_noise(recorded.images)
    teacher_maps, student_value = (
        compute_saliency(item, images, recorded.labels, nn.Softmax(1)) for item in (recorded.frozen[0], recorded.model)
    )
    recorded.assert_gradient_step(
        recorded.compute_loss(images)
        + 2 * compute_robust_loss(recorded.state["critic"], teacher_maps, student_value)
        + 3 * (student_value - teacher_maps).square().sum() / 16
    )


@pytest.mark.parametrize(("step_index", "loss_map"), [(0, "negated"), (3, "negated"), (3, "literal")])
def test_teacher_guided(step_index, loss_map):
    recorded = RecordedStep(
        "teacher-guided", step_index, refine_from=0.1, beta=2.0, gamma=0.1, score="logit", loss_map=loss_map
    )
    images = add_fixed_noise(recorded.images)
    teacher_maps, student_value = (
        compute_saliency(item, images, recorded.labels) for item in (recorded.frozen[0], recorded.model)
    )
    loss = (
        recorded.compute_loss(images)
        + 2 * compute_robust_loss(recorded.state["critic"], teacher_maps, student_value)
        + 0.1 * (student_value - teacher_maps).square().sum() / 16
    )
    if step_index:
        dropped = teacher_maps.flatten(1).abs().topk(192 - round(0.8 * 192), largest=False).indices
        top_entries = teacher_maps.flatten(1).scatter(1, dropped, 0).view_as(teacher_maps)
        loss_maps = (1 if loss_map == "literal" else -1) * recorded.compute_input_gradient(images, create_graph=True)
        loss += (
            2 * compute_robust_loss(recorded.state["curriculum_critic"], top_entries, loss_maps)
            + 0.1 * (loss_maps - top_entries).square().sum() / 16
        )
    recorded.assert_gradient_step(loss)
    learned = not torch.equal(*(flatten_weights(state["critic"]) for state in (recorded.state, recorded.engine.state)))
    assert learned == (step_index % 5 == 0)
