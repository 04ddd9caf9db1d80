"""LIET and FGSM-PGI, against their definitions in stock PyTorch."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div, mse_loss

import fastadv
from fastadv.methods import METHODS
from fastadv.training import sample_state
from tests.helpers import make_engine, make_random_dataset, record_batches
from tests.methods.recorded_step import (
    EPS,
    RecordedStep,
    build_fitted_cnn,
    compute_gradient,
    disable_noise,
    project_to_ball,
)


@pytest.mark.parametrize("is_noise", [False, True])
def test_liet(is_noise, monkeypatch):
    # A draw of 0.05 replaces every element by noise and subtracts it. A draw of 0.75 does neither.
    disable_noise(monkeypatch, 0.05 if is_noise else 0.75)
    recorded = RecordedStep("liet", step_index=3)
    model = recorded.model
    images = recorded.images

    def compute_smoothed_loss(inputs):
        targets = torch.full((16, 4), 1 / 6).scatter(1, recorded.labels[:, None], 1 / 2)
        return cross_entropy(model(inputs), targets)

    class_perturbations = EPS * recorded.compute_input_gradient(torch.full_like(images, 0.5)).sign()
    start = (images + (-EPS / 2 if is_noise else class_perturbations)).clamp(0, 1)
    adversarial = project_to_ball(start + EPS * compute_gradient(compute_smoothed_loss, start).sign(), images)
    distributions = [model(start).softmax(1), model(adversarial).softmax(1)]
    log_mixture = (sum(distributions) / 2).log()
    divergence = sum(kl_div(log_mixture, distribution, reduction="batchmean") for distribution in distributions) / 2
    recorded.assert_gradient_step(compute_smoothed_loss(adversarial) + 100 * 3 / 8 * divergence)


@pytest.mark.parametrize("reset_interval", [1.0, 0.75])
def test_fgsm_pgi_starts_from_each_images_own_prior(reset_interval, monkeypatch):
    disable_noise(monkeypatch)
    engine = make_engine(METHODS["fgsm-pgi"](reset_interval=reset_interval), build_fitted_cnn(), lr=1e-3)
    batches = record_batches(engine)
    for step_index in range(8):
        if step_index % (8 * reset_interval) == 0:
            perturbations = torch.full((64, 3, 8, 8), EPS)
            momenta = torch.zeros_like(perturbations)
        model = copy.deepcopy(engine.module)
        engine.step()
        images, labels = batches[-1]
        indices = engine.sampler.get_sample_indices(step_index)
        start = project_to_ball(images + perturbations[indices], images).requires_grad_()
        start_logits = model(start)
        (gradient,) = torch.autograd.grad(cross_entropy(start_logits, labels, label_smoothing=0.4), start)
        start = start.detach()
        logits = model(project_to_ball(start + EPS * gradient.sign(), images))
        expected_loss = cross_entropy(logits, labels, label_smoothing=0.4) + 10 * mse_loss(logits, start_logits)
        assert engine.pop_mean_loss() == pytest.approx(expected_loss.item(), rel=1e-3)

        momenta[indices] = gradient / gradient.abs().sum() + 0.3 * momenta[indices]
        perturbations[indices] = project_to_ball(start + EPS * momenta[indices].sign(), images) - images
        stored = engine.state_dict()["sample_state.perturbation"][indices]
        # The state is in bf16, which changes the sign of a few momenta near zero.
        assert ((stored - perturbations[indices]).abs() > 1e-3).float().mean() < 0.02
        perturbations[indices] = stored.float()


def test_per_sample_state_above_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(sample_state, "MAX_STATE_BYTES", 64 * 3 * 8 * 8 * 4)
    with pytest.raises(fastadv.InputError, match="each of the 64 training images"):
        make_engine(METHODS["fgsm-pgi"]())
    assert make_engine(METHODS["fgsm-pgi"](), data=make_random_dataset(48)).total_steps == 6


def test_per_sample_state_refuses_extra_data_and_leaves_no_run(small_npz, tmp_path):
    extra_data = make_random_dataset(32, side=14, channels=1, classes=10).to_batch()
    with pytest.raises(fastadv.InputError, match="cannot use --extra-data"):
        fastadv.train("fgsm-pgi", data=small_npz, model="slim", eps=0.1, extra_data=tuple(extra_data))
    assert not any(tmp_path.rglob("config.toml"))
