"""Resolves a run's options from ordered layers. These functions are pure: they read no file, model or device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastadv.config_parsing import build_config
from fastadv.errors import make_unknown_choice_error, require
from fastadv.methods import Method
from fastadv.models.pretrained import PretrainedInput
from fastadv.training.auto_defaults import DatasetInfo, get_auto_defaults
from fastadv.training.config import TrainingConfig
from fastadv.training.presets import PRESETS
from fastadv.types import MAX_SMALL_IMAGE_SIZE

Layer = Mapping[str, Any]
"""Values for some fields of TrainingConfig and of the method."""

FINE_TUNING_LR = 2e-4
_FINE_TUNING = {"optimizer": "adamw", "eps_warmup": 0.2, "schedule": "one-cycle"}
_PRETRAINED_BATCH_SIZE = 16
_FINE_TUNING_SGD_LR = 0.005
_FINE_TUNING_DROPOUT = 0.1
_ADAMW_LR = 2e-3
_EXTRA_FRACTION = 0.5
_CROP_PADDING_FRACTION = 1 / 8
_AUGMENTATION_OPTIONS = {"crop": "crop_padding", "flip": "flip"}
_LENGTH_OPTIONS = frozenset({"epochs", "budget", "total_steps"})
_ONE_LENGTH_MESSAGE = "--epochs, --budget and --total-steps each set the length of the run. Give one."


@dataclass(frozen=True, kw_only=True)
class UserLayers:
    """The layers that come from the user, lowest precedence first."""

    teacher: Layer = field(default_factory=dict)
    """The model and preprocessing of a teacher that is fine-tuned."""
    objects: Layer = field(default_factory=dict)
    """The fields of a Method instance, and the normalization of a loaded model."""
    config_file: Layer = field(default_factory=dict)
    flags: Layer = field(default_factory=dict)

    def merge_layers(self) -> dict[str, Any]:
        length_flags = _LENGTH_OPTIONS & self.flags.keys()
        require(len(length_flags) < 2, _ONE_LENGTH_MESSAGE)
        config_file = self.config_file
        if length_flags:
            replaced = _LENGTH_OPTIONS | {"even_cost"}
            config_file = {name: value for name, value in config_file.items() if name not in replaced}
        # A config file records a disabled crop or flip, which --augment may enable.
        disabled = {_AUGMENTATION_OPTIONS.get(name) for name in self.flags.get("augment", ())}
        config_file = {name: value for name, value in config_file.items() if value or name not in disabled}
        overrides = {**self.teacher, **self.objects, **config_file, **self.flags}
        # A config file records --budget together with the step count that it resolved to.
        require("epochs" not in overrides or not {"budget", "total_steps"} & overrides.keys(), _ONE_LENGTH_MESSAGE)
        return overrides


class ResolvedConfig(NamedTuple):
    config: TrainingConfig
    method: Method


def _get_preset_name(overrides: Layer) -> str | None:
    data = overrides.get("data", "sample")
    name = overrides.get("preset", data if data in PRESETS else None)
    if name is not None and name not in PRESETS:
        raise make_unknown_choice_error("preset", name, PRESETS)
    return name


def _build_preset_layer(method_name: str, overrides: Layer, info: DatasetInfo) -> Layer:
    if name := _get_preset_name(overrides):
        return {"preset": name} | PRESETS[name].settings | PRESETS[name].methods.get(method_name, {})
    layer: dict[str, Any] = {"schedule": "one-cycle"}
    if info.is_small_grayscale:
        layer["model"] = "lenet-plus"
    if info.is_image_folder and max(info.shape[1:]) > MAX_SMALL_IMAGE_SIZE:
        layer["flip"] = True
        if overrides.get("loader") != "resident":
            layer["crop_scale"] = 0.5
    return layer


def _build_optimizer_layer(overrides: Layer) -> Layer:
    return {"lr": _ADAMW_LR} if overrides.get("optimizer") in ("adamw", "muon") else {}


def _build_auto_layer(method_name: str, overrides: Layer, info: DatasetInfo) -> Layer:
    if method_name != "auto":
        return {}
    layer: dict[str, Any] = {"even_cost": "budget" in overrides}
    if overrides.get("pretrained"):
        return layer
    preset = PRESETS.get(_get_preset_name(overrides) or "")
    return layer | get_auto_defaults(overrides, info, preset)


def _build_pretrained_layer(method_name: str, overrides: Layer, pretrained_input: PretrainedInput | None) -> Layer:
    if pretrained_input is None and "weights" not in overrides:
        return {}
    # The learning rates for training from scratch would destroy trained weights.
    lr = _FINE_TUNING_SGD_LR if overrides.get("optimizer") == "sgd" else FINE_TUNING_LR
    layer: dict[str, Any] = _FINE_TUNING | {"lr": lr}
    if pretrained_input:
        layer |= {"batch_size": _PRETRAINED_BATCH_SIZE, "mean": pretrained_input.mean, "std": pretrained_input.std}
    if method_name == "sads":
        layer["dropout_p"] = _FINE_TUNING_DROPOUT
    return layer


def _build_augmentation_layer(defaults: Layer, overrides: Layer, info: DatasetInfo) -> Layer:
    """Express `--augment crop,flip` as the loaders' options."""
    layer: dict[str, Any] = {}
    names = overrides.get("augment", ())
    values = {**defaults, **overrides}
    if "flip" in names:
        require(overrides.get("flip", True), "--augment flip contradicts --no-flip. Give one.")
        layer["flip"] = True
    if "crop" in names and not values.get("crop_padding") and values.get("crop_scale", 1) == 1:
        require("crop_padding" not in overrides, "--augment crop contradicts --crop-padding 0. Give one.")
        layer["crop_padding"] = max(1, round(_CROP_PADDING_FRACTION * min(info.shape[1:])))
    return layer


def _require_applicable_augmentation(resolved: ResolvedConfig, method_name: str, info: DatasetInfo) -> None:
    config, method = resolved
    require(
        method.accepts_soft_labels or not config.has_augmentation("cutmix"),
        f"--augment cutmix mixes labels, but {method_name} needs one class per image (accepts_soft_labels is False). "
        "Use cutout, or a method such as pgd or trades.",
    )
    require(
        info.shape[0] in (1, 3) or not config.has_augmentation("color-jitter"),
        f"--augment color-jitter needs images of 1 or 3 channels, not {info.shape[0]}.",
    )


def resolve_config(
    method_name: str,
    method_class: type[Method],
    user_layers: UserLayers,
    info: DatasetInfo,
    pretrained_input: PretrainedInput | None = None,
) -> ResolvedConfig:
    """Later layers take precedence: dataclass defaults, preset, optimizer, auto, pretrained, then `user_layers`."""
    overrides = user_layers.merge_layers()
    require(
        overrides.get("norm") != "l2" or "eps" in overrides, "--norm l2 needs --eps, because the defaults are for Linf."
    )
    default_layers = [
        _build_preset_layer(method_name, overrides, info),
        _build_optimizer_layer(overrides),
        _build_auto_layer(method_name, overrides, info),
        _build_pretrained_layer(method_name, overrides, pretrained_input),
    ]
    defaults: dict[str, Any] = {"norm": "linf"}
    for layer in default_layers:
        defaults.update(layer)
    if any(overrides[name] != defaults.get(name) for name in ("eps", "steps", "norm") if name in overrides):
        # The preset's step size might not reach the boundary of another ball, which would silently weaken the attack.
        defaults.pop("step_size", None)
    if "extra_data" in overrides:
        defaults["extra_fraction"] = _EXTRA_FRACTION
    defaults |= _build_augmentation_layer(defaults, overrides, info)
    values = defaults | overrides
    resolved = ResolvedConfig(build_config(TrainingConfig, values), build_config(method_class, values))
    _require_applicable_augmentation(resolved, method_name, info)
    return resolved
