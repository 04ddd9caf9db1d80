"""The network and schedule that `auto` uses in place of a preset's. The threat model stays the preset's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastadv.config_parsing import parse_duration
from fastadv.device import TYPICAL_FLOP_RATE
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.methods.auto import Auto
from fastadv.models.factory import BUILT_IN_MODELS
from fastadv.training.presets import AutoRecipe, Preset
from fastadv.types import Shape

_BATCH_SIZE = 128
_MIN_BATCH_SIZE = 16
_MIN_BATCHES_PER_EPOCH = 20
_MIN_TOTAL_STEPS = 1500
_MAX_EPOCHS = 100
_DEFAULT_SECONDS = 600
"""Without --budget, a larger network is selected only if it overtakes the smaller within this time's FLOPs."""
_MAX_REUSED_PERTURBATIONS = 100_000
"""Each checkpoint holds them all."""
_OTHER_LRS = {"sgd": 0.05, "adamw": 0.004}


@dataclass(frozen=True)
class DatasetInfo:
    """All that defaults may depend on, besides the user's options."""

    shape: Shape
    sample_count: int
    is_image_folder: bool = False
    device_type: str = "cpu"

    @property
    def is_small_grayscale(self) -> bool:
        return self.shape[0] == 1 and max(self.shape[1:]) <= 32


@dataclass(frozen=True)
class _Schedule:
    epochs: int = 30
    muon_lr: float = 0.004
    long_run_batch_size: int = _BATCH_SIZE
    """Larger batches make Muon cheaper. A short run needs the steps instead."""
    long_run_samples: int = 500_000
    """A run that affords this many samples on the network is long, and prefers it to a smaller one."""


_SCHEDULES = {
    "slim": _Schedule(12, 0.012),
    "slim-wide": _Schedule(10, 0.012, 384),
    "slim-contrast": _Schedule(10, 0.012, 384),
    "slim-foreground": _Schedule(12, 0.012, 384),
    "slim-threshold": _Schedule(10, 0.012, 384),
    "deep-threshold": _Schedule(4, 0.012, 160, 150_000),
    "wide-threshold": _Schedule(4, 0.012, 160, 700_000),
    "wide-foreground": _Schedule(13, 0.012, 384),
    "slim-resnet": _Schedule(30, 0.012),
    "preact-resnet18": _Schedule(long_run_samples=1_000_000),
}
_GRAYSCALE_NETWORKS = ("slim", "slim-wide")
_COLOR_NETWORKS = ("slim-resnet", "preact-resnet18")


def _get_attack_options(network: str, overrides: Mapping[str, Any], recipe: AutoRecipe | None) -> dict[str, Any]:
    # These options suit one step count, so they do not apply where the user sets or limits it.
    if recipe is None or overrides.keys() & {"steps", "most_steps"}:
        return {}
    return recipe.attack_options.get(network, {})


def _is_long_run(network: str, overrides: Mapping[str, Any], info: DatasetInfo, recipe: AutoRecipe | None) -> bool:
    """Decide from counted FLOPs, and not from a timing, so that the same command always gives the same network."""
    schedule = _SCHEDULES.get(network, _Schedule())
    seconds: float = _DEFAULT_SECONDS
    if "budget" in overrides:
        seconds = parse_duration(overrides["budget"])
        planned_samples = math.inf
    elif "total_steps" in overrides:
        planned_samples = overrides["total_steps"] * overrides.get("batch_size", schedule.long_run_batch_size)
    else:
        planned_samples = info.sample_count * overrides.get("epochs", schedule.epochs)
    if planned_samples < schedule.long_run_samples:
        return False
    with torch.device("meta"):
        forward_flops = count_forward_flops(BUILT_IN_MODELS[network](info.shape, 10), torch.zeros(2, *info.shape))
    sample_flops = forward_flops * Auto(**_get_attack_options(network, overrides, recipe)).passes
    return schedule.long_run_samples * sample_flops <= seconds * TYPICAL_FLOP_RATE[info.device_type]


def _fits_slim_network(info: DatasetInfo) -> bool:
    return info.is_small_grayscale and min(info.shape[1:]) >= 12


def _find_recipe(overrides: Mapping[str, Any], info: DatasetInfo, preset: Preset | None) -> AutoRecipe | None:
    """Return the preset's first recipe that was tuned for the run's threat model and network."""
    if preset is None or not _fits_slim_network(info):
        return None
    # An L2 attack uses the gradient's magnitude too, and crosses an input curve's threshold cheaply.
    if overrides.get("norm", "linf") != "linf":
        return None
    eps = overrides.get("eps", preset.settings["eps"])
    for recipe in preset.auto_recipes:
        min_eps, max_eps = recipe.eps_range
        has_tuned_network = "model" not in overrides or overrides["model"] in recipe.networks
        if has_tuned_network and min_eps <= eps <= max_eps:
            return recipe
    return None


def _select_network(overrides: Mapping[str, Any], info: DatasetInfo, recipe: AutoRecipe | None) -> str:
    networks: tuple[str, ...] = _COLOR_NETWORKS
    if _fits_slim_network(info):
        networks = recipe.networks if recipe else _GRAYSCALE_NETWORKS
    for network in reversed(networks[1:]):
        if _is_long_run(network, overrides, info, recipe):
            return network
    return networks[0]


def _get_recipe_options(overrides: Mapping[str, Any], info: DatasetInfo, recipe: AutoRecipe) -> dict[str, Any]:
    can_reuse_perturbations = info.sample_count <= _MAX_REUSED_PERTURBATIONS and "extra_data" not in overrides
    if overrides.get("reuse_perturbation", can_reuse_perturbations):
        return recipe.options | recipe.reuse_options
    return recipe.options


def get_auto_defaults(overrides: Mapping[str, Any], info: DatasetInfo, preset: Preset | None) -> dict[str, Any]:
    sample_count = max(1, min(overrides.get("limit", info.sample_count), info.sample_count))
    info = replace(info, sample_count=sample_count)
    recipe = _find_recipe(overrides, info, preset)
    network = overrides.get("model") or _select_network(overrides, info, recipe)
    schedule = _SCHEDULES.get(network, _Schedule())

    max_batch_size = _BATCH_SIZE
    has_larger_batches = schedule.long_run_batch_size > _BATCH_SIZE and _fits_slim_network(info)
    if has_larger_batches and _is_long_run(network, overrides, info, recipe):
        max_batch_size = schedule.long_run_batch_size
    fitting_batch_size = max(_MIN_BATCH_SIZE, sample_count // _MIN_BATCHES_PER_EPOCH // 16 * 16)
    batch_size = overrides.get("batch_size", min(max_batch_size, fitting_batch_size))
    base_lr = _OTHER_LRS.get(overrides.get("optimizer", "muon"), schedule.muon_lr)
    min_epochs = math.ceil(_MIN_TOTAL_STEPS * batch_size / sample_count)
    defaults = {
        "model": network,
        "optimizer": "muon",
        "schedule": "one-cycle",
        "eps_warmup": 0.2,
        "batch_size": batch_size,
        "lr": round(base_lr * math.sqrt(min(batch_size, _BATCH_SIZE) / _BATCH_SIZE), 4),
        "epochs": min(max(schedule.epochs, min_epochs), _MAX_EPOCHS),
        "label_smoothing": 0.3,
    }
    # A user's model may normalize its input, as the input curves do.
    if "model" not in overrides and not recipe:
        defaults |= {"mean": (0.5,), "std": (0.5,)}
    if preset:
        defaults |= preset.methods.get("auto", {})
    if recipe:
        defaults |= _get_recipe_options(overrides, info, recipe)
    return defaults | _get_attack_options(network, overrides, recipe)
