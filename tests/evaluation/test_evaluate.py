import json
import signal

import foolbox
import numpy as np
import pytest
import torch
from torch import nn

import fastadv
from fastadv import device as runtime_device
from fastadv.attacks.restarts import run_with_fp32_stage
from fastadv.cli import main
from fastadv.data.dataset import Batch
from fastadv.errors import InputError, Interrupted
from fastadv.evaluation.runner_factory import compute_max_batch_size
from fastadv.instrumentation.model_analysis import count_forward_flops
from tests.attacks.test_closed_forms import build_linear_problem, compute_boundary_distance
from tests.helpers import SMALL_CNN, load_sample


def run_eval_json(capsys, *arguments):
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_robust_accuracy_matches_linear_closed_form(classes):
    model, images, labels = build_linear_problem(classes)
    distances = compute_boundary_distance(model, images, labels, 1)
    eps = distances.sort().values[11:13].mean().item()
    result = fastadv.evaluate(model, (images, labels), eps=eps)
    assert (result.n, result.clean_accuracy, result.robust_accuracy, result.verdict) == (24, 1, 0.5, "sound")
    assert any("margin loss" in note for note in result.notes) == (classes < 4)
    by_class = [(distances > eps)[labels == label].float().mean().item() for label in labels.unique()]
    assert [row["robust_accuracy"] for row in result.per_class] == pytest.approx(by_class)


@pytest.mark.parametrize("suite", ["quick", "standard", "paper", "autoattack"])
def test_single_sample_misclassified_batch_and_zero_eps(suite):
    model, images, labels = build_linear_problem(4)
    single = fastadv.evaluate(model, (images[:1], labels[:1]), eps=0.3, suite=suite)
    misclassified = fastadv.evaluate(model, (images, (labels + 1) % 4), eps=0.1, suite=suite)
    unattacked = fastadv.evaluate(model, (images, labels), eps=0, suite=suite)
    assert [(result.clean_accuracy, result.robust_accuracy) for result in (single, misclassified, unattacked)] == [
        (1, 0),
        (0, 0),
        (1, 1),
    ]
    assert {result.verdict for result in (single, misclassified, unattacked)} == {"unchecked"}


def test_result_is_independent_of_batch_size(robust_model, test_batch):
    results = [
        fastadv.evaluate(robust_model, test_batch, eps=0.1, attack="pgd", steps=2, batch_size=size) for size in (3, 64)
    ]
    assert results[0].per_class == results[1].per_class


def test_the_paper_suite_matches_foolbox(get_trained_run, robust_model, test_batch, capsys):
    result = run_eval_json(capsys, get_trained_run("pgd").path, "--model", SMALL_CNN, "--suite", "paper", "--limit", 64)
    foolbox_attacks = {
        "fgsm": foolbox.attacks.FGSM(),
        "ifgsm-40": foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=1 / 40, steps=40),
        "pgd-40": foolbox.attacks.LinfPGD(abs_stepsize=0.01, steps=40),
    }
    foolbox_model = foolbox.PyTorchModel(robust_model, (0, 1), device="cpu")
    expected = {
        name: 1 - attack(foolbox_model, *test_batch, epsilons=0.1)[2].float().mean().item()
        for name, attack in foolbox_attacks.items()
    }
    assert result["attacks"] == pytest.approx(expected, abs=1.01 / 64)
    assert (result["n"], result["verdict"]) == (64, "unchecked")


def test_transfer_attacks_the_source_and_scores_the_target(robust_model, plain_model, test_batch):
    result = fastadv.evaluate(robust_model, test_batch, eps=0.1, attack="fgsm", source=plain_model)
    predictions = [
        robust_model(images).argmax(1)
        for images in (test_batch.images, fastadv.attacks.fgsm(plain_model, *test_batch, eps=0.1))
    ]
    assert result.attacks == {
        "transfer-fgsm": ((predictions[0] == test_batch.labels) & (predictions[1] == test_batch.labels)).sum().item()
        / 64
    }


def test_deepfool_reports_success_and_mean_distance():
    model, images, labels = build_linear_problem(5)
    result = fastadv.evaluate(model, (images, labels), attack="deepfool")
    assert (result.success_rate, result.eps) == (1, None)
    assert result.mean_l2 == pytest.approx(
        1.02 * compute_boundary_distance(model, images, labels, 2).mean().item(), abs=1e-4
    )


def test_saved_images_are_still_adversarial(robust_model, test_batch):
    result = fastadv.evaluate(robust_model, test_batch, eps=0.1, suite="quick", limit=64, save_adversarial="found.npz")
    assert (
        fastadv.evaluate(robust_model, "found.npz", eps=0).clean_accuracy
        == result.robust_accuracy
        < result.clean_accuracy
    )
    assert np.abs(
        np.load("found.npz")["x_test"] - test_batch.images.permute(0, 2, 3, 1).numpy()
    ).max() == pytest.approx(0.1)
    with pytest.raises(InputError, match="ever overwritten"):
        fastadv.evaluate(robust_model, test_batch, eps=0.1, save_adversarial="found.npz")


def test_interrupted_evaluation_resumes_unless_model_changed(robust_model, test_batch, monkeypatch, tmp_path):
    options = {"data": test_batch, "eps": 0.1, "suite": "quick", "batch_size": 2}
    uninterrupted = fastadv.evaluate(robust_model, **options)
    stage_calls = []

    def count_and_interrupt(*args, **kwargs):
        stage_calls.append(1)
        if len(stage_calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return run_with_fp32_stage(*args, **kwargs)

    monkeypatch.setattr("fastadv.evaluation.stage_runner.run_with_fp32_stage", count_and_interrupt)
    with pytest.raises(Interrupted, match="again to continue"):
        fastadv.evaluate(robust_model, **options)
    with (
        robust_model.register_forward_hook(lambda _module, _inputs, logits: 2 * logits),
        monkeypatch.context() as patch,
    ):
        patch.setattr("fastadv.evaluation.progress_cache.ProgressCache.discard", lambda _: None)
        patch.setattr("fastadv.evaluation.progress_cache.ProgressCache.save", lambda _: None)
        fastadv.evaluate(robust_model, **options)
    assert len(stage_calls) == 4 + 6
    assert fastadv.evaluate(robust_model, **options).per_class == uninterrupted.per_class
    assert len(stage_calls) == 4 + 6 + 3
    assert not any((tmp_path / "cache/fastadv/evaluations").iterdir())


def test_interrupted_evaluation_resumes_within_an_attack(robust_model, test_batch, monkeypatch):
    options = {"data": test_batch, "eps": 0.1, "attack": "square", "steps": 200}
    uninterrupted = fastadv.evaluate(robust_model, save_adversarial="expected.npz", **options)
    fractions = []

    def record_and_interrupt(_display, fraction):
        fractions.append(fraction)
        if len(fractions) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("fastadv.evaluation.progress_display.ProgressDisplay.set_fraction", record_and_interrupt)
    with pytest.raises(Interrupted):
        fastadv.evaluate(robust_model, save_adversarial="actual.npz", **options)
    assert fastadv.evaluate(robust_model, save_adversarial="actual.npz", **options).attacks == uninterrupted.attacks
    assert fractions == [0.25, 0.5, 0.75, 1]
    assert np.array_equal(np.load("actual.npz")["x_test"], np.load("expected.npz")["x_test"])


@pytest.mark.parametrize("options", [{"attack": "apgd-t", "steps": 10}, {"attack": "deepfool", "norm": "l2"}], ids=str)
def test_curve_matches_linear_closed_form(options):
    model, images, labels = build_linear_problem(4)
    distances = compute_boundary_distance(model, images, labels, 2 if "norm" in options else 1).sort().values
    # The widest gaps between distances, so that DeepFool's overshoot crosses no eps.
    counts = sorted((distances[1:] / distances[:-1]).topk(3).indices.add(1).tolist())
    eps_values = [distances[count - 1 : count + 1].mean().item() for count in counts]
    result = fastadv.evaluate(model, (images, labels), eps=[*reversed(eps_values), 0], **options)
    expected = zip([0, *eps_values], [0, *counts], strict=True)
    assert result.curve == [{"eps": eps, "robust_accuracy": (24 - count) / 24} for eps, count in expected]
    assert (result.eps, result.robust_accuracy) == tuple(result.curve[-1].values())


class ReversedClassModel(nn.Sequential):
    """An external model with three normalized channels and reversed class order."""

    def forward(self, images):
        return super().forward(images[:, 1:2] * 0.25 + 0.5).flip(1)


def build_reversed_class_model():
    from tests.helpers import build_small_cnn

    return ReversedClassModel(*build_small_cnn())


def test_external_weights_with_preprocessing_match_run(get_trained_run, robust_model, half_size_npz, capsys):
    torch.save({f"module.{name}": tensor for name, tensor in robust_model.network.state_dict().items()}, "external.pt")
    common_arguments = "--attack", "fgsm", "--data", half_size_npz, "--eps", "0.1"
    external_result = run_eval_json(
        capsys,
        *(
            "--model",
            f"{__file__}:build_reversed_class_model",
            "--weights",
            "external.pt",
            "--mean",
            "0.5",
            "--std",
            "0.25,0.25,0.25",
        ),
        *("--channels", 3, "--classes", ",".join(reversed(load_sample().classes)), *common_arguments),
    )
    run_result = run_eval_json(capsys, get_trained_run("pgd").path, "--model", SMALL_CNN, *common_arguments)
    assert external_result["per_class"][::-1] == run_result["per_class"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name a run directory"),
        ("--model lenet-plus --data sample", "random weights"),
        ("--model lenet-plus", "--data"),
        ("{run}", "if you trust that code"),
        ("{run} --model {model} --data sample", "takes images of shape"),
        ("{run} --model {model} --mean 0.5", "A run has its own mean"),
        ("{run} --model {model} --eps 8", "8/255"),
        ("{run} --model {model} --norm l2", "l2 perturbation bound with --eps"),
        ("{run} --model {model} --steps 5", "A suite's settings are fixed"),
        ("{run} --model {model} --suite quick --attack pgd", "not both"),
        ("{run} --model {model} --attack cw --eps 0.1", "L2 attack"),
        ("{run} --model {model} --save-adversarial x.png", "must end in .npz"),
        ("{run} --model {model} --source absent", "is not a run"),
    ],
)
def test_bad_input_exits_2(get_trained_run, arguments, message, capsys):
    assert main(["eval", *arguments.format(run=get_trained_run("normal").path, model=SMALL_CNN).split()]) == 2
    assert message in capsys.readouterr().err


def test_accuracy_is_printed_with_attack_eps_and_sample_count(get_trained_run, capsys):
    assert main(["eval", str(get_trained_run("pgd").path), "--model", SMALL_CNN, "--suite", "quick"]) == 0
    stdout = capsys.readouterr().out
    assert "quick estimate: worst case over fgsm, pgd-20; Linf eps 0.1; 200 images of 14x14 pixels" in stdout
    assert "Verdict: unchecked" in stdout and "95% interval" in stdout


@pytest.mark.parametrize(("eps", "compiles"), [(0.01, True), (0.9, False)])
def test_compilation_requires_enough_active_samples(robust_model, test_batch, monkeypatch, eps, compiles):
    compile_checks = []
    monkeypatch.setattr(runtime_device, "can_compile", lambda *_: compile_checks.append(True))
    monkeypatch.setattr(
        runtime_device, "_CPU_COMPILE_FLOPS_PER_TENSOR", 900 * count_forward_flops(robust_model, test_batch.images)
    )
    fastadv.evaluate(robust_model, test_batch, eps=eps, attack="apgd-ce", device="cpu")
    assert bool(compile_checks) == compiles


def test_failed_compilation_is_not_recorded_as_compiled(monkeypatch):
    def fail_to_compile(*_):
        raise RuntimeError("planted failure")

    monkeypatch.setattr("fastadv.compiler.compiled_segment.load_or_compile", fail_to_compile)
    model, images, labels = build_linear_problem(4)
    result = fastadv.evaluate(model, (images, labels), eps=0.3, attack="apgd-t", steps=10, compile=True, device="cpu")
    assert (result.provenance["fast_path"], result.robust_accuracy) == ("fp32, rewritten, traced", 0)


def test_gpu_batch_uses_at_most_a_quarter_of_memory():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 936), nn.ReLU(inplace=True), nn.Linear(936, 3))
    example = Batch(torch.rand(1, 1, 8, 8), torch.zeros(1, dtype=torch.long))
    # Each sample stores 64 pixels and 936 hidden values, of four bytes result.
    assert [compute_max_batch_size(model, example, memory) for memory in (1, 159_999, 160_000)] == [1, 9, 10]
