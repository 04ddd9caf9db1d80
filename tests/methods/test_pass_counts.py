"""Each method's cost, counted where the passes happen."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.methods import METHODS
from fastadv.training.config import TrainingConfig
from fastadv.training.engine import Engine, FrozenModel
from tests.helpers import CPU, make_engine, make_random_dataset

# For the last step of a run, with default options: forward passes of the first layer (frozen models included), input
# gradients there, and weight gradients there. A second-order term adds one forward-shaped pass and one weight gradient.
EXPECTED = {
    "auto": (3, 2, 1),
    "normal": (1, 0, 1),
    "fgsm": (2, 1, 1),
    "ensemble": (2, 1, 1),
    "pgd": (8, 7, 1),
    "sads": (2, 1, 1),
    "teacher-guided": (4, 3, 3),
    "trades": (13, 10, 2),
    "mart": (12, 10, 2),
    "awp": (12, 10, 2),
    "gairat": (11, 10, 1),
    "friendly": (11, 10, 1),
    "cat": (8, 7, 1),
    "dynamic": (11, 10, 1),
    "ates": (11, 10, 1),
    "lat": (33, 10, 1),
    "denoise": (8, 7, 1),
    "jarn": (2, 1, 2),
    "igam": (3, 2, 2),
    "free": (1, 1, 1),
    "fgsm-rs": (2, 1, 1),
    "n-fgsm": (2, 1, 1),
    "grad-align": (3, 2, 2),
    "gat": (4, 1, 2),
    "nuat": (4, 1, 2),
    "fgsm-pgi": (2, 1, 2),
    "liet": (4, 2, 2),
}


class FirstLayerCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default and args[1].shape == (6, 3, 3, 3):
            self.counts["forward"] += args[2] is not None
        if func is torch.ops.aten.convolution_backward.default and args[2].shape == (6, 3, 3, 3):
            self.counts.update({"input": args[-1][0], "weight": args[-1][1]})
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", METHODS)
def test_pass_counts_of_the_last_step(name):
    engine = make_engine(METHODS[name]())
    for _ in range(engine.total_steps - 1):
        engine.step()
    program = engine.prepare_step()
    program()
    with FirstLayerCounter() as layer:
        program()
    assert tuple(layer.counts[pass_name] for pass_name in ("forward", "input", "weight")) == EXPECTED[name]


def count_run_flops(engine):
    """Counting is slow and a program has fixed shapes, so each program is counted on its first step only."""
    programs = []
    flops_by_program = {}
    for _ in range(engine.total_steps):
        program = engine.prepare_step()
        programs.append(program)
        if program in flops_by_program:
            engine.step()
            continue
        with FlopCounterMode(display=False) as counter:
            engine.step()
        flops_by_program[program] = counter.get_total_flops()
    return sum(flops_by_program[program] for program in programs)


@pytest.mark.parametrize("name", METHODS)
def test_declared_passes_match_the_counted_flops(name):
    # The network is deep, so that its first layer, which needs no input gradient in an update, is a small part.
    hidden_layers = [layer for _ in range(8) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    network = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), *hidden_layers, nn.Flatten(), nn.Linear(2048, 4))
    method = METHODS[name]()
    module = method.adapt(network, torch.zeros(2, 3, 8, 8))
    # LIET attacks one gray image per class, which is a small part only of a batch with many images per class.
    batch_size = 32 if name == "liet" else 4
    dataset = make_random_dataset(2 * batch_size)
    frozen_models = [FrozenModel(copy.deepcopy(module), EAGER_FP32) for _ in method.frozen_runs(False)]
    config = TrainingConfig(eps=0.1, batch_size=batch_size, total_steps=16, lr=1e-4)
    engine = Engine(method, module, dataset, config, EAGER_FP32, CPU, frozen_models)
    forward_flops = count_forward_flops(module, dataset.to_batch().images)
    counted_passes = count_run_flops(engine) / (forward_flops * config.batch_size * config.total_steps)
    assert counted_passes == pytest.approx(method.passes, rel=0.15)
