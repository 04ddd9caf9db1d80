"""Training and its final estimate use restored gradients, and never score training images."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastadv
from fastadv.data.dataset import ImageDataset
from fastadv.errors import InputError, Interrupted
from fastadv.training.setup import prepare_job
from tests.helpers import SMALL_CNN, build_small_cnn, call_after_step

OPTIONS = {"eps": 0.06, "epochs": 2, "optimizer": "adamw", "lr": 0.003, "device": "cpu"}


class Wrapper(nn.Module):
    def __init__(self, preprocess=lambda images: images, logit_scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.network = build_small_cnn()
        self.preprocess = preprocess
        self.logit_scale = logit_scale

    def forward(self, images):
        return self.network(self.preprocess(images)) * (1.0 if self.training else self.logit_scale)


@pytest.fixture(scope="module")
def arrays(small_npz):
    return dict(np.load(small_npz))


def train_and_score(method, model, data):
    return fastadv.train(method, model=model, data=data, **OPTIONS).summary["robust_accuracy"]


@pytest.mark.parametrize(
    "preprocess",
    [lambda images: (images * 255).round() / 255, lambda images: torch.from_numpy(images.detach().numpy() * 1)],
    ids=["rounding", "numpy"],
)
def test_blocked_gradient_trains_and_scores_as_the_plain_model(small_npz, preprocess):
    expected = train_and_score("sads", Wrapper(), small_npz)
    assert train_and_score("sads", Wrapper(preprocess), small_npz) == pytest.approx(expected, abs=0.03)


def test_saturated_logits_do_not_raise_the_estimate(small_npz):
    expected = train_and_score("normal", Wrapper(), small_npz)
    assert train_and_score("normal", Wrapper(logit_scale=500), small_npz) <= expected + 0.01


def test_gradient_that_cannot_be_restored_is_refused_before_anything_is_written(small_npz):
    model = Wrapper(lambda images: torch.from_numpy(1 - images.detach().numpy()[..., ::-1, ::-1]))
    with pytest.raises(InputError, match="finite differences"):
        fastadv.train("pgd", model=model, data=small_npz, out="run", **OPTIONS)
    assert not Path("run").exists()


def test_training_images_are_refused_after_the_data_is_split_again(arrays):
    np.savez("data.npz", **arrays)
    run = fastadv.train("normal", model=SMALL_CNN, data="data.npz", **OPTIONS)
    np.savez("data.npz", **{f"{key}_test": arrays[f"{key}_train"] for key in "xy"})
    for target in ({"model_or_run": run, "model": SMALL_CNN}, {"model_or_run": fastadv.load(run, model=SMALL_CNN)}):
        with pytest.raises(InputError, match="training images"):
            fastadv.evaluate(**target, data="data.npz", attack="fgsm", eps=0.06)


def test_estimate_leaves_out_test_images_that_are_training_images(arrays):
    train_set = arrays["x_train"], arrays["y_train"]
    test_set = tuple(np.concatenate([arrays[f"{key}_test"][:50], arrays[f"{key}_train"][:30]]) for key in "xy")
    data = {"train": train_set, "val": (arrays["x_test"][50:], arrays["y_test"][50:]), "test": test_set}
    assert fastadv.train("normal", model=SMALL_CNN, data=data, **OPTIONS).summary["n"] == 50


@pytest.fixture
def duplicated_data(arrays):
    return tuple(np.concatenate([arrays[f"{key}_train"][:300]] * 3) for key in "xy")


def test_duplicates_stay_on_one_side_of_the_validation_split(duplicated_data):
    job = prepare_job("normal", SMALL_CNN, duplicated_data, OPTIONS)
    assert not np.isin(job.validation_set.compute_content_hashes(), job.training_image_hashes).any()


@pytest.mark.parametrize("keeps_duplicates_together", [True, False])
def test_run_on_duplicates_resumes_with_its_own_split(duplicated_data, monkeypatch, keeps_duplicates_together):
    with monkeypatch.context() as patch:
        if not keeps_duplicates_together:
            patch.setattr(ImageDataset, "split_order", lambda _, order, count: (order[:count], order[count:]))
        call_after_step(patch, 5, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train("normal", model=SMALL_CNN, data=duplicated_data, out="run", **OPTIONS)
    assert fastadv.resume("run", model=SMALL_CNN, data=duplicated_data).summary["resumed_from_step"] == 5
