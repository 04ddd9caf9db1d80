from dataclasses import replace

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from fastadv.data.class_matching import map_class_names, remap_labels
from fastadv.data.image_folder import LoadOptions
from fastadv.data.sources import load_splits
from fastadv.errors import InputError
from tests.helpers import write_image_folder

DIGITS = list("0123456789")
ZERO_TO_ELEVEN = list(map(str, range(12)))
ONE_TO_TEN_AS_TEXT = sorted(map(str, range(1, 11)))


@pytest.mark.parametrize(
    ("data_classes", "model_classes", "from_directories", "expected"),
    [
        (["cat", "dog"], ["dog", "ant", "cat"], True, [2, 0]),
        (["Cat", "polar_bear"], ["polar bear", "cat"], True, [1, 0]),
        (["A", "a"], ["a", "A"], True, [1, 0]),
        (sorted(ZERO_TO_ELEVEN), ZERO_TO_ELEVEN, True, [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]),
        (["01", "03"], DIGITS, True, [1, 3]),
        (["1", "3"], 10, True, [1, 3]),
        (["cat", "dog"], 2, True, [0, 1]),
        (["0", "1"], 1000, False, [0, 1]),
        (["0", "1"], ["dog", "cat"], False, [0, 1]),
        (["dog", "cat"], ["0", "1"], False, [0, 1]),
    ],
)
def test_classes_map_to_model_outputs(data_classes, model_classes, from_directories, expected):
    assert map_class_names(data_classes, model_classes, from_directories=from_directories) == expected


@pytest.mark.parametrize(
    ("data_classes", "model_classes", "from_directories", "message"),
    [
        (["ants", "bees"], 1000, True, "1,000 outputs.*2 classes.*--classes"),
        (ONE_TO_TEN_AS_TEXT, 10, True, "as text.*--classes"),
        (ONE_TO_TEN_AS_TEXT, DIGITS, True, "reach 10.*--classes"),
        (["cat", "dog"], ["0", "1"], True, "'cat'.*--classes"),
        (["cat", "fox"], ["cat", "dog"], True, "'fox'"),
        (["CAT"], ["cat", "Cat"], True, "'CAT'"),
        (["crane"], ["crane", "crane"], True, "repeat"),
        (DIGITS, ONE_TO_TEN_AS_TEXT, False, "'0'"),
        (DIGITS, 9, False, "reach 9"),
    ],
)
def test_ambiguous_classes_are_rejected(data_classes, model_classes, from_directories, message):
    with pytest.raises(InputError, match=message):
        map_class_names(data_classes, model_classes, from_directories=from_directories)


def test_remapping_ignores_classes_of_other_splits():
    write_image_folder("data/train", {"a": 1, "b": 1, "c": 1})
    write_image_folder("data/test", {"b": 1, "c": 2})
    splits = load_splits("data", options=LoadOptions(test_only=True))
    assert remap_labels(splits.test, splits, ["c", "x", "b"]).labels.bincount().tolist() == [2, 0, 1]
    assert remap_labels(splits.test, splits, 3).labels.bincount().tolist() == [0, 1, 2]
    indexed_splits = replace(splits, from_directories=False)
    assert torch.equal(remap_labels(splits.test, indexed_splits, DIGITS).labels, splits.test.labels)


def test_class_directories_match_across_case():
    write_image_folder("data/train", {"Dog": 2, "cat": 3})
    write_image_folder("data/test", {"Cat": 1, "dog": 2})
    splits = load_splits("data")
    assert splits.classes == ["Dog", "cat"]
    assert splits.test.labels.bincount().tolist() == [2, 1]


@pytest.mark.parametrize("test_counts", [{"0": 1, "1": 1}, {"cats": 1, "dog": 1}])
def test_renamed_class_directories_are_rejected(test_counts):
    write_image_folder("data/train", {"cat": 2, "dog": 2})
    write_image_folder("data/test", test_counts)
    with pytest.raises(InputError, match="same name in every split"):
        load_splits("data")


def test_torchvision_image_folders_match_by_name():
    write_image_folder("train", {"a": 1, "b": 1, "c": 1})
    write_image_folder("test", {"b": 1, "c": 2})
    train_set = ImageFolder("train", ToTensor())
    test_set = ImageFolder("test", ToTensor())
    splits = load_splits({"test": DataLoader(Subset(test_set, [0, 2])), "train": train_set})
    assert splits.classes == ["a", "b", "c"]
    assert splits.test.labels.tolist() == [1, 2]
    assert splits.from_directories
    with pytest.raises(InputError, match="ConcatDataset"):
        load_splits(ConcatDataset([train_set, test_set]))
