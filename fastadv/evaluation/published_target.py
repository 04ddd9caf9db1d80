"""Opens a hub's pretrained model or an exported file for evaluation."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.functional import interpolate

from fastadv.data.dataset import ImageDataset
from fastadv.data.image_folder import parse_image_size
from fastadv.errors import require
from fastadv.evaluation.target_config import TargetConfig
from fastadv.instrumentation.module_state import get_module_device
from fastadv.models.factory import is_exported_file
from fastadv.models.onnx_files import load_onnx_file
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.pretrained import load_hub_classifier
from fastadv.models.pt2_files import load_pt2_file
from fastadv.models.published import PublishedModel
from fastadv.models.weight_files import resolve_normalization
from fastadv.run_directory import Run

_VERIFIED_IMAGE_COUNT = 4


def is_published_model(name: str, config: TargetConfig) -> bool:
    return config.pretrained or is_exported_file(name) or (name.startswith("hf:") and not config.weights)


def _load_exported_file(name: str, config: TargetConfig, device: torch.device) -> PublishedModel:
    path = Path(name).expanduser()
    require(not (config.weights or config.pretrained), f"{path} has its own weights. Omit --weights and --pretrained.")
    require(path.is_file(), f"The model file {path} does not exist.")
    size = parse_image_size(config.image_size)
    if path.suffix.lower() == ".onnx":
        return load_onnx_file(path, size)
    return load_pt2_file(path, size, device)


def load_published_model(name: str, config: TargetConfig, device: torch.device) -> PublishedModel:
    published = _load_exported_file(name, config, device) if is_exported_file(name) else load_hub_classifier(name)
    require(
        not ((config.mean or config.std) and (published.pretrained_input or published.export_metadata)),
        f"{name} has its own normalization. Omit --mean and --std.",
    )
    require(
        config.channels in (None, published.shape[0]), f"{name} takes {published.shape[0]} channel(s). Omit --channels."
    )
    if published.pretrained_input and (size := parse_image_size(config.image_size)):
        return replace(published, shape=(published.shape[0], *size))
    return published


def normalize_published_model(name: str, published: PublishedModel, config: TargetConfig) -> NormalizedModel:
    mean, std = resolve_normalization(config.mean, config.std, None)
    if hub_input := published.pretrained_input:
        mean = hub_input.mean
        std = hub_input.std
    model = NormalizedModel(published.network, published.shape, published.classes, mean, std)
    if hub_input and hub_input.resize_rule:
        model.resize_rule = hub_input.resize_rule.scale_size(hub_input.shape[1:], published.shape[1:])
    run = Run(Path(name).expanduser().parent)
    if published.export_metadata and run.config_path.is_file() and run.metrics_path.is_file():
        # An export in its run directory keeps the run's protection against scoring training images.
        model.test_files = run.test_files
        model.training_image_hashes = run.training_image_hashes
    return model


def verify_conversion(published: PublishedModel, model: NormalizedModel, test_set: ImageDataset) -> None:
    """Check a converted model on test images, and on copies with noise, which stand for adversarial ones."""
    if published.verify_outputs is None:
        return
    images = test_set[:_VERIFIED_IMAGE_COUNT].to_batch().images
    images = interpolate(images, model.shape[1:], mode="bilinear").expand(-1, *model.shape)
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    images = torch.cat([images, images.lerp(noise, 0.25)])
    published.verify_outputs(model.prepare_inputs(images.to(get_module_device(model))))
