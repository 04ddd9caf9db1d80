"""Networks from timm, torchvision and transformers, and the preprocessing that their pretrained weights require."""

import importlib
import math
from typing import Any

import torch
from torch import nn

from fastadv.data.resize_rule import ResizeRule
from fastadv.errors import InputError, require, summarize_error
from fastadv.models import huggingface
from fastadv.models.published import PretrainedInput, PublishedModel, import_extra
from fastadv.types import Shape

HUBS = ("torchvision", "timm", "hf")
_INCEPTION_ARCHITECTURES = ("googlenet", "inception_v3")


def _import_hub(hub: str) -> Any:
    if hub == "torchvision":
        return importlib.import_module("torchvision.models")
    return import_extra("timm", "timm")


def _parse_hub_name(name: str) -> tuple[str, str]:
    hub, _, architecture = name.partition(":")
    require(
        hub in HUBS,
        "--pretrained goes with --model timm:NAME, torchvision:NAME or hf:NAME. For others, give --weights.",
    )
    require(
        hub == "hf" or ":" not in architecture,
        f"{name} names a remote repository or a directory. Give an architecture, as in timm:resnet18.",
    )
    return hub, architecture


def _read_timm_resize_rule(config: Any) -> ResizeRule | None:
    height, width = (math.floor(length / config.crop_pct) for length in config.input_size[1:])
    if config.crop_mode == "squash":
        return ResizeRule((height, width), config.interpolation)
    if config.crop_mode == "center" and height == width:
        return ResizeRule(height, config.interpolation)
    return None


def get_pretrained_input(name: str) -> PretrainedInput:
    hub, architecture = _parse_hub_name(name)
    if hub == "hf":
        return huggingface.get_pretrained_input(architecture)
    library = _import_hub(hub)
    try:
        if hub == "timm":
            config = library.get_pretrained_cfg(architecture, allow_unregistered=False)
            resize_rule = _read_timm_resize_rule(config)
            return PretrainedInput(tuple(config.input_size), tuple(config.mean), tuple(config.std), resize_rule)
        transforms = library.get_model_weights(architecture).DEFAULT.transforms()
        shape = (3, transforms.crop_size[0], transforms.crop_size[-1])
        resize_rule = ResizeRule(transforms.resize_size[0], transforms.interpolation.value)
        if architecture in _INCEPTION_ARCHITECTURES:
            # Equal to `transforms` followed by the `transform_input` that these weights require, and saved with a run.
            return PretrainedInput(shape, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), resize_rule)
        return PretrainedInput(shape, tuple(transforms.mean), tuple(transforms.std), resize_rule)
    except (RuntimeError, ValueError, AttributeError) as error:
        raise InputError(f"{name} has no pretrained weights: {summarize_error(error)}") from error


def _load_timm_classifier(architecture: str) -> tuple[nn.Module, list[str]]:
    timm = _import_hub("timm")
    require(
        timm.get_pretrained_cfg(architecture).num_classes,
        f"timm:{architecture} has no classification head. Fine-tune it with `fastadv train --pretrained`.",
    )
    network = timm.create_model(architecture, pretrained=True)
    subset = timm.data.infer_imagenet_subset(network)
    if subset is None:
        return network, []
    return network, list(timm.data.ImageNetInfo(subset).label_descriptions())


def _load_torchvision_classifier(architecture: str) -> tuple[nn.Module, list[str]]:
    library = _import_hub("torchvision")
    weights = library.get_model_weights(architecture).DEFAULT
    network = library.get_model(architecture, weights=weights)
    if architecture in _INCEPTION_ARCHITECTURES:
        # The mean and std of `get_pretrained_input` include it.
        network.transform_input = False
    return network, list(weights.meta["categories"])


def load_hub_classifier(name: str) -> PublishedModel:
    """Return the hub's network with its own head, class names and preprocessing."""
    hub, architecture = _parse_hub_name(name)
    pretrained_input = get_pretrained_input(name)
    require(
        pretrained_input.resize_rule,
        f"The resizing of {name} cannot be reproduced: only a square center crop or a resize without padding can. "
        "In Python, pass the model with mean= and std=, and a Dataset that applies its transform.",
    )
    loaders = {
        "timm": _load_timm_classifier,
        "torchvision": _load_torchvision_classifier,
        "hf": huggingface.load_classifier,
    }
    try:
        network, classes = loaders[hub](architecture)
    except InputError:
        raise
    except Exception as error:  # Each hub's download client raises its own types.
        raise InputError(f"Cannot load the weights of {name}: {summarize_error(error)}") from error
    return PublishedModel(
        network=network.eval(), shape=pretrained_input.shape, classes=classes, pretrained_input=pretrained_input
    )


def build_hub_model(name: str, shape: Shape, class_count: int, *, pretrained: bool) -> nn.Module:
    """A pretrained network gets a newly initialized head, even if `class_count` equals its own."""
    hub, architecture = _parse_hub_name(name)
    if hub == "hf":
        return huggingface.build_network(architecture, shape, class_count, pretrained=pretrained)
    library = _import_hub(hub)
    if hub == "timm":
        has_fixed_size = getattr(library.get_pretrained_cfg(architecture), "fixed_input_size", False)
        options = {"in_chans": shape[0]} | ({"img_size": shape[1:]} if has_fixed_size else {})
        network = library.create_model(architecture, pretrained, num_classes=class_count, **options)
        if pretrained and class_count == network.pretrained_cfg.get("num_classes"):
            network.reset_classifier(class_count)
        return network
    options = {}
    if architecture in _INCEPTION_ARCHITECTURES:
        # No method trains the auxiliary heads.
        options = {"aux_logits": False, "init_weights": True}
    network = library.get_model(architecture, num_classes=class_count, **options)
    if pretrained:
        pretrained_state = library.get_model(architecture, weights="DEFAULT").state_dict()
        resized_head_state = library.get_model(architecture, num_classes=class_count + 1, **options).state_dict()
        with torch.no_grad():
            for key, tensor in network.state_dict().items():
                if tensor.shape == resized_head_state[key].shape:
                    tensor.copy_(pretrained_state[key])
    return network
