import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.data.dataset import ImageDataset
from fastadv.data.loaders.factory import has_dali
from fastadv.data.sources import load_splits
from fastadv.methods import METHODS
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier
from fastadv.training.config import TrainingConfig
from fastadv.training.engine import Engine, FrozenModel
from fastadv_kernels.rng import make_key

CPU = torch.device("cpu")
SMALL_CNN = "tests.helpers:build_small_cnn"
TRACED = ExecutionConfig(rewrites=Rewrite.ALL, trace=True)
COMPILED = ExecutionConfig(rewrites=Rewrite.ALL, trace=True, compile=True)
needs_dali = pytest.mark.skipif(not has_dali(), reason="needs DALI")
LOADERS = ["resident", "torch", pytest.param("dali", marks=needs_dali)]


@functools.cache
def load_sample():
    return load_splits("sample")


def make_random_dataset(count, side=8, channels=3, classes=4):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, side, side, channels), dtype=torch.uint8, generator=generator)
    return ImageDataset(images, torch.randint(classes, (count,), generator=generator))


def build_tiny_cnn(channels=3, side=8, classes=4, batch_norm=True, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(channels, 6, 3, padding=1),
        nn.BatchNorm2d(6) if batch_norm else nn.Identity(),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(6 * (side // 2) ** 2, 16),
        nn.ReLU(),
        nn.Linear(16, classes),
    )


def build_small_cnn(num_classes=10):
    """For 14x14 grey images."""
    features = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, num_classes))


def make_classifier(module, path=EAGER_FP32):
    return Classifier(module, path, CounterRng(make_key(0, "cpu")))


def make_engine(method, module=None, path=EAGER_FP32, device=CPU, data=None, **settings):
    config = TrainingConfig(**{"eps": 0.1, "epochs": 2, "batch_size": 16, "lr": 0.02} | settings)
    module = method.adapt(module or build_tiny_cnn(), torch.zeros(2, 3, 8, 8)).to(device)
    frozen_models = [
        FrozenModel(build_tiny_cnn(seed=seed).to(device), path) for seed, _ in enumerate(method.frozen_runs(False), 1)
    ]
    return Engine(method, module, data or make_random_dataset(64), config, path, device, frozen_models)


def flatten_weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def build_batch_norm_cnn():
    return build_tiny_cnn(1, 14, 10)


def record_batches(engine):
    batches = []
    get_batch = engine.loader.get_batch
    engine.loader.get_batch = lambda *arguments: batches.append(get_batch(*arguments)) or batches[-1]
    return batches


def call_after_step(monkeypatch, step_number, action):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: (step(self), self.completed_steps == step_number and action()))


def get_short_run_options(name, data, teacher):
    """Forty steps of any method."""
    options = {"data": data, "eps": 0.05, "epochs": 2, "limit": 320, "batch_size": 16, "lr": 0.02, "device": "cpu"}
    method_options = {"steps": 2, "latent_steps": 2, "teacher": teacher, "source": teacher, "replays": 2}
    return options | {key: value for key, value in method_options.items() if key in METHODS[name].__dataclass_fields__}


def make_smooth_image(seed, height, width):
    """Smooth, as a photograph is."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_image_folder(root, counts, side=16, suffix="png"):
    """Each class is darker than the one before."""
    for label, (name, count) in enumerate(counts.items()):
        (directory := Path(root, name)).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            make_smooth_image(1000 * label + index, side, side).point(lambda x, n=label: x // 3**n).save(
                directory / f"{index}.{suffix}"
            )


def launch_torchrun(module, *arguments):
    """Two ranks on this machine's loopback."""
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen([*launch, "-m", module, *map(str, arguments)], env=environment, stdout=subprocess.PIPE)
