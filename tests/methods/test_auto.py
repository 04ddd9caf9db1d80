import copy
import math
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import fastadv
from fastadv.errors import Interrupted
from fastadv.methods.auto import Auto
from fastadv.metrics import ValidationMetrics
from fastadv.training.engine import Engine
from tests.helpers import build_tiny_cnn, call_after_step, flatten_weights, make_engine, record_batches
from tests.methods.recorded_step import EPS, build_fitted_cnn, compute_gradient, disable_noise, project_to_ball

HEALTHY = ValidationMetrics(128, "pgd-10", 0.9, 0.7, 0.68, 1.0, 2.0, 2.1, False)
COLLAPSED = replace(HEALTHY, fgsm_accuracy=0.95, robust_accuracy=0.0)


@pytest.mark.parametrize(
    ("steps", "loss_ratio", "step_index"), [(1, 1.05, 1), (1, 1.3, 2), (2, 1.3, 2), (2, 5, 4), (16, 1e3, 16)]
)
def test_attack_steps_double_only_at_a_high_loss_ratio(steps, loss_ratio, step_index):
    state = {"steps": steps}
    Auto().on_probe(replace(HEALTHY, r_eps_pgd=loss_ratio * HEALTHY.r_eps), state)
    assert state["steps"] == step_index


@pytest.mark.parametrize(("even_cost", "rows"), [(False, 32), (True, 12)])
def test_even_cost_shrinks_the_batch_of_a_longer_attack(even_cost, rows):
    engine = make_engine(Auto(steps=2, even_cost=even_cost), batch_size=32)
    sizes = []
    engine.state["steps"] = 8
    engine.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    engine.step()
    assert sizes == [rows] * 9


@pytest.mark.thorough
def test_a_collapse_rolls_back_strengthens_the_attack_and_resumes_exactly(small_npz, monkeypatch):
    seen = {}
    step = Engine.step

    def record_weights(self):
        seen[self.completed_steps] = flatten_weights(self.eval_model), flatten_weights(self.module)
        step(self)

    monkeypatch.setattr(Engine, "step", record_weights)
    # The status must follow the simulated metrics, and not the real accuracy after 30 steps.
    monkeypatch.setattr("fastadv.training.validation.Validator.detect_chance_level", lambda *_: None)
    monkeypatch.setattr(
        "fastadv.training.validation.compute_validation_metrics", lambda *_: COLLAPSED if max(seen) == 19 else HEALTHY
    )
    options = {
        "data": small_npz,
        "eps": 0.05,
        "total_steps": 40,
        "probes": 4,
        "batch_size": 16,
        "steps": 1,
        "device": "cpu",
    }
    run = fastadv.train("auto", model=build_tiny_cnn(1, 14, 10), out="whole", **options)

    assert [(line["step"], line["rolled_back_to"], line["phase"]) for line in run.metrics if "phase" in line] == [
        (20, 10, 2)
    ]
    assert torch.equal(seen[20][1], seen[10][0]) and not torch.equal(seen[19][1], seen[10][0])
    assert (run.summary["status"], run.summary["first_collapse_step"], run.summary["best_step"]) == ("ok", 20, 40)

    seen.clear()
    with monkeypatch.context() as patch:
        call_after_step(patch, 15, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train("auto", model=build_tiny_cnn(1, 14, 10), out="stopped", **options)
    fastadv.resume("stopped", model=build_tiny_cnn(1, 14, 10))
    torch.testing.assert_close(
        *(load_file(f"{name}/last.safetensors") for name in ("whole", "stopped")), rtol=0, atol=0
    )


@pytest.mark.parametrize("even_cost", [False, True])
def test_attack_starts_from_each_images_previous_perturbation(even_cost, monkeypatch):
    disable_noise(monkeypatch)
    method = Auto(steps=1, reach=0.3, reuse_perturbation=True, even_cost=even_cost)
    engine = make_engine(method, build_fitted_cnn(), lr=1e-3)
    engine.state["steps"] = 2
    row_count = 11 if even_cost else 16
    batches = record_batches(engine)
    perturbations = {}
    for step_index in range(8):
        model = copy.deepcopy(engine.module)
        engine.step()
        images, labels = (tensor[:row_count] for tensor in batches[-1])
        indices = engine.sampler.get_sample_indices(step_index)[:row_count].tolist()
        start = torch.stack([perturbations.get(index, torch.full_like(images[0], EPS / 2)) for index in indices])
        adversarial = project_to_ball(images + start, images)
        for _ in range(2):
            gradient = compute_gradient(lambda x, model=model, y=labels: cross_entropy(model(x), y), adversarial)
            adversarial = project_to_ball(adversarial + 0.15 * EPS * gradient.sign(), images)
        perturbations.update(zip(indices, (adversarial - images).bfloat16().float(), strict=True))
        assert engine.pop_mean_loss() == pytest.approx(cross_entropy(model(adversarial), labels).item(), rel=1e-3)


@pytest.mark.parametrize(("progress", "exponent"), [(0.25, 0.4), (0.9, 0.8)])
@pytest.mark.parametrize("labels", [torch.tensor([0]), torch.tensor([[1.0, 0.0]])])
def test_generalized_cross_entropy_has_its_closed_form(progress, exponent, labels):
    method = Auto(loss_exponent=0.8, label_smoothing=0.1)
    loss = method.compute_loss(torch.tensor([[0.25, 0.75]]).log(), labels, torch.tensor(progress))
    expected = 0.9 * (1 - 0.25**exponent) / exponent - 0.1 * math.log(0.25 * 0.75) / 2
    assert loss.item() == pytest.approx(expected)
