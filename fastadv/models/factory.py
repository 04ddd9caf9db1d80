"""Builds a network from the `model` option."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fastadv.errors import InputError, make_unknown_choice_error, require, summarize_error
from fastadv.models import convnets
from fastadv.models.function_module import Model, to_module
from fastadv.models.input_curves import Contrast, ForegroundContrast, StrokeContrast, prepend_input_curve
from fastadv.models.pretrained import HUBS, build_hub_model
from fastadv.models.resnet import build_resnet, build_slim_resnet, build_wide_resnet
from fastadv.models.vgg import build_vgg
from fastadv.types import Shape

_build_slim_wide = partial(convnets.build_slim, widths=convnets.SLIM_WIDE_WIDTHS)
_build_wide = partial(convnets.build_slim, widths=convnets.WIDE_WIDTHS)
_build_deep_wide = partial(convnets.build_deep, convolutions=convnets.DEEP_WIDE_CONVOLUTIONS)
BUILT_IN_MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "lenet-plus": convnets.build_lenet_plus,
    "compact": convnets.build_compact,
    "slim": convnets.build_slim,
    "slim-wide": _build_slim_wide,
    "slim-contrast": partial(prepend_input_curve, Contrast, _build_slim_wide),
    "slim-threshold": partial(prepend_input_curve, StrokeContrast, _build_slim_wide),
    "deep-threshold": partial(prepend_input_curve, StrokeContrast, convnets.build_deep),
    "wide-threshold": partial(prepend_input_curve, StrokeContrast, _build_deep_wide),
    "slim-foreground": partial(prepend_input_curve, ForegroundContrast, _build_slim_wide),
    "wide-foreground": partial(prepend_input_curve, ForegroundContrast, _build_wide),
    "slim-resnet": build_slim_resnet,
    "mnist-a": convnets.build_model_a,
    "mnist-b": convnets.build_model_b,
    "mnist-c": convnets.build_model_c,
    "mnist-d": convnets.build_model_d,
    "resnet18": partial(build_resnet, depths=(2, 2, 2, 2)),
    "resnet34": partial(build_resnet, depths=(3, 4, 6, 3)),
    "preact-resnet18": partial(build_resnet, depths=(2, 2, 2, 2), preactivation=True),
    "vgg16": partial(build_vgg, depths=(2, 2, 3, 3, 3)),
    "vgg19": partial(build_vgg, depths=(2, 2, 4, 4, 4)),
    "wrn-28-10": partial(build_wide_resnet, depth=28, widen_factor=10),
    "wrn-34-10": partial(build_wide_resnet, depth=34, widen_factor=10),
}
EXPORTED_SUFFIXES = (".onnx", ".pt2")
IN_MEMORY = "<python object>"
"""The value that config.toml records for a model or data set that was passed as a Python object."""


def is_user_code(name: str) -> bool:
    """Return whether building the model `name` imports code from outside fastadv and the hubs' libraries."""
    return name == IN_MEMORY or (":" in name and name.partition(":")[0] not in HUBS)


def is_exported_file(name: str) -> bool:
    return name.lower().endswith(EXPORTED_SUFFIXES)


def build_model(model: str | Model, shape: Shape, class_count: int, pretrained: bool = False) -> nn.Module:
    if not isinstance(model, str):
        return to_module(model)
    require(
        not is_exported_file(model),
        f"{model} is an exported graph, which only `fastadv eval` and `fastadv report` take, without a run directory. "
        "To train it, give its architecture as --model and its state dict as --weights.",
    )
    if ":" not in model and model not in BUILT_IN_MODELS:
        name_formats = ["torchvision:NAME", "timm:NAME", "hf:NAME", "package.module:factory", "file.py:factory"]
        raise make_unknown_choice_error("model", model, [*BUILT_IN_MODELS, *name_formats])
    try:
        if model.partition(":")[0] in HUBS:
            network = build_hub_model(model, shape, class_count, pretrained=pretrained)
        else:
            network = _call_factory(model, shape, class_count)
    except InputError:
        raise
    except Exception as error:
        size = "x".join(map(str, shape))
        raise InputError(f"Cannot build the model {model} for {size} images: {summarize_error(error)}") from error
    require(callable(network), f"{model} returned a {type(network).__name__}. Return a torch.nn.Module.")
    return to_module(network)


def _call_factory(name: str, shape: Shape, class_count: int) -> Any:
    if name in BUILT_IN_MODELS:
        return BUILT_IN_MODELS[name](shape, class_count)
    source, _, factory_name = name.rpartition(":")
    factory = getattr(import_user_module(source), factory_name)
    if "num_classes" in inspect.signature(factory).parameters:
        return factory(num_classes=class_count)
    return factory()


def import_user_module(source: str) -> Any:
    """Import a module name from the working directory, or a .py file with its directory on `sys.path`."""
    path = Path(source).expanduser().resolve()
    search_directory = str(path.parent if source.endswith(".py") else Path.cwd())
    if search_directory not in sys.path:
        sys.path.append(search_directory)
    if not source.endswith(".py"):
        return importlib.import_module(source)
    require(path.is_file(), f"The model file {source} does not exist.")
    spec = importlib.util.spec_from_file_location(f"fastadv_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
