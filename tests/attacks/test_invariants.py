"""Invariants of every attack and of the attack runner."""

import copy
import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from fastadv import attacks
from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.algorithms.pgd import Pgd
from fastadv.attacks.algorithms.square import Square
from fastadv.attacks.batch_size_policy import BatchSizePolicy
from fastadv.attacks.restarts import run_with_restarts
from fastadv.attacks.runner import AttackRunner
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.data.dataset import Batch
from fastadv.errors import InputError
from fastadv.instrumentation.model_analysis import measure_activation_bytes
from fastadv.models.factory import build_model
from fastadv.models.preprocessing import NormalizedModel
from tests.helpers import COMPILED, CPU, TRACED, build_tiny_cnn, make_random_dataset

BOUNDED_ATTACKS = {
    "fgsm": attacks.fgsm,
    **{
        name: partial(getattr(attacks, name), steps=6)
        for name in ("ifgsm", "mi_fgsm", "pgd", "apgd_ce", "apgd_t", "square")
    },
}
ALL_ATTACKS = {name: partial(attack, eps=0.1) for name, attack in BOUNDED_ATTACKS.items()}
ALL_ATTACKS |= {"deepfool": partial(attacks.deepfool, steps=3), "cw": partial(attacks.cw, steps=3, rounds=2)}
parametrize_all_attacks = pytest.mark.parametrize("attack", ALL_ATTACKS.values(), ids=ALL_ATTACKS)


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS.values(), ids=BOUNDED_ATTACKS)
@pytest.mark.parametrize(("norm", "order"), [("linf", torch.inf), ("l2", 2)])
@pytest.mark.parametrize("eps", [0, 0.07])
def test_eps_is_in_pixel_units_regardless_of_normalization(attack, norm, order, eps, device):
    model = NormalizedModel(build_tiny_cnn(), (3, 8, 8), "abcd", [0.5], [0.1, 0.2, 0.3]).to(device)
    images, labels = make_random_dataset(5).to_batch(device)
    adversarial = attack(model, images, labels, eps=eps, norm=norm)
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert 0.8 * eps <= (adversarial - images).flatten(1).norm(order, dim=1).max() <= eps * 1.0001


@parametrize_all_attacks
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_model_is_unmodified_in_any_grad_mode(attack, context):
    model = nn.Sequential(*build_tiny_cnn(), nn.BatchNorm1d(4), nn.Dropout())
    model[1].eval()
    model[0].requires_grad_(False)
    original_model = copy.deepcopy(model)
    batch = make_random_dataset(3)
    with context():
        adversarial = attack(model, *batch.to_batch())
    assert adversarial.dtype == torch.float32 and not adversarial.requires_grad
    torch.testing.assert_close(model.state_dict(), original_model.state_dict(), rtol=0, atol=0)
    assert [layer.training for layer in model.modules()] == [layer.training for layer in original_model.modules()]
    assert [(parameter.grad, parameter.requires_grad) for parameter in model.parameters()] == [
        (None, parameter.requires_grad) for parameter in original_model.parameters()
    ]


def test_modes_are_restored_after_an_exception():
    model = build_tiny_cnn()
    call_indices = itertools.count()

    def fail_during_attack(*_):
        if next(call_indices) >= 30:
            raise RuntimeError("injected failure")

    model.register_forward_hook(fail_during_attack)
    with pytest.raises(RuntimeError, match="injected failure"):
        attacks.pgd(model, *make_random_dataset(2).to_batch(), eps=0.1, steps=40)
    assert all(layer.training for layer in model.modules())


@parametrize_all_attacks
@pytest.mark.parametrize("sample_count", [1, 4])
def test_misclassified_inputs_stay_misclassified(attack, sample_count):
    model = build_tiny_cnn().eval()
    images = make_random_dataset(sample_count).to_batch().images
    labels = model(images).argmin(1)
    assert (model(attack(model, images, labels)).argmax(1) != labels).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": torch.full((2, 3, 8, 8), 255.0)}, "runs from 255 to 255.*Divide by 255"),
        ({"images": torch.full((2, 3, 8, 8), -1.5)}, "Undo the normalisation"),
        ({"images": torch.rand(3, 8, 8)}, "NCHW"),
        ({"labels": torch.tensor([0, 4])}, "each of 5 classes"),
        ({"labels": torch.tensor([0])}, "one class index"),
        ({"eps": 8}, "8/255"),
        ({"steps": 0}, "1 or more"),
        ({"norm": "l0"}, "Unknown norm"),
    ],
)
def test_invalid_input_raises(overrides, message):
    with pytest.raises(InputError, match=message):
        attacks.pgd(build_tiny_cnn(), **make_random_dataset(2).to_batch()._asdict() | {"eps": 0.1} | overrides)


def test_nonfinite_gradient_raises():
    class NanGradientModel(nn.Sequential):
        def forward(self, images):
            return super().forward((0 * images).sqrt())

    model = NanGradientModel(*build_tiny_cnn()).eval()
    images = torch.rand(2, 3, 8, 8)
    with pytest.raises(InputError, match="not finite"):
        attacks.pgd(model, images, model(images).argmax(1), eps=0.1)


def run_on_device(model, batch, attack, execution, batch_size, device=CPU, **options):
    batch = type(batch)(*(tensor.to(device) for tensor in batch))
    return AttackRunner(model.to(device), execution, "linf", device, batch_size, **options).run(attack, batch, 0.1)


parametrize_iterative_attacks = pytest.mark.parametrize(
    "attack",
    [Pgd(steps=20), Apgd(steps=20), Square(steps=100), Square(steps=10, proposal_count=8)],
    ids=lambda attack: attack.name,
)


def assert_results_match(actual, eager):
    assert torch.equal(actual.success.cpu(), eager.success) and 0 < eager.success.sum() < 64
    assert (actual.images.cpu() - eager.images).abs().mean() < 0.01


@parametrize_iterative_attacks
@pytest.mark.parametrize(
    ("execution", "batch_size"),
    [(EAGER_FP32, 7), (TRACED, 16), pytest.param(COMPILED, 32, marks=pytest.mark.compiles)],
    ids=str,
)
def test_result_is_independent_of_batch_size_and_execution(
    robust_model, test_batch, attack, execution, batch_size, capsys
):
    assert_results_match(
        run_on_device(robust_model, test_batch, attack, execution, batch_size),
        run_on_device(robust_model, test_batch, attack, EAGER_FP32, 64),
    )
    assert "Running without" not in capsys.readouterr().err


@pytest.mark.gpu
@parametrize_iterative_attacks
@pytest.mark.parametrize("flops", [1, 1e15], ids=["full batches", "shrinking batches"])
def test_cuda_graph_result_matches_eager(robust_model, test_batch, attack, flops):
    eager = run_on_device(robust_model, test_batch, attack, EAGER_FP32, 64)
    execution = ExecutionConfig(trace=True, cuda_graph=True)
    device = torch.device("cuda", 0)
    assert_results_match(
        run_on_device(robust_model, test_batch, attack, execution, 16, device, flops_per_sample=flops), eager
    )


@pytest.mark.gpu
def test_cuda_graphs_share_memory_pool():
    device = torch.device("cuda", 0)
    model = build_model("resnet18", (3, 32, 32), 10).to(device).eval()
    images = torch.rand(256, 3, 32, 32, device=device)
    runner = AttackRunner(model, ExecutionConfig(trace=True, cuda_graph=True), "linf", device, 256)

    def measure_reserved_bytes(*attacks):
        for attack in attacks:
            runner.run(attack, Batch(images, model(images).argmax(1)), 0.01)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    initial_bytes = measure_reserved_bytes(Pgd(steps=2))
    assert measure_reserved_bytes(
        *(Pgd(steps=steps) for steps in (3, 4, 5))
    ) - initial_bytes < 256 * measure_activation_bytes(model, images)


@pytest.mark.parametrize(("flops", "sizes"), [(1e8, [1024, 1024, 384]), (1e5, [1024] * 3), (torch.inf, [1024] * 3)])
def test_gpu_batch_size_shrinks_once_padding_exceeds_capture_cost(flops, sizes):
    policy = BatchSizePolicy(torch.device("cuda", 0), 1024, flops)
    # 640 padding rows of 1e8 FLOPs exceed 2e13 after 313 iterations.
    assert [policy.select_padded_size(Square(), 150, 300) for _ in sizes] == sizes


@parametrize_iterative_attacks
def test_half_precision_matches_fp32_and_is_verified(robust_model, test_batch, attack):
    half_results, expected = (
        [runner.run(attack, test_batch, 0.1, seed=seed) for seed in range(6)]
        for runner in (
            AttackRunner(robust_model, ExecutionConfig(torch.bfloat16, Rewrite.ALL, True), "linf", CPU, 32),
            AttackRunner(robust_model, EAGER_FP32, "linf", CPU, 64),
        )
    )
    assert all(
        torch.equal(result.success, robust_model(result.images).argmax(1) != test_batch.labels)
        for result in half_results
    )
    # Rounding changes a random search's trajectory, and so result seed's success count by one or two.
    assert sum(result.success.sum() for result in half_results) >= sum(result.success.sum() for result in expected) - 6


def test_success_on_surrogate_only_is_rejected(robust_model, plain_model, test_batch):
    result = AttackRunner(robust_model, EAGER_FP32, "linf", CPU, surrogate=plain_model).run(
        Pgd(steps=20), test_batch, 0.1
    )
    assert torch.equal(result.success, robust_model(result.images).argmax(1) != test_batch.labels)
    assert (plain_model(result.images).argmax(1) != test_batch.labels).sum() > result.success.sum() + 10


def test_cpu_batch_size_is_traced_once_it_recurs():
    policy = BatchSizePolicy(CPU, 64, torch.inf)
    assert [policy.select_padded_size(Square(), 50, 10) for _ in range(6)] == [None] * 4 + [12] * 2


def test_padded_program_matches_eager(robust_model, test_batch):
    batch = Batch(*(tensor[:10] for tensor in test_batch))
    traced, eager = (AttackRunner(robust_model, execution, "linf", CPU, 64) for execution in (TRACED, EAGER_FP32))
    actual, expected = (runner.run(Square(steps=300), batch, 0.05, keep="last") for runner in (traced, eager))
    assert len(traced.program_cache) == 1
    assert torch.equal(actual.success, expected.success)
    assert (actual.images == expected.images).float().mean() > 0.95


def test_progress_covers_all_restarts():
    model = build_tiny_cnn().eval()
    images = make_random_dataset(2).to_batch().images
    batch = Batch(images, model(images).argmax(1))
    runner = AttackRunner(model, EAGER_FP32, "linf", CPU)
    fractions = []
    run_with_restarts(runner, Pgd(steps=20), batch, 0.0, restarts=2, on_progress=fractions.append)
    assert fractions == [0.25, 0.5, 0.75, 1.0]


@pytest.mark.parametrize("interface", ["fp32_precision", "set_float32_matmul_precision"])
def test_reference_model_ignores_tf32_setting(robust_model, test_batch, device, interface):
    expected = copy.deepcopy(robust_model).double()(test_batch.images.double())
    runner = AttackRunner(robust_model.to(device), EAGER_FP32, "linf", device)
    matmul_backend = torch.backends.cuda.matmul
    try:
        if interface == "fp32_precision":
            matmul_backend.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        logits = runner.compute_logits(test_batch.images.to(device))
        assert matmul_backend.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(logits.cpu().double(), expected, rtol=0, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch_size", "expected_capture_count"), [(16, 1), (4096, 0)])
def test_functions_capture_only_small_batches(batch_size, expected_capture_count, monkeypatch):
    model = build_model("lenet-plus", (1, 28, 28), 10).cuda()
    images = torch.rand(batch_size, 1, 28, 28, device="cuda")
    labels = model(images).argmax(1)
    first = attacks.pgd(model, images, labels, eps=0.01, steps=3, seed=0)
    attacks.pgd(model, images, labels, eps=0.01, steps=3, seed=0)
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    third = attacks.pgd(model, images, labels, eps=0.01, steps=3, seed=0)
    assert len(replays) == expected_capture_count
    assert (third != first).float().mean() < 0.01


def test_a_long_attack_repeats_its_bits_and_reads_new_weights():
    model = build_tiny_cnn().eval()
    images, labels = make_random_dataset(8).to_batch()
    attack = partial(attacks.apgd_ce, images=images, labels=labels, eps=0.01, seed=0)
    first = attack(model)
    attacks.apgd_ce(model, images[:3], labels[:3], eps=0.5, norm="l2")
    assert torch.equal(attack(model), first)
    model[-1].weight.data.neg_()
    updated = attack(model)
    assert torch.equal(updated, attack(copy.deepcopy(model))) and not torch.equal(updated, first)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
