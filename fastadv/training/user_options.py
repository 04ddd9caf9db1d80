"""Collects the options that a user gives as flags, a config file, objects, a teacher or a weights file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from fastadv.config_parsing import build_config, coerce_options, serialize_options
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.methods import Method
from fastadv.models.factory import IN_MEMORY
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.weight_files import Weights, resolve_normalization
from fastadv.run_directory import Run, require_explicit_model
from fastadv.training.config import TrainingConfig
from fastadv.training.config_resolution import Layer, UserLayers

_TEACHER_OPTIONS = ("model", "pretrained", "mean", "std", "image_size", "channels")


def _to_absolute_path(path: str | PathLike[str]) -> str:
    return str(Path(path).expanduser().absolute())


def describe_data(data: Any) -> str:
    if not isinstance(data, str | PathLike):
        return IN_MEMORY
    return str(data) if data in NAMED_DATASETS else _to_absolute_path(data)


def _parse_layer(options: Mapping[str, Any], method_class: type[Method]) -> dict[str, Any]:
    """Coerce `options` to their types, and make paths absolute so that a run resumes from any working directory."""
    layer = coerce_options(options, TrainingConfig, method_class)
    for name in layer.keys() & {"data_dir", "weights", "teacher"}:
        layer[name] = _to_absolute_path(layer[name])
    for name in layer.keys() & {"source", "probe_source"}:
        layer[name] = tuple(map(_to_absolute_path, layer[name]))
    return layer


def _read_teacher_layer(overrides: Layer) -> Layer:
    teacher = Run.open(overrides["teacher"])
    require_explicit_model(teacher.config["model"], overrides.get("model"), teacher.path)
    return coerce_options({name: teacher.config.get(name) for name in _TEACHER_OPTIONS}, TrainingConfig)


def add_weights_metadata(layers: UserLayers, weights: Weights, is_directory: bool) -> UserLayers:
    """Adopt the preprocessing that fastadv stored with the weights. Options that contradict it are refused."""
    overrides = layers.merge_layers()
    mean, std = resolve_normalization(overrides.get("mean"), overrides.get("std"), weights.metadata)
    # Without metadata the default is no normalization, and not the one that `auto` gives a new network.
    objects = {**layers.objects, "mean": mean or (0.0,), "std": std or (1.0,)}
    if weights.metadata and is_directory:
        objects |= {"channels": weights.metadata.shape[0], "image_size": weights.metadata.shape[1:]}
    return replace(layers, objects=objects)


def collect_user_layers(
    method: str | Method, method_class: type[Method], model: str | nn.Module | None, flags: Layer, config_file: Layer
) -> UserLayers:
    objects: dict[str, Sequence[float]] = {}
    if isinstance(method, Method):
        objects |= serialize_options(method)
    if isinstance(model, NormalizedModel):
        objects |= model.preprocessing
    if model is not None:
        flags = {**flags, "model": model if isinstance(model, str) else IN_MEMORY}
    layers = UserLayers(
        objects=_parse_layer(objects, method_class),
        config_file=_parse_layer(config_file, method_class),
        flags=_parse_layer(flags, method_class),
    )
    overrides = layers.merge_layers()
    # Constructing both refuses out-of-range values before any data is read.
    build_config(TrainingConfig, overrides)
    build_config(method_class, overrides)
    if method_class.fine_tunes and "teacher" in overrides:
        return replace(layers, teacher=_read_teacher_layer(overrides))
    return layers
