"""Augmentation, extra data and class balancing, as the training step receives them."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import one_hot

import fastadv
from fastadv.cli import main
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.data.batch_sampler import BatchSampler
from fastadv.data.dataset import Batch, ImageDataset
from fastadv.data.sources import load_splits
from fastadv.distributed import DistributedContext
from fastadv.errors import InputError, Interrupted
from fastadv.methods import METHODS
from fastadv.training.batch_pipeline import build_batch_pipeline, build_sampler
from fastadv.training.config import TrainingConfig
from fastadv.training.engine import Engine
from fastadv.training.setup import prepare_job
from fastadv_kernels.rng import FIRST_ROW, STEP, make_key, offset_key
from tests.helpers import (
    COMPILED,
    CPU,
    SMALL_CNN,
    TRACED,
    build_tiny_cnn,
    call_after_step,
    flatten_weights,
    make_engine,
    make_random_dataset,
    write_image_folder,
)

AUGMENTATIONS = ("crop", "flip", "cutout", "cutmix", "color-jitter")
EVERY_OPTION = {
    "augment": AUGMENTATIONS,
    "crop_padding": 1,
    "flip": True,
    "class_balanced": True,
    "extra_data": "extra",
}


def load_batches(config, dataset, extra_set, batch_count, rank=0, world_size=1):
    sampler = replace(build_sampler(dataset, config), distributed_context=DistributedContext(rank, world_size))
    loader = build_batch_pipeline(sampler, extra_set, config, build_tiny_cnn(), dataset[:2].to_batch().images)
    key = offset_key(make_key(config.seed, CPU), FIRST_ROW, sampler.local_rows.start)
    batches = []
    for index in range(batch_count):
        loader.prepare(index)
        batches.append(loader.get_batch(torch.tensor(index), offset_key(key, STEP, index), 0))
    loader.close()
    return batches


@pytest.mark.parametrize("loader", ["resident", "torch"])
@pytest.mark.parametrize(("world_size", "fraction"), [(2, 0.5), (4, 0.1), (8, 0.9)])
def test_batches_do_not_depend_on_the_world_size(loader, world_size, fraction):
    config = TrainingConfig(batch_size=16, extra_fraction=fraction, loader=loader, **EVERY_OPTION)
    arguments = config, make_random_dataset(40), make_random_dataset(70)[40:], 5
    shards = [load_batches(*arguments, rank, world_size) for rank in range(world_size)]
    for expected, *parts in zip(load_batches(*arguments), *shards, strict=True):
        assert expected.images.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(Batch(*map(torch.cat, zip(*parts, strict=True))), expected)


def test_extra_rows_have_the_set_fraction_and_cover_the_extra_set():
    labels = torch.arange(248)
    dataset = ImageDataset(labels.byte().view(-1, 1, 1, 1).expand(-1, 8, 8, 3), labels)
    config = TrainingConfig(batch_size=64, extra_data="extra", extra_fraction=0.25)
    batches = load_batches(config, dataset[:200], dataset[200:], 3)
    for images, labels in batches:
        assert torch.equal((255 * images[:, 0, 0, 0]).round().long(), labels)
        is_extra = labels >= 200
        assert is_extra.sum() == 16
        # `fgsm` attacks every other row, and `auto --even-cost` trains on a prefix.
        assert abs(is_extra[::2].sum() - 8) <= 1 and abs(is_extra[:32].sum() - 8) <= 1
    seen = torch.cat([batch.labels for batch in batches])
    assert len(seen.unique()) == len(seen)


def test_balanced_epochs_have_equal_classes_and_the_fewest_repeats():
    labels = torch.tensor([0] * 100 + [1] * 15 + [3] * 5)[torch.randperm(120)]
    sampler = BatchSampler(replace(make_random_dataset(120), labels=labels), 12, 0, class_balanced=True)
    epochs = [sampler.get_epoch_indices(epoch).flatten() for epoch in range(30)]
    assert labels[epochs[0]].bincount().tolist() == [40, 40, 0, 40]
    repeats = epochs[0].bincount(minlength=120)
    assert [set(repeats[labels == label].tolist()) for label in (0, 1, 3)] == [{0, 1}, {2, 3}, {8}]
    assert len(torch.cat(epochs).unique()) == 120


@pytest.mark.parametrize(
    "execution",
    [
        pytest.param(TRACED, id="traced"),
        pytest.param(COMPILED, id="compiled", marks=[pytest.mark.compiles, pytest.mark.slow]),
        pytest.param(replace(TRACED, cuda_graph=True), id="captured", marks=pytest.mark.gpu),
    ],
)
def test_a_replay_augments_as_eager_does(execution):
    config = TrainingConfig(epochs=2, batch_size=16, lr=0.01, extra_fraction=0.25, **EVERY_OPTION)
    device = torch.device("cuda", 0) if execution.cuda_graph else CPU
    dataset = make_random_dataset(84)
    changes = []
    for path in (EAGER_FP32, execution):
        module = build_tiny_cnn().to(device)
        initial_weights = flatten_weights(module)
        engine = Engine(METHODS["normal"](), module, dataset[:64], config, path, device, extra_set=dataset[64:])
        for _ in range(engine.total_steps):
            engine.step()
        changes.append(flatten_weights(module) - initial_weights)
    assert (changes[1] - changes[0]).norm() < 0.02 * changes[0].norm()


@pytest.mark.parametrize("name", [name for name, method_class in METHODS.items() if method_class.accepts_soft_labels])
def test_one_hot_soft_labels_train_as_class_indices_do(name):
    def compute_weight_change(convert_labels):
        engine = make_engine(METHODS[name](label_smoothing=0.1), total_steps=3, lr=0.005)
        get_batch = engine.loader.get_batch

        def get_converted_batch(*arguments):
            images, labels = get_batch(*arguments)
            return Batch(images, convert_labels(labels))

        engine.loader.get_batch = get_converted_batch
        initial_weights = flatten_weights(engine.module)
        for _ in range(3):
            engine.step()
        return flatten_weights(engine.module) - initial_weights

    expected = compute_weight_change(lambda labels: labels)
    actual = compute_weight_change(lambda labels: one_hot(labels, 4).float())
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_crop_and_flip_resolve_to_the_loader_options(small_npz):
    def resolve_options(flags, config_file=None):
        config = prepare_job("normal", SMALL_CNN, small_npz, flags, config_file).config
        return config.crop_padding, config.flip

    assert resolve_options({"augment": "crop,flip"}) == (2, True)
    assert resolve_options({"augment": "crop", "crop_padding": 3}) == (3, False)
    assert resolve_options({"augment": "crop,flip"}, {"crop_padding": 0, "flip": False}) == (2, True)


def test_extra_classes_match_by_name_and_shape_follows_the_data():
    write_image_folder("data", {"ants": 20, "bees": 20, "wasps": 20})
    write_image_folder("extra", {"Wasps": 9, "bees": 6}, side=24)
    job = prepare_job("normal", "slim-resnet", "data", {"batch_size": 8}, extra_data="extra")
    assert job.extra_set.labels.bincount().tolist() == [0, 6, 9]
    assert job.extra_set.shape == (3, 16, 16)
    write_image_folder("extra", {"moths": 3})
    with pytest.raises(InputError, match=r"--extra-data has the classes .*moths"):
        prepare_job("normal", "slim-resnet", "data", {"batch_size": 8}, extra_data="extra")


def test_held_out_images_are_never_extra_and_evaluation_refuses_extra_images(small_npz):
    splits = load_splits(small_npz)
    new_set = make_random_dataset(100, side=14, channels=1)
    sources = [splits.train, splits.test, new_set]
    extra_data = torch.cat([source.images for source in sources]), torch.cat([source.labels for source in sources])
    job = prepare_job("normal", SMALL_CNN, small_npz, {}, extra_data=extra_data)
    expected = np.concatenate([job.train_set.compute_content_hashes(), new_set.compute_content_hashes()])
    assert set(job.extra_set.compute_content_hashes()) == set(expected)
    assert len(job.test_set) == len(splits.test)

    run = fastadv.train("normal", model=SMALL_CNN, data=small_npz, extra_data=extra_data, total_steps=20, device="cpu")
    with pytest.raises(InputError, match="100 of these 100 images are the model's training images"):
        fastadv.evaluate(run, model=SMALL_CNN, data=(new_set.images, new_set.labels), attack="fgsm")
    with pytest.raises(InputError, match=r"Pass extra_data=\.\.\. again"):
        fastadv.train(config=run.config_path, model=SMALL_CNN)


def test_extra_dataset_with_random_transforms_trains_with_a_warning(small_npz, capsys):
    class NoiseDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.rand(1, 14, 14), index % 10

    run = fastadv.train("normal", model=SMALL_CNN, data=small_npz, extra_data=NoiseDataset(), total_steps=3)
    assert run.summary["steps"] == 3
    assert "cannot be detected" in capsys.readouterr().err


def test_command_line_and_library_agree_and_resume_exactly(small_npz, monkeypatch):
    extra_set = make_random_dataset(40, side=14, channels=1)
    np.savez("extra.npz", x_train=extra_set.images, y_train=extra_set.labels)
    flags = f"--data {small_npz} --model {SMALL_CNN} --total-steps 30 --batch-size 32 --device cpu --class-balanced"
    flags += f" --augment {','.join(AUGMENTATIONS)} --extra-data extra.npz --extra-fraction 1/4 --out whole"
    main(["train", "sads", *flags.split()])
    with monkeypatch.context() as patch:
        call_after_step(patch, 13, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train(config="whole/config.toml", model=SMALL_CNN, out="stopped")
    with pytest.raises(InputError, match="data has changed"):
        fastadv.resume("stopped", model=SMALL_CNN, extra_data=(extra_set.images[1:], extra_set.labels[1:]))
    run = fastadv.resume("stopped", model=SMALL_CNN)
    assert run.summary["resumed_from_step"] == 13 and "traced" in run.summary["fast_path"]
    torch.testing.assert_close(
        *(load_file(f"{name}/last.safetensors") for name in ("whole", "stopped")), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"{name} --augment cutmix", "one class per image") for name in ("mart", "gairat", "ates", "jarn")),
        ("sads --augment cutuot", "Did you mean 'cutout'?"),
        ("sads --augment flip --no-flip", "contradicts"),
        ("sads --extra-fraction 0.5", "needs --extra-data"),
        ("sads --extra-data absent.npz", "--extra-data: "),
        ("sads --extra-data DATA --extra-fraction 0.001", "is 0 images"),
    ],
)
def test_invalid_input_writes_no_file(arguments, message, small_npz, capsys, tmp_path):
    assert main(["train", *f"{arguments} --data DATA".replace("DATA", str(small_npz)).split()]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
