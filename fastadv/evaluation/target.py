"""Resolves the evaluation target: the model, its test set with labels in output order, and the threat model."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.attacks.registry import ATTACKS
from fastadv.attacks.threat_model import AttackNorm, require_valid_eps
from fastadv.config_parsing import format_flag
from fastadv.data.class_matching import find_class_index, has_default_names, is_imagenet_layout, parse_class_map
from fastadv.data.dataset import ImageDataset
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.device import select_device
from fastadv.errors import InputError, require
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.published_target import (
    is_published_model,
    load_published_model,
    normalize_published_model,
    verify_conversion,
)
from fastadv.evaluation.target_config import TargetConfig
from fastadv.evaluation.target_data import load_test_set, match_classes, require_input_shape
from fastadv.evaluation.threat_config import convert_to_8_bit
from fastadv.evaluation.training_overlap import recover_training_hashes, select_unseen_indices
from fastadv.models.factory import build_model, is_user_code
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.weight_files import Weights, read_weights, resolve_normalization
from fastadv.models.weights import infer_head_size, load_weights
from fastadv.run_directory import WEIGHT_FILES, Run
from fastadv.types import Shape


@dataclass(frozen=True)
class EvaluationTarget:
    model: NormalizedModel
    data: ImageDataset
    indices: Tensor
    """The index of each image of `data` in the user's test set."""
    classes: list[str]
    run: Run | None
    eps: float
    norm: AttackNorm
    notes: list[str]
    target_index: int | None = None
    """The class that a targeted attack must reach. `data` has no image of it."""


def _build_normalized_model(
    model: str | nn.Module, weights: Weights | None, config: TargetConfig, shape: Shape, classes: list[str]
) -> NormalizedModel:
    has_own_weights = not isinstance(model, str) or is_user_code(model)
    require(
        weights or has_own_weights,
        f"{model} has random weights. Give --weights or --pretrained, or name a run directory.",
    )
    metadata = weights.metadata if weights else None
    network_shape = metadata.network_shape if metadata else shape
    network = build_model(model, network_shape, len(classes))
    if weights and isinstance(model, str) and config.class_map is not None and not metadata:
        # The data has only some of the model's classes.
        head_size = infer_head_size(network, weights.state_dict, config.weights, len(classes))
        if head_size != len(classes):
            network = build_model(model, network_shape, head_size)
    if weights:
        load_weights(network, weights.state_dict, config.weights)
    mean, std = resolve_normalization(config.mean, config.std, metadata)
    return NormalizedModel(network, shape, classes, mean, std, network_shape)


def _get_unenlarged_size(test_set: ImageDataset, shape: Shape) -> tuple[int, int]:
    """Return the height and width of `shape`, reduced to the source resolution of `test_set` if that is lower."""
    _, height, width = shape
    source_height, source_width = test_set.get_source_size()
    scale = min(1.0, source_height / height, source_width / width)
    return max(1, round(scale * height)), max(1, round(scale * width))


def upsample_inputs(model: NormalizedModel, shape: Shape) -> NormalizedModel:
    """Return a model that takes images of `shape`, and enlarges them to the input shape of `model`."""
    return NormalizedModel(model, shape, model.classes, network_shape=model.shape)


def _find_weights_run(config: TargetConfig) -> Run | None:
    """Return the run whose weights file `config.weights` names, if any."""
    path = Path(config.weights or "").expanduser()
    run = Run(path.parent)
    return (
        run if path.name in WEIGHT_FILES.values() and run.config_path.is_file() and run.metrics_path.is_file() else None
    )


def _select_indices(
    test_set: ImageDataset, model: NormalizedModel, run: Run | None, data: Any, config: TargetConfig
) -> Tensor:
    if config.allow_training_images:
        return torch.arange(len(test_set))
    training_hashes = model.training_image_hashes
    run = run or _find_weights_run(config)
    if training_hashes is None and run:
        training_hashes = run.training_image_hashes
    if training_hashes is None and run:
        data_dir = config.data_dir or run.config.get("data_dir")
        training_hashes = recover_training_hashes(run, run.config.get("data") if data is None else data, data_dir)
    if training_hashes is None:
        return torch.arange(len(test_set))
    return select_unseen_indices(test_set, training_hashes)


def _load_run_model(run: Run, model: str | nn.Module | None, config: TargetConfig) -> NormalizedModel:
    for name in ("weights", "mean", "std"):
        require(getattr(config, name) is None, f"A run has its own {name}. Leave out {format_flag(name)}, or the run.")
    require(not config.pretrained, "A run has its own weights. Leave out --pretrained, or the run.")
    loaded = run.load(model, config.checkpoint or "best")
    require(
        not config.classes or has_default_names(loaded.classes),
        "A run has its own classes. Leave out --classes, or the run.",
    )
    return loaded


def open_target(
    run: Run | None, model: str | nn.Module | None, data: Any, config: TargetConfig, threat_config: EvaluationConfig
) -> EvaluationTarget:
    require(run or not config.checkpoint, "--checkpoint requires a run directory.")
    class_map = None if config.class_map is None else parse_class_map(config.class_map)
    threat_defaults = run.config if run else {}
    published = None
    if run:
        model = _load_run_model(run, model, config)
    elif model is None:
        raise InputError("Name a run directory, or give --data and --model with --weights or --pretrained.")
    elif isinstance(model, str) and is_published_model(model, config):
        published = load_published_model(model, config, select_device(threat_config.device))
        threat_defaults = asdict(published.export_metadata) if published.export_metadata else {}
        model = normalize_published_model(model, published, config)
    else:
        require(not config.pretrained, "pretrained=True takes a name as the model, such as timm:resnet18.")
        require(
            not (isinstance(model, NormalizedModel) and (config.mean or config.std or config.weights)),
            "This model has its own weights and preprocessing already.",
        )
    has_fixed_input = isinstance(model, NormalizedModel)
    weights = read_weights(Path(config.weights).expanduser(), config.weights_key) if config.weights else None
    metadata = model if isinstance(model, NormalizedModel) else weights and weights.metadata
    limit = threat_config.limit
    if limit and threat_config.target is not None:
        # The images of the target class are dropped below.
        limit *= 2
    test_set, splits = load_test_set(run, model, data, config, metadata.shape if metadata else None, limit)
    if metadata and not published:
        require_input_shape(test_set, metadata.shape)
    model_classes = list(config.classes or (metadata.classes if metadata else ()))
    if not isinstance(model, NormalizedModel):
        model = _build_normalized_model(model, weights, config, test_set.shape, model_classes or splits.classes)
    eps, norm = resolve_threat(threat_defaults, data, threat_config)
    uses_hub_classes = bool(published and published.pretrained_input and not config.classes)
    if uses_hub_classes and is_imagenet_layout(splits, len(model_classes)):
        model_classes = splits.classes

    notes = []
    indices = _select_indices(test_set, model, run, data, config)
    if duplicate_count := len(test_set) - len(indices):
        notes.append(f"{duplicate_count:,} test image(s) duplicate training images, and were left out.")
    has_input_shape = test_set.shape == model.shape
    size = _get_unenlarged_size(test_set, model.shape)
    # In Linf, a model keeps the input size that it was trained on, where the attack is at least as strong.
    if has_input_shape and has_fixed_input and norm == "linf":
        size = model.shape[1:]
    if not has_input_shape and size != test_set.shape[1:]:
        notes.append("The images were center-cropped and resized to {}x{} with bilinear filtering.".format(*size))
    if size != model.shape[1:]:
        notes.append("The images were attacked at {}x{}, then enlarged to {}x{}.".format(*size, *model.shape[1:]))
    channels = min(test_set.shape[0], model.shape[0])
    require(
        channels in (1, model.shape[0]), f"The model takes {model.shape[0]} channels, and the images have {channels}."
    )
    if (channels, *size) != test_set.shape:
        resized_config = replace(config, image_size=size, channels=channels)
        test_set, splits = load_test_set(run, model, data, resized_config, None, limit)
    if published:
        verify_conversion(published, model, test_set)
    if test_set.shape != model.shape:
        model = upsample_inputs(model, test_set.shape)
    test_set, classes = match_classes(test_set, splits, model, model_classes, class_map)
    if duplicate_count:
        test_set = test_set[indices]
    if test_set.source_indices is not None:
        indices = test_set.source_indices
    if threat_config.quantize:
        test_set = convert_to_8_bit(test_set)
    if threat_config.target is None:
        return EvaluationTarget(model, test_set, indices, classes, run, eps, norm, notes)
    target_index = find_class_index(str(threat_config.target), classes, "--target")
    rows = (test_set.labels != target_index).nonzero()[:, 0]
    require(
        len(rows), f"Every test image belongs to the --target class {classes[target_index]}, so none can be attacked."
    )
    if excluded_count := len(test_set) - len(rows):
        notes.append(f"{excluded_count:,} test image(s) belong to the target class, and were left out.")
    return EvaluationTarget(model, test_set[rows], indices[rows], classes, run, eps, norm, notes, target_index)


def resolve_threat(defaults: Mapping[str, Any], data: Any, config: EvaluationConfig) -> tuple[float, AttackNorm]:
    """Return eps and the norm from `config`, the model's `defaults` or the named data set, in that order."""
    if config.attack and not config.has_user_attack and ATTACKS[config.attack].build(math.inf).is_minimum_norm:
        config.require_unrestricted(f"--attack {config.attack}")
        is_l2 = config.norm == "l2" or (config.norm is None and config.max_eps is None)
        require(is_l2, f"{config.attack} is a minimum-norm L2 attack. Omit --eps, or add --norm l2.")
        return math.inf if config.max_eps is None else config.max_eps, "l2"
    if not defaults and isinstance(data, str) and data in NAMED_DATASETS:
        defaults = {"eps": NAMED_DATASETS[data].eps}
    default_norm = defaults.get("norm", "linf")
    norm = config.norm or default_norm
    eps = config.max_eps
    if eps is None and norm == default_norm:
        eps = defaults.get("eps")
    if eps is None:
        example_eps = {"linf": "8/255", "l2": "0.5", "l1": "12"}[norm]
        raise InputError(f"Give the {norm} perturbation bound with --eps, as in {example_eps}.")
    require_valid_eps(eps, norm, has_mask=config.mask is not None)
    return eps, norm
