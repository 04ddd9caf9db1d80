import random
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import fastadv
from fastadv.data import map_datasets
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.image_folder import LoadOptions
from fastadv.data.loaders.factory import make_loader
from fastadv.data.sources import load_splits
from fastadv.errors import InputError, Interrupted
from fastadv.training.setup import prepare_job
from fastadv_kernels.rng import make_key
from tests.helpers import CPU, build_tiny_cnn, call_after_step

NOISE_SOURCES = {
    "python": random.random,
    "numpy": np.random.random,
    "torch": lambda: torch.rand(()).item(),
}


class SortedDataset(Dataset):
    """Sorted by class. Channel 0 holds the relative index, and channel 1 a value from `draw_noise`."""

    def __init__(self, length, draw_noise=float, class_count=4):
        self.length = length
        self.draw_noise = draw_noise
        self.class_count = class_count
        self.read_count = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read_count += 1
        image = torch.zeros(3, 8, 8)
        image[0] = index / self.length
        image[1] = self.draw_noise()
        return image, index * self.class_count // self.length


class SortedStream(IterableDataset):
    def __iter__(self):
        return map(SortedDataset(1000).__getitem__, range(1000))


def draw_unseeded_noise():
    return np.random.default_rng().random()


def load_test_set(data, **options):
    return load_splits(data, options=LoadOptions(test_only=True, **options)).test


def read_noise_by_index(data, batch_index, seed=0):
    """Return the noise of each item in the batch, which is a whole epoch."""
    dataset = load_splits(data).train
    loader = make_loader("torch", BatchSampler(dataset, len(dataset), seed), CPU)
    loader.prepare(batch_index)
    images, labels = loader.get_batch(torch.tensor(batch_index), make_key(0, "cpu"), 0)
    loader.close()
    order = images[:, 0, 0, 0].argsort()
    assert torch.equal(labels[order], dataset.labels)
    return images[order, 1, 0, 0]


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setattr(map_datasets, "_MAX_CACHED_BYTES", 0)


@pytest.mark.parametrize("name", NOISE_SOURCES)
def test_transforms_are_redrawn_for_each_seed_epoch_and_index(name):
    data = SortedDataset(20, NOISE_SOURCES[name])
    draws = [read_noise_by_index(data, epoch, seed) for epoch, seed in ((0, 0), (1, 0), (0, 1))]
    assert len(torch.cat(draws).unique()) == 60
    assert torch.equal(read_noise_by_index(data, 1), draws[1])


def test_workers_give_the_same_draws_and_are_the_only_readers():
    data = SortedDataset(20, NOISE_SOURCES["numpy"])
    worker_noise = read_noise_by_index(DataLoader(data, num_workers=2), 1)
    assert data.read_count == 0
    assert torch.equal(worker_noise, read_noise_by_index(data, 1))


@pytest.mark.parametrize("name", NOISE_SOURCES)
def test_reading_preserves_the_global_generators(name):
    def draw_after(action):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        action()
        return NOISE_SOURCES[name]()

    assert draw_after(lambda: read_noise_by_index(SortedDataset(8, NOISE_SOURCES[name]), 0)) == draw_after(float)


def test_randomness_in_a_single_item_is_found():
    data = ConcatDataset([SortedDataset(1), SortedDataset(1, random.random), SortedDataset(300)])
    assert load_splits(data).train.images.reader.is_random


def test_transforms_with_their_own_generator_are_redrawn_too():
    data = SortedDataset(8, draw_unseeded_noise)
    assert not torch.equal(read_noise_by_index(data, 0), read_noise_by_index(data, 1))
    assert load_splits(data).train.compute_fingerprint() == load_splits(data).train.compute_fingerprint()


def test_small_deterministic_data_is_resident_and_random_data_is_streamed():
    def select_loader(data):
        return prepare_job("fgsm", build_tiny_cnn(), data, {"eps": 0.1, "device": "cpu"}).config.loader

    assert [select_loader(SortedDataset(40, draw)) for draw in (float, random.random)] == ["resident", "torch"]
    with pytest.raises(InputError, match="random transforms only once"):
        make_loader("resident", BatchSampler(load_splits(SortedDataset(8, random.random)).train, 4, 0), CPU)


@pytest.mark.usefixtures("no_cache")
@pytest.mark.parametrize("draw_noise", [float, random.random, draw_unseeded_noise])
def test_evaluated_pixels_are_the_same_on_every_read(draw_noise):
    test_set = load_test_set(SortedDataset(300, draw_noise))
    rows = torch.tensor([299, 3, 256])
    assert torch.equal(test_set[rows].to_batch().images, test_set.to_batch().images[rows])


@pytest.mark.usefixtures("no_cache")
def test_data_that_changes_during_evaluation_is_refused():
    data = SortedDataset(20)
    test_set = load_test_set(data)
    data.draw_noise = lambda: 0.5
    with pytest.raises(InputError, match="pixels changed between reads"):
        test_set.to_batch()
    data.class_count = 2
    with pytest.raises(InputError, match="labels changed between reads"):
        test_set.to_batch()


@pytest.mark.usefixtures("no_cache")
def test_streamed_evaluation_equals_that_of_tensors():
    data = SortedDataset(40)
    tensors = default_collate([data[index] for index in range(40)])
    assert not isinstance(load_test_set(data).images, torch.Tensor)
    model = build_tiny_cnn()
    streamed, resident = (fastadv.evaluate(model, source, attack="fgsm", eps=0.01) for source in (data, tensors))
    assert streamed.per_class == resident.per_class


@pytest.mark.parametrize("limit", [8, 200])
def test_limit_reads_few_items_of_all_classes(limit):
    data = SortedDataset(10**9)
    test_set = load_test_set(data, limit=limit)
    test_set = test_set[test_set.select_representative_indices(limit)]
    assert data.read_count <= max(limit, 64) + 32
    assert test_set.labels.bincount().tolist() == [limit // 4] * 4
    torch.testing.assert_close(test_set.to_batch().images[:, 0, 0, 0], test_set.source_indices / 10**9)


def test_limit_is_unbiased_when_classes_outnumber_it():
    test_set = load_test_set(SortedDataset(10**6, class_count=1000), limit=16)
    assert 300 < test_set.labels[test_set.select_representative_indices(16)].float().mean() < 700


def test_limit_selects_what_it_would_from_arrays_if_targets_are_right():
    data = SortedDataset(1000)
    data.targets = [index // 250 for index in range(1000)]
    arrays = load_test_set((torch.zeros(1000, 1, 5, 5), torch.tensor(data.targets)))
    assert torch.equal(load_test_set(data, limit=12).source_indices, arrays.select_representative_indices(12))
    data.targets = np.random.default_rng(0).integers(4, size=1000)
    assert load_test_set(data, limit=12).labels.bincount().tolist() == [16] * 4


def test_limit_samples_a_sorted_stream_uniformly():
    test_set = load_test_set(SortedStream(), limit=100)
    assert len(test_set) == 100 and test_set.labels.bincount(minlength=4).min() >= 12
    torch.testing.assert_close(test_set.to_batch().images[:, 0, 0, 0], test_set.source_indices / 1000)


def test_limit_does_not_subsample_tensors():
    data = TensorDataset(torch.rand(500, 1, 5, 5), torch.arange(500) % 2)
    assert len(load_test_set(data, limit=8)) == 500


def test_limited_training_reads_few_items():
    data = SortedDataset(10**9)
    job = prepare_job("fgsm", build_tiny_cnn(), data, {"eps": 0.1, "limit": 8, "device": "cpu"})
    assert len(job.train_set) == 8 and job.train_set.labels.unique().tolist() == [0, 1, 2, 3]
    assert data.read_count < 200


def test_resume_of_a_run_that_read_its_dataset_whole_does_so_again():
    data = SortedDataset(400)
    flags = {"eps": 0.1, "limit": 8, "device": "cpu"}
    tensors = default_collate([data[index] for index in range(400)])
    fingerprint = prepare_job("fgsm", build_tiny_cnn(), tensors, flags).data_fingerprint
    job = prepare_job("fgsm", build_tiny_cnn(), data, flags, data_fingerprint=fingerprint)
    assert job.data_fingerprint == fingerprint


@pytest.mark.parametrize("limit", [None, 32])
def test_streamed_run_resumes_exactly(limit, monkeypatch):
    def make_arguments():
        return {"model": build_tiny_cnn(), "data": SortedDataset(200 if limit else 36, NOISE_SOURCES["torch"])}

    options = {"eps": 0.01, "epochs": 2, "batch_size": 8, "limit": limit, "device": "cpu"}
    uninterrupted = fastadv.train("fgsm", **make_arguments(), **options)
    with monkeypatch.context() as patch:
        call_after_step(patch, 5, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train("fgsm", out="run", **make_arguments(), **options)
    runs = uninterrupted, fastadv.resume("run", **make_arguments())
    torch.testing.assert_close(*(load_file(run.path / "last.safetensors") for run in runs), rtol=0, atol=0)
