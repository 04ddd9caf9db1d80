import functools
import signal

import numpy as np
import pytest
import torch

import fastadv
from fastadv.data.sources import load_splits
from fastadv_kernels.quantize import supports_fp8
from tests.helpers import SMALL_CNN, load_sample


@pytest.fixture(autouse=True)
def _seed_and_isolate(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True, scope="session")
def _restore_sigint_handler():
    """A job that a shell starts in the background ignores it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def triton_device(device):
    pytest.importorskip("triton")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    return device


@pytest.fixture
def fp8_device(triton_device):
    if triton_device.type == "cuda" and not supports_fp8(torch.cuda.get_device_capability(triton_device)):
        pytest.skip("this GPU has no FP8 instructions")
    return triton_device


def save_downsampled_npz(directory, count):
    """Fashion-MNIST at 14x14: real enough to learn from, and quick."""
    train = load_sample().train[:count]
    test = load_sample().test[:200]
    arrays = {"x_train": train.images[:, ::2, ::2], "y_train": train.labels, "classes": load_sample().classes}
    np.savez(directory / "small.npz", **arrays, x_test=test.images[:, ::2, ::2], y_test=test.labels)
    return directory / "small.npz"


@pytest.fixture(scope="session")
def small_npz(tmp_path_factory):
    return save_downsampled_npz(tmp_path_factory.mktemp("data"), 1500)


@pytest.fixture(scope="session")
def half_size_npz(tmp_path_factory):
    return save_downsampled_npz(tmp_path_factory.mktemp("data"), 10_000)


@pytest.fixture(scope="session")
def get_trained_run(tmp_path_factory, half_size_npz):
    """Small real runs by method, each trained when it is first asked for."""
    settings = {"normal": {"epochs": 2}, "pgd": {"epochs": 2, "steps": 3}, "fgsm": {"epochs": 4, "eps": 0.3}}

    @functools.cache
    def run(method):
        options = {"data": half_size_npz, "model": SMALL_CNN, "eps": 0.1, "device": "cpu"} | settings[method]
        return fastadv.train(method, out=tmp_path_factory.mktemp(method), **options)

    return run


@pytest.fixture
def robust_model(get_trained_run):
    return fastadv.load(get_trained_run("pgd"), model=SMALL_CNN)


@pytest.fixture
def plain_model(get_trained_run):
    return fastadv.load(get_trained_run("normal"), model=SMALL_CNN)


@pytest.fixture
def test_batch(half_size_npz):
    """64 test images with their labels."""
    return load_splits(half_size_npz).test[:64].to_batch()


@pytest.fixture(scope="session")
def teacher(tmp_path_factory, small_npz):
    options = {
        "data": small_npz,
        "model": "tests.helpers:build_batch_norm_cnn",
        "eps": 0.05,
        "epochs": 2,
        "device": "cpu",
    }
    return fastadv.train("pgd", steps=2, out=tmp_path_factory.mktemp("teacher"), **options).path
