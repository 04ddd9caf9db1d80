"""Content hashes, representative subsets, duplicate-aware splits and memory limits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastadv.data import host_memory
from fastadv.data.arrays import make_dataset
from fastadv.data.image_folder import LoadOptions
from fastadv.data.sources import load_splits
from fastadv.data.splitting import compute_stratified_order, select_representative_indices, split_order
from fastadv.errors import InputError
from tests.helpers import load_sample, make_random_dataset, write_image_folder


def test_content_hashes_are_independent_of_container_size_and_channels():
    dataset = load_sample().test[:8]
    expected = dataset.compute_content_hashes()
    assert expected.dtype == np.uint64
    assert len(set(expected)) == 8
    converted = dataset.convert_images((12, 10), 3).convert_images((5, 5), None)
    assert converted[torch.tensor([5, 1])].compute_content_hashes().tolist() == expected[[5, 1]].tolist()
    float_rgb = make_dataset(dataset.to_batch().images.expand(-1, 3, -1, -1), torch.zeros(8))
    assert float_rgb.compute_content_hashes().tolist() == expected.tolist()
    Path("data/a").mkdir(parents=True)
    for index, pixels in enumerate(dataset.images.numpy()):
        Image.fromarray(pixels[..., 0]).save(f"data/a/{index}.png")
    files = load_splits("data", options=LoadOptions(size=(9, 9), test_only=True)).test
    assert set(files.compute_content_hashes()) == set(expected)
    assert converted.get_source_size() == files.get_source_size() == (28, 28)


def test_low_contrast_float_images_have_distinct_hashes():
    images = torch.rand(20, 1, 6, 6, generator=torch.Generator().manual_seed(0)) / 1000
    assert len(set(make_dataset(images, torch.zeros(20)).compute_content_hashes())) == 20


@pytest.mark.parametrize("count", [1, 10, 100, 1000, 5000])
def test_prefix_of_shuffled_data_is_kept(count):
    assert load_sample().test.select_representative_indices(count).tolist() == list(range(min(count, 2000)))


@pytest.mark.parametrize("count", [10, 100, 950])
@pytest.mark.parametrize("labels", [np.arange(1000) // 100, np.arange(1000) // 20 % 10], ids=["sorted", "grouped"])
def test_grouped_data_gets_stratified_subset(labels, count):
    indices = select_representative_indices(labels, count)
    assert np.bincount(labels[indices]).tolist() == [count // 10] * 10


def test_skewed_prefix_without_adjacent_repeats_gets_stratified_subset():
    labels = np.concatenate([np.arange(500) % 5, np.arange(500) % 5 + 5])
    assert np.bincount(labels[select_representative_indices(labels, 100)]).tolist() == [10] * 10


@pytest.mark.parametrize("seed", range(5))
def test_split_keeps_duplicates_on_one_side(seed):
    rng = np.random.default_rng(seed)
    order = torch.from_numpy(rng.permutation(300))
    hashes = rng.integers(150, size=300)
    first, second = split_order(order, 60, hashes)
    assert not set(hashes[first]) & set(hashes[second])
    assert sorted(first.tolist() + second.tolist()) == list(range(300))
    assert abs(len(first) - 60) <= np.bincount(hashes).max() / 2
    assert torch.equal(split_order(order, 60, np.arange(300))[0], order[:60])


def test_identical_images_cannot_be_split():
    with pytest.raises(InputError, match="identical"):
        split_order(torch.arange(9), 2, np.zeros(9))


def test_test_split_changes_only_for_duplicates():
    write_image_folder("data", {"a": 10, "b": 10}, suffix="jpg")
    paths = sorted(path.relative_to("data").as_posix() for path in Path("data").glob("*/*"))
    expected = sorted(paths[index] for index in compute_stratified_order(np.arange(20) // 10, 0)[:4])
    assert load_splits("data").test_files == expected
    for path in paths:
        shutil.copy(f"data/{path}", f"data/{path}.copy.jpg")
    splits = load_splits("data")
    assert len(splits.test) == 8
    assert not set(splits.train.compute_content_hashes()) & set(splits.test.compute_content_hashes())
    assert load_splits("data", options=LoadOptions(test_files=expected)).test_files == expected


def test_sizes_beyond_host_memory_are_rejected(monkeypatch):
    assert host_memory.get_memory_limit() > 2**28
    monkeypatch.setattr(host_memory, "get_memory_limit", lambda: 2**27)
    with pytest.raises(InputError, match=r"4\.7 GiB.*--image-size"):
        make_random_dataset(100).convert_images((4096, 4096), None)
    write_image_folder("data", {"a": 5, "b": 5})
    files = load_splits("data", options=LoadOptions(size=(4096, 4096))).train
    for read_images in (files.read_pixels, files.to_batch):
        with pytest.raises(InputError, match="--image-size"):
            read_images()
    with pytest.raises(InputError, match="Reading the Dataset"):
        load_splits([(torch.zeros(3, 32, 32), 0)] * 100_000)
