import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastadv.data.sources import load_splits
from fastadv.distributed import DistributedContext
from fastadv.errors import InputError
from tests.helpers import write_image_folder

DATASET = TensorDataset(torch.arange(7).view(7, 1, 1, 1).expand(7, 1, 5, 5) / 10, torch.arange(7))
ALL_INDICES = list(range(7))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, ALL_INDICES),
        ({"batch_size": None}, ALL_INDICES),
        ({"sampler": SubsetRandomSampler([4, 1])}, [1, 4]),
        ({"sampler": torch.tensor([5, 2, 5])}, [2, 5]),
        ({"sampler": itertools.cycle([6, 3])}, [3, 6]),
        ({"sampler": RandomSampler(range(3))}, [0, 1, 2]),
        ({"sampler": RandomSampler(DATASET, replacement=True, num_samples=2)}, ALL_INDICES),
        ({"sampler": WeightedRandomSampler([1e-9, 0, 0, 0, 0, 9, 0], 6)}, [0, 5]),
        ({"sampler": DistributedSampler(DATASET, 2, 1, drop_last=True)}, ALL_INDICES),
        ({"batch_sampler": [[6, 0], [2]]}, [0, 2, 6]),
        ({"batch_sampler": BatchSampler(SubsetRandomSampler([1, 3, 5]), 2, drop_last=True)}, [1, 3, 5]),
        ({"batch_sampler": BatchSampler(DistributedSampler(DATASET, 2, 0), 2, drop_last=False)}, ALL_INDICES),
        ({"batch_size": None, "sampler": BatchSampler([1, 3, 5], 2, drop_last=False)}, [1, 3, 5]),
    ],
)
def test_data_loader_yields_each_selectable_sample_once(options, expected):
    images, labels = load_splits(DataLoader(DATASET, **options)).train.to_batch()
    assert labels.tolist() == expected
    assert torch.equal(images, DATASET.tensors[0][expected])


def test_sampler_indexes_into_subset():
    assert load_splits(DataLoader(Subset(DATASET, [6, 4, 2]), sampler=[0, 2])).train.labels.tolist() == [6, 2]


def test_shards_of_custom_sampler_are_merged_across_ranks(monkeypatch):
    monkeypatch.setattr(DistributedContext, "all_gather", lambda _, indices: [indices, {1, 3}])
    assert load_splits(DataLoader(DATASET, sampler=[0, 2])).train.labels.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([{"photo": torch.zeros(1, 5, 5), "label": 0}] * 4, "Cannot find the image among the fields of an item: photo"),
        ([torch.zeros(1, 5, 5)] * 4, "one is a Tensor"),
        ([(torch.zeros(1, 5, 5), "cat")] * 4, "class index"),
        ([(torch.zeros(1, 5, side), 0) for side in (5, 6, 7)], "one size"),
        ([(torch.full((1, 5, 5), -1.0), 0)] * 4, "Undo the normalisation"),
        ([(Image.new("I;16", (5, 5)), 0)] * 4, "mode I;16"),
        ([], "no samples"),
    ],
)
def test_unusable_items_are_rejected(items, message):
    with pytest.raises(InputError, match=message):
        load_splits(items)


def test_paths_follow_the_samples_of_a_torchvision_image_folder():
    write_image_folder("images", {"a": 4, "b": 4})
    image_folder = ImageFolder("images", transforms.PILToTensor())
    combined = ConcatDataset([Subset(image_folder, torch.tensor([7, 0, 5])), image_folder])
    loader = DataLoader(combined, 2, sampler=SubsetRandomSampler([9, 0, 2, 4]))
    dataset = load_splits(loader).train[torch.tensor([3, 0, 1])]
    assert dataset.paths.tolist() == ["images/b/2.png", "images/b/3.png", "images/b/1.png"]
    for path, pixels in zip(dataset.paths, dataset.images, strict=True):
        np.testing.assert_array_equal(pixels, Image.open(path))
    assert dataset.convert_images((8, 8), 1).paths.tolist() == dataset.paths.tolist()

    reversing_loader = DataLoader(image_folder, 2, collate_fn=lambda samples: default_collate(samples[::-1]))
    assert load_splits(reversing_loader).train.paths is None
