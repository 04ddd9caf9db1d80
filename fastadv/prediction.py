"""Classifies image files with a run's model and its preprocessing."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from fastadv.common_options import DeviceOptions
from fastadv.config_parsing import bounded_field, coerce_options
from fastadv.console import log_warning
from fastadv.data.decoding import MAX_PIXELS, get_thread_count, map_in_threads, open_image
from fastadv.data.directory_scan import walk_images
from fastadv.device import disable_tf32, select_device
from fastadv.errors import InputError, require, summarize_error
from fastadv.instrumentation.module_state import preserve_module_state, preserve_rng_and_device
from fastadv.models.function_module import Model, to_module
from fastadv.models.preprocessing import NormalizedModel
from fastadv.run_directory import Run

StrPath = str | os.PathLike[str]
_PROBABILITY_SUM_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class PredictionConfig(DeviceOptions):
    checkpoint: Literal["best", "last"] = "best"
    """Which of the run's weights."""
    batch_size: int = bounded_field(64, 1)
    """Affects speed and memory only."""
    skip_corrupt: bool = False
    """Leave out files that cannot be read, with a warning. Otherwise the first one is an error."""


@dataclass(frozen=True)
class Prediction:
    path: str
    class_name: str
    probability: float

    def to_dict(self) -> dict[str, Any]:
        return {"path": self.path, "class": self.class_name, "probability": self.probability}


def _list_files(paths: Iterable[StrPath]) -> list[str]:
    files: list[str] = []
    for path in paths:
        require(isinstance(path, str | os.PathLike), f"predict takes file paths, not a {type(path).__name__}.")
        expanded = os.path.expanduser(path)  # noqa: PTH111  Path would rewrite ./a.png, which callers match on.
        require(Path(expanded).exists(), f"{expanded} does not exist.")
        found = list(walk_images(expanded)) if Path(expanded).is_dir() else [expanded]
        require(found, f"{expanded} has no image files.")
        files += found
    require(files, "Give at least one image file or directory.")
    return files


def _read_pixels(path: str, model: NormalizedModel, *, skip_corrupt: bool) -> Tensor | None:
    try:
        with open_image(path) as image:
            require(image.width * image.height <= MAX_PIXELS, f"it has more than {MAX_PIXELS:,} pixels")
            return model.preprocess(image)
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        reason = summarize_error(error).rstrip(".")
        if not skip_corrupt:
            raise InputError(f"Cannot read {path}: {reason}. Remove it, or pass --skip-corrupt.") from error
        log_warning(f"Skipping {path}: {reason}.")
        return None


def _convert_to_probabilities(outputs: Tensor) -> Tensor:
    """A model that ends in a softmax already returns them."""
    is_distribution = (outputs >= 0).all(1) & ((outputs.sum(1) - 1).abs() < _PROBABILITY_SUM_TOLERANCE)
    return outputs if is_distribution.all() else outputs.softmax(1)


def _classify_files(
    model: NormalizedModel, files: list[str], config: PredictionConfig, device: torch.device
) -> Iterator[Prediction]:
    class_names = dict(enumerate(model.classes))

    def read_file(path: str) -> Tensor | None:
        return _read_pixels(path, model, skip_corrupt=config.skip_corrupt)

    for paths in batched(files, config.batch_size):
        images = map_in_threads(read_file, paths, get_thread_count())
        readable = [(path, image) for path, image in zip(paths, images, strict=True) if image is not None]
        if not readable:
            continue
        outputs = model(torch.stack([image for _, image in readable]).to(device)).float().cpu()
        indices = outputs.argmax(1).tolist()
        probabilities = _convert_to_probabilities(outputs).amax(1)
        require(probabilities.isfinite().all(), f"The model's outputs are not finite on the batch of {paths[0]}.")
        for (path, _), index, probability in zip(readable, indices, probabilities.tolist(), strict=True):
            # A model can have more outputs than named classes.
            yield Prediction(path, class_names.get(index, str(index)), probability)


def predict(
    run: StrPath, paths: StrPath | Iterable[StrPath], *, model: str | Model | None = None, **options: Any
) -> list[Prediction]:
    """Return the class of each file in `paths`, in order. A directory stands for the images at any depth in it.

    `options` are the flags of `fastadv predict`. A run on your own code needs `model` again, which is not modified.
    """
    config = PredictionConfig(**coerce_options(options, PredictionConfig))
    opened_run = Run.open(run)
    files = _list_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    device = select_device(config.device)
    module = to_module(model) if callable(model) else model
    with preserve_module_state(module), preserve_rng_and_device(module):
        loaded = opened_run.load(module, config.checkpoint).to(device)
        with torch.no_grad(), disable_tf32():
            predictions = list(_classify_files(loaded, files, config, device))
    require(predictions, "None of the files can be read.")
    return predictions
