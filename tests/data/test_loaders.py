import signal

import pytest
import torch
from safetensors.torch import load_file

import fastadv
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.image_folder import LoadOptions
from fastadv.data.loaders import factory
from fastadv.data.sources import load_splits
from fastadv.diagnostics import loader_parity
from fastadv.distributed import DistributedContext
from fastadv.errors import InputError, Interrupted
from fastadv.training.setup import prepare_job
from fastadv_kernels.rng import STEP, make_key, offset_key
from tests.helpers import CPU, LOADERS, call_after_step, make_random_dataset, needs_dali, write_image_folder


def load_batches(name, sampler, batch_indices):
    loader = factory.make_loader(name, sampler, CPU)
    batches = []
    for index in batch_indices:
        loader.prepare(index)
        images, labels = loader.get_batch(torch.tensor(index), offset_key(make_key(0, "cpu"), STEP, index), 0)
        batches.append((images, labels.clone()))
    loader.close()
    return batches


@pytest.mark.parametrize("name", LOADERS)
def test_ranks_shard_a_new_global_permutation_each_epoch(name):
    data = make_random_dataset(3000, side=2)
    sampled_indices = []
    data.labels.copy_(torch.arange(3000))
    for rank in range(2):
        for images, sample_indices in load_batches(
            name, BatchSampler(data, 700, 0, distributed_context=DistributedContext(rank, 2)), range(8)
        ):
            assert torch.equal(images, data[sample_indices].to_batch().images)
            sampled_indices.append(sample_indices)
    first_epoch, second_epoch = torch.stack(sampled_indices).view(2, 2, 4, -1).unbind(1)
    assert len(first_epoch.unique()) == len(second_epoch.unique()) == 2800 and not torch.equal(
        first_epoch, second_epoch
    )
    assert first_epoch[0, 0].max() > 2900, "a buffer of 1,024 would not reach the end of the data"


@pytest.mark.parametrize("name", LOADERS[1:])
def test_array_augmentation_is_identical_across_loaders(name):
    sampler = BatchSampler(make_random_dataset(40), 8, 3, padding=2, flip=True)
    torch.testing.assert_close(
        load_batches(name, sampler, range(3, 7)), load_batches("resident", sampler, range(3, 7)), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", LOADERS[1:])
def test_random_crops_are_independent_of_world_size(name):
    write_image_folder("data", {"a": 10, "b": 10}, side=40)
    data = load_splits("data", options=LoadOptions(size=(16, 16))).train
    global_batch, *shards = (
        load_batches(name, BatchSampler(data, 16, 0, flip=True, crop_scale=0.3, distributed_context=context), [1])[0][0]
        for context in (DistributedContext(), DistributedContext(0, 2), DistributedContext(1, 2))
    )
    assert torch.equal(global_batch, torch.cat(shards))
    assert (global_batch - load_batches(name, BatchSampler(data, 16, 0), [1])[0][0]).abs().mean(
        (1, 2, 3)
    ).median() > 0.02


@needs_dali
def test_dali_matches_the_torch_loader(device):
    assert loader_parity.measure_loader_difference(device) < loader_parity.TOLERANCE


@pytest.mark.parametrize("name", LOADERS[1:])
@pytest.mark.thorough
def test_streamed_run_resumes_exactly_and_evaluates_each_image_once(name, monkeypatch):
    write_image_folder("data/train", {"a": 20, "b": 20}, side=70)
    write_image_folder("data/val", {"a": 130, "b": 131}, side=12)
    options = {
        "data": "data",
        "model": "compact",
        "epochs": 3,
        "batch_size": 8,
        "lr": 0.01,
        "loader": name,
        "limit": 30,
    }
    uninterrupted = fastadv.train("sads", device="cpu", **options)
    with monkeypatch.context() as patch:
        call_after_step(patch, 5, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train("sads", out="run", device="cpu", **options)
    weights = (load_file(run.path / "last.safetensors") for run in (uninterrupted, fastadv.resume("run")))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    result = fastadv.evaluate(uninterrupted, attack="fgsm", loader=name, batch_size=40)
    assert [row["n"] for row in result.per_class] == [130, 131]


def test_default_loader_depends_on_source_and_image_size(monkeypatch):
    write_image_folder("small", {"a": 5, "b": 5}, side=32)
    write_image_folder("large", {"a": 5, "b": 5}, side=80)

    def resolve_loader(data, **overrides):
        return prepare_job("sads", "compact", data, overrides).config.loader

    monkeypatch.setattr(factory, "has_dali", lambda: True)
    assert [resolve_loader(data) for data in ("sample", "small", "large")] == ["resident", "resident", "dali"]
    monkeypatch.setattr(factory, "has_dali", lambda: False)
    assert resolve_loader("large") == "torch"
    with pytest.raises(InputError, match=r"fastadv\[dali\]"):
        resolve_loader("large", loader="dali")
