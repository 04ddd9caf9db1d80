"""Loads the data and builds the model of a run, refusing bad input before anything is written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastadv.attacks.surrogate import GradientDiagnostics, diagnose_gradients, require_gradients
from fastadv.config_parsing import parse_duration, serialize_options
from fastadv.data.dataset import ImageDataset, Splits
from fastadv.data.image_files import ImageFiles
from fastadv.data.image_folder import LoadOptions, parse_image_size
from fastadv.data.loaders.factory import require_dali, select_default_loader
from fastadv.data.preprocessor import get_white_level
from fastadv.data.sources import has_encoded_images, load_splits
from fastadv.device import TYPICAL_FLOP_RATE, select_device, should_compile
from fastadv.distributed import get_distributed_context
from fastadv.errors import InputError, require
from fastadv.instrumentation.model_analysis import count_forward_flops, require_logits
from fastadv.methods import Method
from fastadv.models.adapter import copy_model
from fastadv.models.factory import build_model
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.pretrained import PretrainedInput, get_pretrained_input
from fastadv.models.weight_files import read_weights, resolve_normalization
from fastadv.models.weights import load_weights
from fastadv.training.auto_defaults import DatasetInfo
from fastadv.training.config import TrainingConfig
from fastadv.training.config_resolution import FINE_TUNING_LR, Layer, resolve_config
from fastadv.training.data_splits import TrainingSplit, select_test_set, split_validation_set, was_read_whole
from fastadv.training.extra_data import load_extra_set
from fastadv.training.method_selection import identify_method
from fastadv.training.tensorboard import require_tensorboard
from fastadv.training.user_options import add_weights_metadata, collect_user_layers, describe_data
from fastadv.types import Shape

_DIAGNOSIS_SAMPLE_COUNT = 16
_EXTRA_FINGERPRINT_SEPARATOR = "+"
_FINE_TUNING_RELATIVE_LR = 0.04


@dataclass(frozen=True)
class Job:
    method_name: str
    method: Method
    config: TrainingConfig
    model: NormalizedModel
    device: torch.device
    train_set: ImageDataset
    validation_set: ImageDataset
    extra_set: ImageDataset | None
    test_set: ImageDataset | None
    """The images of the final estimate."""
    training_image_hashes: np.ndarray
    gradient_diagnostics: GradientDiagnostics
    """Of the initial weights."""
    splits: Splits
    data: Any
    """The `data` argument, unchanged."""
    extra_data: Any
    """The source of `extra_set`."""
    model_factory: Callable[[], str | nn.Module]
    """Returns an untrained copy of the user's model, for a teacher's weights."""

    @property
    def data_fingerprint(self) -> str:
        fingerprint = TrainingSplit(self.train_set, self.validation_set).compute_fingerprint()
        if self.extra_set:
            fingerprint += _EXTRA_FINGERPRINT_SEPARATOR + self.extra_set.compute_fingerprint()
        return fingerprint

    def estimate_flops(self) -> float:
        return _estimate_flops(self.config, self.method, self.model, self.train_set, self.device)

    @property
    def frozen_runs(self) -> dict[str, str | dict[str, Any]]:
        return self.method.frozen_runs(grey=self.model.shape[0] == 1)

    def serialize_config(self) -> dict[str, Any]:
        """Return the content of config.toml."""
        values = {"method": self.method_name} | asdict(self.config) | serialize_options(self.method)
        if self.config.budget or self.config.total_steps:
            del values["epochs"]
        if self.config.weights:
            # It came from the weights file, which a resume does not read.
            values["network_shape"] = self.model.network_shape
        values["data_fingerprint"] = self.data_fingerprint
        return {name: value for name, value in values.items() if value is not None}


def _require_matching_classes(weights_classes: list[str], data_classes: list[str]) -> None:
    """Other class names mean transfer learning. The same names in another order would mislabel every output."""
    is_permutation = weights_classes != data_classes and sorted(weights_classes) == sorted(data_classes)
    require(
        not is_permutation,
        f"The --weights were trained on the same classes in another order: {', '.join(weights_classes[:20])}.",
    )


def _require_features(overrides: Layer, device: torch.device) -> None:
    require(device.type == "cuda" or not overrides.get("cuda_graph"), "--cuda-graph needs a CUDA device. Leave it out.")
    if overrides.get("loader") == "dali":
        require_dali()
    if overrides.get("tensorboard"):
        require_tensorboard()


def _load_data(
    data: Any,
    overrides: Layer,
    pretrained_input: PretrainedInput | None,
    test_files: Sequence[str],
    data_fingerprint: str | None,
) -> tuple[Splits, Shape | None]:
    """Return the splits, and the input shape of a pretrained network."""
    size = parse_image_size(overrides.get("image_size"))
    network_shape = None
    if pretrained_input:
        network_shape = (pretrained_input.shape[0], *(size or pretrained_input.shape[1:]))
        # Arrays keep their size, and so their threat model. The model upsamples them itself.
        if has_encoded_images(data):
            size = network_shape[1:]
    options = LoadOptions(
        size,
        overrides.get("channels"),
        overrides.get("skip_corrupt", False),
        test_files=test_files,
        limit=overrides.get("limit"),
        in_memory=was_read_whole(data_fingerprint),
    )
    return load_splits(data, overrides.get("data_dir"), options), network_shape


def _choose_fine_tuning_lr(network: nn.Module) -> float:
    """For AdamW. Under BatchNorm the weights' scale is arbitrary and varies widely, so the rate is relative to it."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return FINE_TUNING_LR
    scales = [weight.detach().square().mean().sqrt() for weight in network.parameters() if weight.dim() > 1]
    return float(f"{_FINE_TUNING_RELATIVE_LR * torch.stack(scales).median().item():.1g}")


def _estimate_flops(
    config: TrainingConfig, method: Method, model: nn.Module, train_set: ImageDataset, device: torch.device
) -> float:
    if config.budget:
        return parse_duration(config.budget) * TYPICAL_FLOP_RATE[device.type]
    sample_count = config.total_steps * config.batch_size if config.total_steps else len(train_set) * config.epochs
    return count_forward_flops(model, train_set[:2].to_batch(device).images) * method.passes * sample_count


def _resolve_machine_options(
    config: TrainingConfig, method: Method, model: NormalizedModel, train_set: ImageDataset, device: torch.device
) -> TrainingConfig:
    """Decide the options that depend on this machine once, so that a resume repeats them."""
    world_size = get_distributed_context().world_size
    require(
        config.batch_size % world_size == 0,
        f"--batch-size is global, so it must be a multiple of the {world_size} ranks.",
    )
    require(
        min(config.batch_size, len(train_set)) >= 2 * world_size,
        f"Each of the {world_size} ranks needs two images a batch.",
    )
    local_batch_size = config.fit_batch_size(len(train_set), world_size) // world_size
    require(
        world_size == 1 or local_batch_size % 2 == 0 or not config.has_augmentation("cutmix"),
        f"--augment cutmix mixes pairs of images, so --batch-size must be a multiple of {2 * world_size}.",
    )
    loader = config.loader or select_default_loader(train_set, device, config.crop_scale)
    streams_files = isinstance(train_set.images, ImageFiles) and loader != "resident"
    require(config.crop_scale == 1 or streams_files, "--crop-scale needs image files, and --loader dali or torch.")
    config = replace(config, loader=loader)
    if config.cuda_graph is None:
        config = replace(config, cuda_graph=device.type == "cuda")
    if config.compile is not None:
        return config
    flops = _estimate_flops(config, method, model, train_set, device)
    return replace(config, compile=should_compile(device, flops, model))


def prepare_job(
    method: str | Method,
    model: str | nn.Module | None,
    data: Any,
    flags: Mapping[str, Any],
    config_file: Mapping[str, Any] | None = None,
    *,
    extra_data: Any = None,
    data_fingerprint: str | None = None,
    test_files: Sequence[str] = (),
    network_shape: Shape | None = None,
) -> Job:
    """This seeds torch's generator, so call it with that forked. A resume passes the keywords as it recorded them."""
    method_name, method_class = identify_method(method)
    if data is None:
        data = (config_file or {}).get("data", "sample")
    flags = {**flags, "data": describe_data(data)}
    if extra_data is None:
        extra_data = (config_file or {}).get("extra_data")
    if extra_data is not None:
        flags["extra_data"] = describe_data(extra_data)
    if data_fingerprint:
        data_fingerprint = data_fingerprint.partition(_EXTRA_FINGERPRINT_SEPARATOR)[0]
    layers = collect_user_layers(method, method_class, model, flags, config_file or {})
    overrides = layers.merge_layers()
    device = select_device(overrides.get("device"))
    _require_features(overrides, device)
    get_distributed_context().require_distinct_devices(device)

    weights = None
    if "weights" in overrides:
        weights = read_weights(Path(overrides["weights"]), overrides.get("weights_key"))
        layers = add_weights_metadata(layers, weights, has_encoded_images(data))
        overrides = layers.merge_layers()
    elif not config_file:
        resolve_normalization(overrides.get("mean"), overrides.get("std"), None)
    pretrained_input = get_pretrained_input(overrides.get("model", "")) if overrides.get("pretrained") else None
    splits, pretrained_shape = _load_data(data, overrides, pretrained_input, test_files, data_fingerprint)
    network_shape = network_shape or pretrained_shape
    if splits.train is None or len(splits.train) < 3:
        raise InputError("Training needs at least three training images: a train directory, or x_train and y_train.")
    require(len(splits.train.labels.unique()) > 1, "Every training image has the same label. Give two or more classes.")
    shape = splits.train.shape
    if weights and weights.metadata:
        _require_matching_classes(weights.metadata.classes, splits.classes)
        if weights.metadata.network_shape != weights.metadata.shape:
            network_shape = weights.metadata.network_shape
    info = DatasetInfo(shape, len(splits.train), has_encoded_images(data), device.type)
    config, method = resolve_config(method_name, method_class, layers, info, pretrained_input)
    if info.is_image_folder:
        config = replace(config, image_size=shape[1:])
    train_set, validation_set = split_validation_set(splits.train, splits.validation, method, config, data_fingerprint)
    training_image_hashes = train_set.compute_content_hashes()
    extra_set = None
    if extra_data is not None:
        extra_set, extra_hashes = load_extra_set(extra_data, splits, TrainingSplit(train_set, validation_set), config)
        training_image_hashes = np.concatenate([training_image_hashes, extra_hashes])

    torch.manual_seed(config.seed)
    model_source = model.network if isinstance(model, NormalizedModel) else model
    if model_source is None:
        model_source = config.model
    untrained = copy_model(model_source) if method.frozen_runs(grey=shape[0] == 1) else model_source
    network = build_model(model_source, network_shape or shape, len(splits.classes), config.pretrained)
    if weights:
        load_weights(network, weights.state_dict, config.weights, new_head_size=len(splits.classes))
    if (config.pretrained or weights) and config.optimizer != "sgd" and "lr" not in overrides:
        config = replace(config, lr=_choose_fine_tuning_lr(network))
    normalized = NormalizedModel(
        network, shape, splits.classes, config.mean, config.std, network_shape, for_training=True
    ).to(device)
    normalized.white_level = get_white_level(splits.train)
    require_logits(normalized, train_set[:2].to_batch(device).images, len(splits.classes))
    is_trainable = any(weight.requires_grad for weight in network.parameters())
    require(is_trainable, "The model has no parameters that can be trained.")
    normalized.network = method.adapt(network, torch.zeros(2, *normalized.network_shape, device=device))
    gradient_diagnostics = diagnose_gradients(normalized, train_set[:_DIAGNOSIS_SAMPLE_COUNT].to_batch(device))
    require_gradients(gradient_diagnostics)
    return Job(
        method_name=method_name,
        method=method,
        config=_resolve_machine_options(config, method, normalized, train_set, device),
        model=normalized,
        device=device,
        train_set=train_set,
        validation_set=validation_set,
        extra_set=extra_set,
        test_set=select_test_set(splits.test, training_image_hashes, config.limit),
        training_image_hashes=training_image_hashes,
        gradient_diagnostics=gradient_diagnostics,
        splits=replace(splits, train=None),
        data=data,
        extra_data=extra_data,
        model_factory=partial(copy_model, untrained),
    )
