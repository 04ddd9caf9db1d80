"""The FP8 attack: what it computes, which passes use it, and how it is selected."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import fastadv
from fastadv.benchmarking.estimate import GPU_REWRITES
from fastadv.compiler.compiled_segment import measure_error
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.compiler.fusion.api import use_selector
from fastadv.compiler.fusion.fp8 import allow_fp8_attack, select_fp8
from fastadv.compiler.fusion.region import UNFUSED
from fastadv.compiler.fusion.selection import KernelSelector
from fastadv.methods import find_method
from fastadv.models.resnet import BasicBlock
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier
from fastadv.runtime.program import build_program
from fastadv.training.engine import Engine
from fastadv_kernels import fp8_convolution
from fastadv_kernels.quantize import FP8, convert_to_fp8
from fastadv_kernels.rng import make_key
from tests.helpers import CPU, flatten_weights, make_engine, make_random_dataset

TRACED = ExecutionConfig(rewrites=GPU_REWRITES, trace=True)


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def build_layer():
    return nn.Conv2d(32, 32, 1), nn.ReLU()


def build_network(*layers):
    layers = layers or build_layer()
    return nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), *layers, nn.Flatten(), nn.Linear(512, 4))


def run_and_count(program):
    with OperatorCounter() as counter:
        return program(), counter.counts


def compute_gradients(network, execution=TRACED, device=CPU):
    """The input gradients of four samples, whose objectives are weighted from 1e-18 to 1e3, and the operator counts."""
    images, labels = make_random_dataset(4)[:].to_batch(device)
    weights = torch.logspace(-18, 3, 4, device=device)
    model = Classifier(network.to(device), execution, CounterRng(make_key(0, device)))

    def compute_losses(logits):
        return weights * cross_entropy(logits, labels, reduction="none")

    def compute_gradient(images, _):
        return images, model.compute_input_gradient(images, compute_losses).gradient

    def run_loop():
        return [model.repeat(2, compute_gradient, images, images)[1].flatten(1) / weights[:, None]]

    with allow_fp8_attack(enabled=execution.trace, log_message=print):
        program = build_program(run_loop, execution, [], device)
    return run_and_count(program)


def test_each_sample_keeps_its_gradient_whatever_its_magnitude():
    """The ninth layer of the backward pass is in a residual branch, whose scales must not reach the skip path."""
    blocks = [BasicBlock(32, 32, 1) for _ in range(4)]
    blocks[0].branch[-1].weight.data.fill_(1e-6)
    network = build_network(*build_layer(), *blocks, *build_layer())
    (expected,) = compute_gradients(network, EAGER_FP32)[0]
    (actual,), counts = compute_gradients(network)
    assert cosine_similarity(actual, expected).min() > 0.95
    torch.testing.assert_close(actual.norm(dim=1), expected.norm(dim=1), atol=0, rtol=0.1)
    # Two iterations of 10 layers in two directions. Weights are quantized once, and three feature maps each time.
    assert counts["fp8_convolution_reference"] == 2 * 2 * 10
    assert counts["quantize_reference"] == 2 * (10 + 2 * 3)


def test_the_kernels_give_the_simulated_gradient(fp8_device):
    network = build_network(nn.Conv2d(32, 32, 1), nn.SiLU(), *build_layer())
    (expected,) = compute_gradients(network)[0]
    with use_selector(select_fp8):
        (actual,), counts = compute_gradients(network, device=fp8_device)
    assert counts["fp8_convolution"] == 8
    assert cosine_similarity(actual.cpu(), expected).min() > 0.999


def test_fp8_is_selected_only_if_correct_and_faster(fp8_device, tmp_path, monkeypatch):
    run_kernel = fp8_convolution.run_convolution_kernel

    def run_with_wrong_fp8_output(*arguments):
        run_kernel(*arguments)
        arguments[-1]["fp8_out"].zero_()

    def run_without_fp8_instructions(*arguments):
        raise RuntimeError("type fp8e4nv not supported in this architecture")

    def select_candidate(region, name, kernel=run_kernel, fp8_seconds=1.0):
        def read_simulated_clock(function, device):
            return fp8_seconds if function.args[1].startswith("fp8") else 2.0

        monkeypatch.setattr(fp8_convolution, "run_convolution_kernel", kernel)
        selector = KernelSelector(fp8_device, tmp_path / name, 600, read_simulated_clock)
        selector([region])
        (choices[name],) = selector.choices.values()

    def select_in_first_region(regions):
        for region in regions:
            if region.kind == "convolution" and region.approximate_candidates and not choices:
                name = next(iter(region.approximate_candidates))
                region = replace(region, candidates={name: region.candidates[name]})
                select_candidate(region, "fast")
                select_candidate(region, "slow", fp8_seconds=3.0)
                select_candidate(region, "wrong", run_with_wrong_fp8_output)
                select_candidate(region, "raises", run_without_fp8_instructions)
        return [UNFUSED] * len(regions)

    choices = {}
    with use_selector(select_in_first_region):
        compute_gradients(build_network(), device=fp8_device)
    assert choices.pop("fast").startswith("fp8")
    assert choices == dict.fromkeys(["slow", "wrong", "raises"], UNFUSED)


def test_the_check_of_compiled_code_compares_fp8_weights():
    actual, expected = torch.tensor([[3, 4.5], [3, 4]]).to(FP8)
    assert measure_error(actual, expected) == pytest.approx(0.1)


def make_fp8_engine(method_name, *, fp8_attack=True, **method_options):
    torch.manual_seed(0)
    method = find_method(method_name)[1](**method_options)
    return make_engine(method, build_network(), TRACED, batch_size=4, fp8_attack=fp8_attack)


def test_the_weight_update_is_exact():
    """With a step size of almost zero, the attack's result does not depend on its gradients."""
    weights = []
    for fp8_attack in (False, True):
        engine = make_fp8_engine("pgd", fp8_attack=fp8_attack, steps=2, step_size=1e-9)
        _, counts = run_and_count(engine.prepare_step())
        assert counts["fp8_convolution_reference"] == 4 * fp8_attack
        weights.append(flatten_weights(engine.module))
    torch.testing.assert_close(*weights, atol=1e-7, rtol=0)


def test_a_gradient_that_enters_the_loss_is_not_approximated(capsys):
    _, counts = run_and_count(make_fp8_engine("grad-align").prepare_step())
    assert counts["convolution"]
    assert not counts["fp8_convolution_reference"]
    assert "--fp8-attack has no effect" in capsys.readouterr().err


def test_only_training_steps_use_fp8(tmp_path, monkeypatch, capsys):
    """Validation, the final estimate, evaluation and the attack functions all run here."""
    is_in_step = False
    uses = set()

    def record_fp8_use(*arguments):
        uses.add(is_in_step)
        return convert_to_fp8(*arguments)

    def wrap_step(method):
        def run_in_step(engine):
            nonlocal is_in_step
            was_in_step = is_in_step
            is_in_step = True
            result = method(engine)
            is_in_step = was_in_step
            return result

        return run_in_step

    monkeypatch.setattr(fp8_convolution, "convert_to_fp8", record_fp8_use)
    monkeypatch.setattr(Engine, "step", wrap_step(Engine.step))
    monkeypatch.setattr(Engine, "prepare_step", wrap_step(Engine.prepare_step))
    images, labels = make_random_dataset(32)[:].to_batch(CPU)
    options = {"steps": 2, "total_steps": 2, "batch_size": 4, "device": "cpu", "fp8_attack": True}
    run = fastadv.train("pgd", model=build_network(), data=(images, labels), out=tmp_path / "run", **options)
    assert run.config["fp8_attack"]
    assert "Simulating FP8 on the CPU" in capsys.readouterr().err
    model = fastadv.load(run, model=build_network())
    fastadv.evaluate(model, data=(1 - images, labels), attack="pgd", steps=4, eps=0.01, device="cpu")
    fastadv.attacks.pgd(model, images[:4], labels[:4], eps=0.01, steps=4)
    assert uses == {True}
