"""Every form of data must give the pixels, labels and figures of the same images in a directory."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder

import fastadv
from fastadv.data import file_validation, image_folder
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.image_folder import LoadOptions
from fastadv.data.loaders.factory import make_loader
from fastadv.data.resize_rule import ResizeRule
from fastadv.data.sources import has_encoded_images, load_splits
from fastadv.errors import InputError
from fastadv_kernels.rng import make_key
from tests.helpers import CPU, build_tiny_cnn, make_smooth_image, needs_dali, write_image_folder

CLASSES = ["ant", "bee", "fly"]
SPLITS = ("train", "test")


@pytest.fixture(autouse=True)
def _write_photos(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTADV_DATA_DIR", str(tmp_path / "cache"))
    for index in range(36):
        path = Path("photos", SPLITS[index // 24], CLASSES[index % 3], f"{index:02}.{'png' if index % 2 else 'jpg'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        make_smooth_image(index, 12 + index % 5, 17 - index % 4).save(path)


def list_files(split):
    return [(path, CLASSES.index(path.parent.name)) for path in sorted(Path("photos", split).glob("*/*"))]


def make_csv_rows():
    rows = [[str(path), CLASSES[label], split] for split in SPLITS for path, label in list_files(split)]
    return [["path", "label", "split"], *rows]


def write_csv(rows=None, delimiter=",", line_end="\n", encoding="utf-8"):
    text = line_end.join(delimiter.join(row) for row in rows or make_csv_rows())
    Path("data.csv").write_bytes(text.encode(encoding))
    return "data.csv"


def write_shards(make_label=lambda label: {"cls": label}, splits=SPLITS):
    webdataset = pytest.importorskip("webdataset")
    Path("shards").mkdir()
    for split in splits:
        with webdataset.ShardWriter(f"shards/{split}-%03d.tar", maxcount=10, verbose=0) as writer:
            for path, label in reversed(list_files(split)):
                writer.write({"__key__": path.stem, path.suffix[1:]: path.read_bytes(), **make_label(label)})
    return "shards"


def make_dataset_dict():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})

    def make_split(split):
        rows = [{"img": {"bytes": path.read_bytes()}, "label": label} for path, label in list_files(split)]
        # Selecting adds an index mapping, which the reader must follow.
        return datasets.Dataset.from_list(rows[::-1], features).select(reversed(range(len(rows))))

    return datasets.DatasetDict({split: make_split(split) for split in SPLITS})


def write_parquet(dataset_dict=None):
    for split, dataset in (dataset_dict or make_dataset_dict()).items():
        for index in range(2):
            dataset.shard(2, index, contiguous=True).to_parquet(f"hub/data/{split}-0000{index}-of-00002.parquet")
    return "hub"


def make_dict_items():
    return {
        split: [{"label": label, "image": Image.open(path).copy()} for path, label in list_files(split)]
        for split in SPLITS
    }


FORMS = {
    "csv": write_csv,
    "shards": write_shards,
    "json-shards": lambda: write_shards(lambda label: {"json": {"label": CLASSES[label]}}) + "/*.tar",
    "parquet": write_parquet,
    "dataset-dict": make_dataset_dict,
    "image-folder": lambda: {split: ImageFolder(f"photos/{split}") for split in SPLITS},
    "dict-items": make_dict_items,
}


def assert_same_images(dataset, expected):
    """The order may differ only where it does not affect the order of training."""
    batches = [data[data.compute_stratified_order(0)].to_batch() for data in (dataset, expected)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def list_samples(dataset):
    return sorted(zip(dataset.labels.tolist(), dataset.read_pixels().flatten(1).tolist(), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_form_gives_the_pixels_of_the_directory(form):
    data = FORMS[form]()
    assert has_encoded_images(data)
    for options in (
        LoadOptions(size=(8, 10)),
        LoadOptions(size=(8, 8), channels=1, resize_rule=ResizeRule(10, "bicubic")),
    ):
        splits, expected = (load_splits(source, options=options) for source in (data, "photos"))
        assert_same_images(splits.train, expected.train)
        assert list_samples(splits.test) == list_samples(expected.test)
        assert splits.test.get_source_size() == expected.test.get_source_size()
    assert splits.classes == (["0", "1", "2"] if form in ("shards", "dict-items") else CLASSES)


def compute_figures(data):
    options = {"eps": 0.01, "device": "cpu", "image_size": 8}
    run = fastadv.train("fgsm", model=build_tiny_cnn(classes=3), data=data, epochs=2, batch_size=8, **options)
    result = fastadv.evaluate(run.path, data, model=build_tiny_cnn(classes=3), attack="fgsm", **options)
    weights = load_file(run.path / "last.safetensors")
    return weights, result.n, result.clean_accuracy, result.robust_accuracy


def test_every_form_gives_the_weights_and_figures_of_the_directory():
    expected = compute_figures("photos")
    for form in ("csv", "shards", "parquet", "dataset-dict", "image-folder"):
        torch.testing.assert_close(compute_figures(FORMS[form]()), expected, rtol=0, atol=0)


@needs_dali
@pytest.mark.parametrize("form", ["shards", "dataset-dict"])
def test_dali_decodes_embedded_files(form):
    def load_batch(data):
        loader = make_loader("dali", BatchSampler(load_splits(data).train, 24, 0), CPU)
        loader.prepare(0)
        loader.close()
        return loader.get_batch(torch.tensor(0), make_key(0, "cpu"), 0)

    torch.testing.assert_close(load_batch(FORMS[form]()), load_batch("photos"), rtol=0, atol=0)


def edit_rows(edit_row):
    header, *rows = make_csv_rows()
    return [header, *map(edit_row, rows)]


CSV_VARIANTS = {
    "semicolons": lambda: write_csv(delimiter=";", line_end="\r\n"),
    "byte-order-mark": lambda: write_csv(encoding="utf-8-sig"),
    "unicode-text": lambda: write_csv(delimiter="\t", encoding="utf-16"),
    "carriage-returns": lambda: write_csv(line_end="\r"),
    "spaces": lambda: write_csv(delimiter=" , "),
    "sep-line": lambda: write_csv([["sep=;"], *make_csv_rows()], ";"),
    "header-case": lambda: write_csv([["File Name", "CLASS", "Split"], *make_csv_rows()[1:]]),
    "empty-rows": lambda: write_csv([[], ["", "", ""], *make_csv_rows(), [" "], ["", "", ""]], ";"),
    "extra-columns": lambda: write_csv([["", *row, '"a, b; c"', ""] for row in make_csv_rows()]),
    "quotes": lambda: write_csv([[f'"{cell}"' for cell in row] for row in make_csv_rows()]),
    "windows-paths": lambda: write_csv(edit_rows(lambda row: [".\\" + row[0].replace("/", "\\"), *row[1:]])),
    "absolute-paths": lambda: write_csv(edit_rows(lambda row: [str(Path(row[0]).absolute()), *row[1:]])),
    "split-names": lambda: write_csv(edit_rows(lambda row: [*row[:2], f"{row[2].title()}ing"])),
    "decimal-labels": lambda: write_csv(edit_rows(lambda row: [row[0], f"{CLASSES.index(row[1])}.0", row[2]])),
    "reordered-and-repeated": lambda: write_csv([*make_csv_rows()[:3], *make_csv_rows()[:0:-1]]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_spreadsheet_variants_give_the_clean_files_result(variant, monkeypatch):
    path = Path(CSV_VARIANTS[variant]()).absolute()
    expected = load_splits("photos")
    monkeypatch.chdir("photos")
    splits = load_splits(path)
    for dataset, expected_dataset in ((splits.train, expected.train), (splits.test, expected.test)):
        assert dataset.compute_fingerprint() == expected_dataset.compute_fingerprint()
        assert dataset.paths.tolist() == expected_dataset.paths.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("path,label", "no labeled images"),
        ("FILE,ant", "Cannot find the path column"),
        ("path,kind\nFILE,ant", "Cannot find the label column"),
        ("path,label,class\nFILE,0,ant", "several label columns: label, class"),
        ("path,label\nFILE,ant,bee", "line 2 has more cells"),
        ("path,label\n\nFILE,", "line 3 has no label"),
        ("path,label,split\nFILE,ant,holdout", "the split 'holdout'"),
        ("path,label,split\nFILE,ant,train\nFILE,ant,test", "lines 2 and 3"),
        ("path,label\nFILE,ant\nb.png,Ant", "'Ant' and 'ant'"),
        ("path,label\nFILE,-1", "the label -1"),
        ("path,label\n00.jpg,ant", "start at the CSV file's directory"),
        ("path,label\nFILE,ant\nmissing.png,bee", "missing.png"),
        ("path,label\nFILE,guêpe", "CSV UTF-8"),
    ],
)
def test_ambiguous_csv_is_rejected(text, message):
    Path("data.csv").write_text(text.replace("FILE", "photos/train/ant/00.jpg"), "cp1252")
    with pytest.raises(InputError, match=message):
        load_splits("data.csv")


def test_integer_labels_are_indices_and_not_sorted_as_text():
    write_csv(edit_rows(lambda row: [row[0], {"ant": "10", "bee": "2", "fly": "0"}[row[1]], row[2]]))
    train_set = load_splits("data.csv").train
    labels = {Path(path).parent.name: label for path, label in zip(train_set.paths, train_set.labels, strict=True)}
    assert labels == {"ant": 10, "bee": 2, "fly": 0}


@pytest.mark.parametrize("form", ["csv", "shards", "parquet"])
def test_unsplit_form_holds_out_the_directorys_images_and_finds_them_again(form):
    data = FORMS[form]()
    if form == "csv":
        write_csv([row[:2] for row in make_csv_rows() if row[2] != "test"])
    else:
        data += "/**/train-*"
    splits = load_splits(data)
    assert_same_images(splits.test, load_splits("photos/train").test)
    reloaded = load_splits(data, options=LoadOptions(test_only=True, test_files=splits.test_files))
    assert sorted(reloaded.test.paths) == sorted(splits.test.paths) and len(splits.test) == 5
    assert len(load_splits(data, options=LoadOptions(hold_out=False)).train) == 24


def test_unlabeled_hub_split_is_ignored():
    dataset_dict = make_dataset_dict()
    dataset_dict["validation"] = dataset_dict["test"].select(range(6))
    dataset_dict["test"] = dataset_dict["test"].map(lambda _: {"label": -1})
    for data in (dataset_dict, write_parquet(dataset_dict)):
        assert len(load_splits(data, options=LoadOptions(test_only=True)).test) == 6


def test_rewritten_parquet_is_not_read_from_the_cache():
    dataset = make_dataset_dict()["test"]
    for row_count in (12, 5):
        dataset.select(range(row_count)).to_parquet("test[1].parquet")
        assert len(load_splits("test[1].parquet").test) == row_count


def test_hugging_face_transform_is_applied():
    def transform(batch):
        return {"pixel_values": [torch.rand(3, 4, 4) for _ in batch["img"]], "label": batch["label"]}

    splits = load_splits(make_dataset_dict().with_transform(transform))
    assert splits.train.shape == (3, 4, 4) and splits.train.images.reader.is_random and splits.classes == CLASSES


def test_damaged_or_unlabeled_shards_are_named():
    shard = Path(write_shards(), "test-000.tar")
    content = shard.read_bytes()
    with tarfile.open(shard) as archive:
        sample_offset = archive.getmembers()[4].offset
    for length in (100, sample_offset, sample_offset + 2100):
        shard.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"test-000\.tar"):
            load_splits("shards")
    with pytest.raises(InputError, match="Extract an archive of class directories"):
        load_splits(shutil.make_archive("photos", "tar", "photos"))
    with pytest.raises(InputError, match="is compressed"):
        load_splits(shutil.make_archive("photos", "gztar", "photos"))


def test_archive_inside_an_image_directory_is_ignored():
    shutil.move(shutil.make_archive("archive", "tar", "photos"), "photos")
    assert len(load_splits("photos").train) == 24


@pytest.mark.parametrize("name", ["data.json", "data.pt", "photos/train/ant/00.jpg"])
def test_unknown_file_gets_the_accepted_forms(name):
    Path(name).write_text(json.dumps({}))
    with pytest.raises(InputError, match=r"\.csv.*\.npz.*\.parquet.*\.tar"):
        load_splits(name)


def test_medmnist_keys_give_the_pixels_of_the_directory():
    expected = load_splits("photos")
    arrays = {}
    for split, dataset in (("train", expected.train), ("val", expected.test[:3]), ("test", expected.test)):
        arrays |= {f"{split}_images": dataset.read_pixels(), f"{split}_labels": dataset.labels[:, None].byte()}
    np.savez("data.npz", **{name: tensor.numpy() for name, tensor in arrays.items()})
    splits = load_splits("data.npz")
    assert_same_images(splits.train, expected.train)
    assert_same_images(splits.test, expected.test)
    assert len(splits.validation) == 3


def test_limited_evaluation_checks_only_the_start_of_the_test_order(monkeypatch):
    write_image_folder("many/test", {"a": 30, "b": 10}, side=4)
    expected = load_splits("many").test
    inspected_paths = []
    inspect_image = file_validation.inspect_image
    monkeypatch.setattr(
        file_validation, "inspect_image", lambda path: inspected_paths.append(path) or inspect_image(path)
    )
    monkeypatch.setattr(image_folder, "_MIN_LIMITED_FILE_COUNT", 2)
    test_set = load_splits("many", options=LoadOptions(test_only=True, limit=4)).test
    assert test_set.paths.tolist() == inspected_paths == expected.paths[:8].tolist()
