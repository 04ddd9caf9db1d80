"""Image classifiers from transformers. Code in a model's repository is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from fastadv.data.preprocessor import preprocess_image
from fastadv.data.resize_rule import ResizeRule
from fastadv.errors import InputError, require, summarize_error
from fastadv.models.published import PretrainedInput, import_extra
from fastadv.types import Shape

_CONVNEXT_MIN_UNCROPPED_SIZE = 384
_MAX_MEAN_PIXEL_ERROR = 1 / 255
"""transformers resizes with torchvision, which rounds differently from Pillow."""


@contextmanager
def _use_transformers(name: str) -> Iterator[Any]:
    """Yield the library without its progress bars and load reports, and convert its errors to InputError."""
    transformers = import_extra("transformers", "hf")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    has_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # The hub client, the config parser and each architecture raise their own types.
        raise InputError(f"Cannot load hf:{name} as an image classifier: {summarize_error(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


def _locate_model(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _load_config(transformers: Any, name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(_locate_model(name), trust_remote_code=False)
    require(config.model_type != "timm_wrapper", f"hf:{name} is a timm model. Give --model timm:{Path(name).name}.")
    # A config can name an attention kernel on the hub, which transformers would download and run.
    config._attn_implementation = None
    return config


def _load_pretrained(transformers: Any, name: str) -> tuple[Any, list[str]]:
    """Return the network, and the names of its weights that the checkpoint lacks."""
    network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        _locate_model(name),
        config=_load_config(transformers, name),
        dtype=torch.float32,
        trust_remote_code=False,
        output_loading_info=True,
    )
    return network, sorted(loading_info["missing_keys"])


def load_classifier(name: str) -> tuple[nn.Module, list[str]]:
    """Return the network with its trained head, and its class names if it has any."""
    with _use_transformers(name) as transformers:
        network, missing_names = _load_pretrained(transformers, name)
    require(
        not missing_names,
        f"hf:{name} has no trained values for {', '.join(missing_names[:4])}, so it is not a trained classifier. "
        "Fine-tune it with `fastadv train --pretrained`.",
    )
    classes = [str(label) for _, label in sorted(network.config.id2label.items())]
    if classes == [f"LABEL_{index}" for index in range(len(classes))] or len(classes) == 1:
        return network, []
    return network, classes


def build_network(name: str, shape: Shape, class_count: int, *, pretrained: bool) -> nn.Module:
    """Return the architecture with a newly initialized head."""
    with _use_transformers(name) as transformers:
        config = _load_config(transformers, name)
        config.num_labels = class_count
        config.num_channels = shape[0]
        network = transformers.AutoModelForImageClassification.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
        if pretrained:
            source, _ = _load_pretrained(transformers, name)
            network.base_model.load_state_dict(source.base_model.state_dict())
    return network


def _read_resize_rule(processor: Any) -> ResizeRule:
    interpolation = Image.Resampling(processor.resample).name.lower()
    resized_size = processor.size.shortest_edge or (processor.size.height, processor.size.width)
    crop_fraction = getattr(processor, "crop_pct", None)
    if crop_fraction and isinstance(resized_size, int):
        if resized_size < _CONVNEXT_MIN_UNCROPPED_SIZE:
            resized_size = int(resized_size / crop_fraction)
        else:
            resized_size = (resized_size, resized_size)
    return ResizeRule(resized_size, interpolation, floors_offset=True)


def _to_tuple(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).tolist())


def get_pretrained_input(name: str) -> PretrainedInput:
    """The processor's settings are parsed, then tested against its output, since each class can reinterpret them."""
    coarse_pixels = np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype=np.uint8)
    image = Image.fromarray(coarse_pixels).resize((491, 358), Image.Resampling.BICUBIC)
    with _use_transformers(name) as transformers:
        _load_config(transformers, name)
        processor = transformers.AutoImageProcessor.from_pretrained(_locate_model(name), trust_remote_code=False)
        expected = processor(image, return_tensors="pt")["pixel_values"][0]
        pretrained_input = PretrainedInput(tuple(expected.shape), (0.0,), (1.0,), _read_resize_rule(processor))
        if getattr(processor, "do_normalize", False):
            mean = _to_tuple(processor.image_mean)
            pretrained_input = replace(pretrained_input, mean=mean, std=_to_tuple(processor.image_std))
        expected_pixels = expected * torch.tensor(pretrained_input.std).view(-1, 1, 1)
        expected_pixels += torch.tensor(pretrained_input.mean).view(-1, 1, 1)
        pixels = preprocess_image(image, pretrained_input.shape, resize_rule=pretrained_input.resize_rule)
    require(
        (pixels - expected_pixels).abs().mean() <= _MAX_MEAN_PIXEL_ERROR,
        f"The {type(processor).__name__} of hf:{name} does more than resize, crop and normalize, so its pixels cannot "
        "be reproduced. Wrap the model in a module that takes RGB pixels in [0, 1], and give --model file.py:factory.",
    )
    return pretrained_input
