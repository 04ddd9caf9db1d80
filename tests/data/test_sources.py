import hashlib
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torchvision import datasets

from fastadv.data.sources import load_splits
from fastadv.errors import InputError
from tests.helpers import load_sample

IMAGES = np.random.default_rng(0).integers(256, size=(6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([0, 2, 1, 2, 0, 1])


def load_npz(**arrays):
    np.savez("data.npz", **{"x_train": IMAGES, "y_train": LABELS} | arrays)
    return load_splits("data.npz")


def assert_matches_reference(dataset):
    images, labels = dataset.to_batch()
    torch.testing.assert_close(images, torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255)
    assert labels.tolist() == LABELS.tolist()


def test_sample_is_prefix_of_official_splits():
    splits = load_sample()
    assert (len(splits.train), len(splits.test), splits.train.shape) == (10_000, 2_000, (1, 28, 28))
    assert splits.train.labels[:5].tolist() == [9, 0, 0, 3, 0] and splits.test.labels[:5].tolist() == [9, 2, 1, 1, 6]
    assert splits.classes[9] == "Ankle boot"


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES.transpose(0, 3, 1, 2)},
        {"x_train": IMAGES / 255},
        {"x_train": IMAGES.astype(np.int64)},
        {"x_train": np.asfortranarray(IMAGES)},
        {"x_train": (IMAGES / 255).astype(">f4")},
        {"y_train": LABELS[:, None]},
        {"y_train": np.eye(3)[LABELS]},
        {"y_train": LABELS.astype(np.float32)},
    ],
)
def test_common_array_layouts_load_identically(arrays):
    assert_matches_reference(load_npz(**arrays).train)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": IMAGES.astype(np.float32)}, "Divide by 255"),
        ({"x_train": IMAGES / 128 - 1}, "Undo the normalisation"),
        ({"x_train": IMAGES * np.nan}, "NaN"),
        ({"x_train": IMAGES.astype(int) * 257}, "0..255"),
        ({"x_train": IMAGES % 2}, "white could be 1 or 255"),
        ({"x_train": IMAGES[:, :3]}, "could be NCHW or NHWC"),
        ({"x_train": IMAGES.reshape(6, -1)}, "NHW, NHWC or NCHW"),
        ({"x_train": IMAGES[:0]}, "empty"),
        ({"x_train": np.array([None])}, "plain arrays"),
        ({"y_train": LABELS[:5]}, "6 images but y_train has 5"),
        ({"y_train": LABELS - 1}, "label -1"),
        ({"y_train": LABELS / 2}, "label 0.5"),
        ({"y_train": LABELS.astype(str)}, "class indices"),
        ({"y_train": np.ones((6, 3))}, "not one-hot"),
        ({"x_test": IMAGES}, "has no y_test"),
        ({"x_test": IMAGES[:, :, :6], "y_test": LABELS}, "different channels, height or width"),
    ],
)
def test_invalid_or_ambiguous_arrays_are_rejected(arrays, message):
    with pytest.raises(InputError, match=message):
        load_npz(**arrays)


def test_validation_split_becomes_test_split_if_none_exists():
    with_test = load_npz(x_val=IMAGES[:2], y_val=LABELS[:2], x_test=IMAGES[:3], y_test=LABELS[:3])
    without_test = load_npz(x_val=IMAGES[:2], y_val=LABELS[:2])
    assert (len(with_test.validation), len(with_test.test), without_test.validation, len(without_test.test)) == (
        2,
        3,
        None,
        2,
    )


def test_tensors_datasets_and_loaders_yield_each_image_once():
    tensors = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS)
    dataset = TensorDataset(*tensors)
    weighted = DataLoader(dataset, sampler=WeightedRandomSampler([1, 1, 1, 1, 1, 99], 6))
    for data in (tensors, dataset, DataLoader(dataset, 4, shuffle=True, drop_last=True), weighted):
        assert_matches_reference(load_splits(data).train)
    assert load_splits(DataLoader(dataset, sampler=SubsetRandomSampler([4, 1]))).train.labels.tolist() == [2, 0]


def test_data_loader_worker_options_are_preserved():
    class WorkerInitializedDataset(
        TensorDataset
    ):  # A local class cannot be pickled, so it requires the fork start method.
        def __getitem__(self, index):
            return self.worker_tensors[0][index], self.worker_tensors[1][index]

    dataset = WorkerInitializedDataset(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS))

    def init_worker(_worker_id):
        dataset.worker_tensors = dataset.tensors

    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="fork", worker_init_fn=init_worker)
    assert_matches_reference(load_splits(loader).train)


@pytest.mark.parametrize(("name", "directory"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_idx_files_in_torchvisions_layout(tmp_path, monkeypatch, name, directory):
    raw_directory = tmp_path / directory / "raw"
    raw_directory.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw_directory / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 6, 5, 7) + IMAGES[..., 0].tobytes()
        )
        (raw_directory / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 6) + bytes(LABELS.tolist()))
    monkeypatch.setenv("FASTADV_DATA_DIR", str(tmp_path))
    splits = load_splits(name)
    assert np.array_equal(splits.test.images, IMAGES[..., :1]) and len(splits.classes) == 10


def test_cifar_files_in_the_official_layout(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()

    def write_pickle(name, content):
        (directory / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((directory / name).read_bytes()).hexdigest()]

    batch = {"data": images.reshape(6, -1), "labels": LABELS.tolist()}
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [write_pickle("data_batch_1", batch)])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [write_pickle("test_batch", batch)])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", write_pickle("batches.meta", {"label_names": ["a", "b", "c"]})[1])
    splits = load_splits("cifar10", str(tmp_path))
    assert np.array_equal(splits.train.images, images.transpose(0, 2, 3, 1)) and splits.classes == ["a", "b", "c"]


def test_a_failed_download_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [(tmp_path / "nowhere").as_uri() + "/"])
    with pytest.raises(InputError, match="--data-dir"):
        load_splits("mnist", str(tmp_path))


def test_every_prefix_of_the_stratified_order_is_balanced():
    labels = load_sample().train.labels[load_sample().train.compute_stratified_order(3)]
    for size in (20, 128, 1000):
        assert (labels[:size].bincount() - labels.bincount() * size / len(labels)).abs().max() < 2


def test_cifar100_and_svhn_files_in_the_official_layouts(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
    directory = tmp_path / "cifar-100-python"
    directory.mkdir()
    for name in ("train", "test"):
        rows = images.transpose(0, 3, 1, 2).reshape(6, -1)
        (directory / name).write_bytes(pickle.dumps({"data": rows, "fine_labels": LABELS.tolist()}))
        monkeypatch.setattr(datasets.CIFAR100, f"{name}_list", [[name, None]])
        # SVHN labels the digit 0 as 10.
        savemat(
            tmp_path / f"{name}.mat", {"X": images.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
        )
        monkeypatch.setitem(datasets.SVHN.split_list, name, ["", f"{name}.mat", None])
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": ["a", "b", "c"]}))
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", None)
    for name in ("cifar100", "svhn"):
        test = load_splits(name, str(tmp_path)).test
        assert np.array_equal(test.images, images) and test.labels.tolist() == LABELS.tolist()


def test_npz_keys_ignore_case_and_unused_arrays():
    classes = np.array([name.encode() for name in "aéz"])
    splits = load_npz(X_test=IMAGES, Y_test=LABELS, meta={"author": "unknown"}, classes=classes)
    assert_matches_reference(splits.test)
    assert splits.classes == ["a", "é", "z"]


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
def test_corrupt_npz_is_named(save_arrays):
    save_arrays("data.npz", x_train=IMAGES, y_train=LABELS)
    content = Path("data.npz").read_bytes()
    for corrupt_content in (b"", content[:400], content[:70] + bytes(200) + content[270:]):
        Path("data.npz").write_bytes(corrupt_content)
        with pytest.raises(InputError, match=r"Cannot read data\.npz"):
            load_splits("data.npz")


def test_npy_file_names_the_remedy():
    np.save("data.npy", IMAGES)
    with pytest.raises(InputError, match=r"np\.savez"):
        load_splits("data.npy")
