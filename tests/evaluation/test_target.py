"""An evaluation scores the right images, at the right size, under the right labels, with the right weights."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastadv
from fastadv.cli import main
from fastadv.data.sources import load_splits
from fastadv.errors import InputError
from fastadv.evaluation.training_overlap import recover_training_hashes
from fastadv.run_directory import Run
from tests.attacks.test_closed_forms import build_linear_problem, compute_boundary_distance
from tests.helpers import SMALL_CNN, write_image_folder

FGSM = {"attack": "fgsm", "model": SMALL_CNN}


@pytest.fixture(scope="module")
def arrays(small_npz):
    return dict(np.load(small_npz))


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_npz):
    options = {"data": small_npz, "model": SMALL_CNN, "eps": 0.05, "epochs": 2, "mean": 0.3, "std": 0.4}
    return fastadv.train("normal", out=tmp_path_factory.mktemp("run"), device="cpu", **options)


def test_training_images_are_refused_unless_allowed(run, arrays):
    training_set = arrays["x_train"][:100], arrays["y_train"][:100]
    with pytest.raises(InputError, match=r"of these 100 images.*--allow-training-images"):
        fastadv.evaluate(run, training_set, **FGSM)
    with pytest.raises(InputError, match="training images"):
        fastadv.evaluate(data=training_set, weights=run.path / "model.safetensors", eps=0.1, **FGSM)
    assert fastadv.evaluate(run, training_set, allow_training_images=True, **FGSM).n == 100


def test_recorded_hashes_identify_training_images(run, small_npz):
    model = fastadv.load(run, model=SMALL_CNN)
    model.training_image_hashes = load_splits(small_npz).test[:50].compute_content_hashes()
    with pytest.raises(InputError, match="50 of these 200 images"):
        fastadv.evaluate(model, small_npz, attack="fgsm", eps=0.1)


def test_accidental_duplicate_is_left_out(run, arrays):
    data = [np.concatenate([arrays[f"{axis}_train"][:1], arrays[f"{axis}_test"]]) for axis in "xy"]
    result = fastadv.evaluate(run, tuple(data), save_adversarial="saved.npz", **FGSM)
    assert result.per_class == fastadv.evaluate(run, **FGSM).per_class
    assert np.load("saved.npz")["index"].tolist() == list(range(1, 201))


def test_training_hashes_are_recovered_from_the_config():
    write_image_folder("data/train", {"a": 6, "b": 6})
    Path("config.toml").write_text('data = "data"')
    write_image_folder("data/test", {"a": 1, "b": 1}, side=20)
    assert len(set(recover_training_hashes(Run(Path()), "data/train", None))) == 12
    shutil.rmtree("data")
    assert recover_training_hashes(Run(Path()), "elsewhere", None) is None


def test_limit_represents_sorted_data(run, arrays):
    order = arrays["y_test"].argsort()
    result = fastadv.evaluate(run, (arrays["x_test"][order], arrays["y_test"][order]), limit=50, **FGSM)
    assert [row["n"] for row in result.per_class] == pytest.approx(np.bincount(arrays["y_test"]) / 4, abs=1.5)


def test_uneven_classes_print_balanced_accuracy(run, arrays, capsys):
    predictions = fastadv.load(run, model=SMALL_CNN)(torch.tensor(arrays["x_test"]).view(-1, 1, 14, 14) / 255).argmax(1)
    images = arrays["x_test"][predictions == 1][:10]
    np.savez("uneven.npz", x_test=images, y_test=[1] * 9 + [0])
    assert main(["eval", str(run.path), "--model", SMALL_CNN, "--data", "uneven.npz", "--eps", "0"]) == 0
    output = capsys.readouterr().out
    assert "Balanced accuracy: 50.00% clean, 50.00% robust" in output
    assert "majority baseline is 90.00%" in output


def test_enlarging_does_not_shrink_an_l2_threat():
    network, images, labels = build_linear_problem(2)
    eps = compute_boundary_distance(network, images, labels, 2).sort().values[11:13].mean().item()
    size = images.shape[2]
    # Bilinear interpolation by an odd factor reproduces each pixel at the center of its block.
    model = nn.Sequential(nn.Upsample(size, mode="nearest-exact"), network)
    result = fastadv.evaluate(model, (images, labels), eps=eps, norm="l2", attack="apgd-ce", image_size=3 * size)
    assert (result.robust_accuracy, result.image_size) == (0.5, [size, size])


def test_missing_class_directory_is_refused():
    write_image_folder("test", {"ant": 2, "bee": 2})
    with pytest.raises(InputError, match="--classes"):
        fastadv.evaluate(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), "test", eps=0.1, attack="fgsm")


def test_weights_file_supplies_its_normalization(run, small_npz):
    result = fastadv.evaluate(data=small_npz, weights=run.path / "model.safetensors", eps=0.05, **FGSM)
    assert result.per_class == fastadv.evaluate(run, **FGSM).per_class


def test_weights_key_selects_a_state_dict(run, small_npz):
    state = fastadv.load(run, model=SMALL_CNN).network.state_dict()
    torch.save({"model": {name: 0 * tensor for name, tensor in state.items()}, "ema": state}, "both.pt")
    options = {"data": small_npz, "weights": "both.pt", "eps": 0.05, "mean": 0.3, "std": 0.4, **FGSM}
    with pytest.raises(InputError, match="--weights-key"):
        fastadv.evaluate(**options)
    assert fastadv.evaluate(weights_key="ema", **options).per_class == fastadv.evaluate(run, **FGSM).per_class


def test_callers_module_keeps_its_weights(run):
    module = fastadv.load(run, model=SMALL_CNN).network
    nn.init.zeros_(module[0].weight)
    expected_state = copy.deepcopy(module.state_dict())
    assert fastadv.evaluate(run, model=module, attack="fgsm").per_class == fastadv.evaluate(run, **FGSM).per_class
    torch.testing.assert_close(module.state_dict(), expected_state, rtol=0, atol=0)


def test_source_run_is_built_from_the_same_model_option(run):
    transfer_result = fastadv.evaluate(run, source=run, **FGSM)
    assert transfer_result.attacks == {"transfer-fgsm": fastadv.evaluate(run, **FGSM).robust_accuracy}


@pytest.mark.parametrize("options", [{"attack": "deepfool"}, {"suite": "quick"}], ids=str)
def test_saved_images_are_within_eps_of_their_index(options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    images = 0.3 + 0.4 * torch.rand(24, 1, 8, 8)
    labels = model(images).argmax(1)
    eps = 1.1 * compute_boundary_distance(model, images, labels, 2).median().item()
    result = fastadv.evaluate(model, (images, labels), eps=eps, norm="l2", save_adversarial="saved.npz", **options)
    saved = np.load("saved.npz")
    adversarial = torch.tensor(saved["x_test"]).permute(0, 3, 1, 2)
    assert (adversarial - images[saved["index"]]).flatten(1).norm(dim=1).max() <= 1.0001 * eps
    assert (model(adversarial).argmax(1) == labels[saved["index"]]).sum() == round(24 * result.robust_accuracy) > 0


def test_function_with_tuple_output_matches_module():
    model, images, labels = build_linear_problem(3)

    def compute_outputs(batch):
        return model(batch).squeeze(), None

    options = {"data": (images, labels), "eps": 0.02, "attack": "pgd"}
    assert fastadv.evaluate(compute_outputs, **options).per_class == fastadv.evaluate(model, **options).per_class
    assert torch.equal(*(fastadv.attacks.fgsm(form, images, labels, eps=0.02) for form in (compute_outputs, model)))
