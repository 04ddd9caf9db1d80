"""Each named data set's training defaults. Epochs, P_d and r_d are the SADS paper's where it uses the data set."""

from dataclasses import dataclass, field, replace
from typing import Any

from fastadv.data.named_datasets import NAMED_DATASETS


@dataclass(frozen=True)
class AutoRecipe:
    """Networks whose input curve suits one data set's pixel values under Linf, and the options tuned with them."""

    networks: tuple[str, ...]
    """In order of size. A run gets the largest that it is long enough for."""
    eps_range: tuple[float, float]
    """The least and greatest eps that the curve suits."""
    options: dict[str, Any]
    reuse_options: dict[str, Any] = field(default_factory=dict)
    """Further options, for a run that can store each image's perturbation."""
    attack_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options of `Auto`'s attack, by network."""


@dataclass(frozen=True)
class Preset:
    settings: dict[str, Any]
    """Fields of TrainingConfig."""
    methods: dict[str, dict[str, Any]]
    """Further options for single methods."""
    auto_recipes: tuple[AutoRecipe, ...] = ()
    """In order of preference."""


_LENET = {"model": "lenet-plus", "epochs": 50, "lr": 0.01}
_RESNET = {"model": "resnet34", "epochs": 100, "lr": 0.1, "crop_padding": 4, "flip": True}
_SVHN = {"epochs": 30, "lr": 0.05, "crop_padding": 0, "flip": False, "eps_warmup": 0.2, "schedule": "one-cycle"}
_COLOR_METHODS = {"sads": {"dropout_p": 0.6, "dropout_ratio": 0.6}, "pgd": {"steps": 7, "step_size": 2 / 255}}
_AUTO_ON_FASHION = {"overshoot": 1.15, "eps_warmup": 0.1}
_MNIST_LOSS = {"loss_exponent": 0.7, "label_smoothing": 0.1}
# Training's 1.2 eps must leave a black background below the curve's threshold.
_MNIST_RECIPES = (
    AutoRecipe(
        ("slim-threshold", "deep-threshold", "wide-threshold"),
        (0, 0.33),
        _MNIST_LOSS,
        attack_options={"wide-threshold": {"steps": 4, "reach": 3.6, "overshoot": 1.1}},
    ),
    AutoRecipe(("slim-contrast",), (0, 1), _MNIST_LOSS),
)
_FASHION_RECIPE = AutoRecipe(
    ("slim-foreground", "wide-foreground"),
    (0.08, 0.11),
    {"loss_exponent": 0.9, "label_smoothing": 0.05, "weight_decay": 0.1},
    {"reuse_perturbation": True, "steps": 1, "reach": 1.0},
)
_PGD_40 = {"steps": 40, "step_size": 0.01}

_PRESETS_WITHOUT_EPS = {
    "sample": Preset(
        _LENET | {"epochs": 5, "lr": 0.05, "schedule": "one-cycle"},
        {"sads": {"dropout_p": 0.5, "dropout_ratio": 0.75}, "pgd": {"steps": 7}, "auto": _AUTO_ON_FASHION},
        (_FASHION_RECIPE,),
    ),
    "mnist": Preset(
        _LENET | {"lr": 0.02},
        {
            "sads": {"dropout_p": 0.8, "dropout_ratio": 0.5},
            "pgd": _PGD_40,
            "auto": {"overshoot": 1.2, "reach": 2.5, "weight_decay": 0.1, "crop_padding": 1, "eps_warmup": 0.1},
        },
        _MNIST_RECIPES,
    ),
    "fashion-mnist": Preset(
        _LENET,
        {"sads": {"dropout_p": 0.8, "dropout_ratio": 0.75}, "pgd": _PGD_40, "auto": _AUTO_ON_FASHION},
        (_FASHION_RECIPE,),
    ),
    "cifar10": Preset(_RESNET, _COLOR_METHODS | {"auto": {"steps": 1, "reach": 1.5, "eps_warmup": 0.1}}),
    "cifar100": Preset(_RESNET, _COLOR_METHODS),
    "svhn": Preset(_RESNET | _SVHN, _COLOR_METHODS),
}
PRESETS = {
    name: replace(preset, settings=preset.settings | {"eps": NAMED_DATASETS[name].eps})
    for name, preset in _PRESETS_WITHOUT_EPS.items()
}
