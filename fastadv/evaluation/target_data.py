"""Loads a model's test set, and converts its labels to the model's output indices."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastadv.data.class_matching import apply_class_map, remap_labels
from fastadv.data.dataset import ImageDataset, Splits
from fastadv.data.image_files import ImageFiles
from fastadv.data.image_folder import LoadOptions, parse_image_size
from fastadv.data.loaders.factory import require_dali
from fastadv.data.sources import has_encoded_images, is_image_folder, load_splits
from fastadv.errors import InputError, require
from fastadv.evaluation.target_config import TargetConfig
from fastadv.instrumentation.model_analysis import require_logits
from fastadv.instrumentation.module_state import get_module_device
from fastadv.models.factory import IN_MEMORY
from fastadv.models.preprocessing import NormalizedModel
from fastadv.run_directory import Run
from fastadv.types import Shape


def _build_load_options(
    run: Run | None, model: object, data: Any, config: TargetConfig, input_shape: Shape | None
) -> LoadOptions:
    """Images are converted to `input_shape` if they are files, or if the run's training images were converted."""
    run_config = run.config if run else {}
    size = parse_image_size(config.image_size)
    channels = config.channels
    if input_shape:
        if has_encoded_images(data) or "image_size" in run_config:
            size = size or input_shape[1:]
        if has_encoded_images(data) or "channels" in run_config:
            channels = channels or input_shape[0]
    skip_corrupt = run_config.get("skip_corrupt", False) if config.skip_corrupt is None else config.skip_corrupt
    test_files = model.test_files if isinstance(model, NormalizedModel) else ()
    is_training_source = (
        bool(test_files)
        and is_image_folder(data)
        and Path(data).expanduser().resolve() == Path(run_config.get("data", "")).resolve()
    )
    resize_rule = None
    if size and isinstance(model, NormalizedModel) and model.resize_rule:
        require(config.loader != "dali", "DALI cannot reproduce a pretrained model's resizing. Omit --loader dali.")
        resize_rule = model.resize_rule.scale_size(model.shape[1:], size)
    return LoadOptions(
        resize_rule=resize_rule,
        size=size,
        channels=channels,
        skip_corrupt=skip_corrupt,
        test_only=True,
        test_files=test_files,
        is_training_source=is_training_source,
    )


def load_test_set(
    run: Run | None, model: object, data: Any, config: TargetConfig, input_shape: Shape | None, limit: int | None
) -> tuple[ImageDataset, Splits]:
    """Load `data`, or else the run's data. `input_shape` is the model's, where that is known.

    A Dataset is read only as far as `limit` images need.
    """
    run_config = run.config if run else {}
    if data is None:
        data = run_config.get("data")
    require(
        data is not None and not (isinstance(data, str) and data == IN_MEMORY),
        "Give the test images with --data (in Python, data=...).",
    )
    options = replace(_build_load_options(run, model, data, config, input_shape), limit=limit)
    splits = load_splits(data, config.data_dir or run_config.get("data_dir"), options)
    if (test_set := splits.test) is None:
        raise InputError(
            "This data has no test split (x_test and y_test), and training images would overstate accuracy."
        )
    if config.loader == "dali" and isinstance(test_set.images, ImageFiles):
        require_dali()
        test_set = replace(test_set, images=replace(test_set.images, use_dali=True))
    return test_set, splits


def require_input_shape(test_set: ImageDataset, input_shape: Shape) -> None:
    require(
        test_set.shape == tuple(input_shape),
        f"The model takes images of shape {input_shape}, and these are {test_set.shape}.",
    )


def match_classes(
    test_set: ImageDataset,
    splits: Splits,
    model: NormalizedModel,
    model_classes: list[str],
    class_map: dict[str, int] | None,
) -> tuple[ImageDataset, list[str]]:
    """Return the test set with labels in the order of the model's outputs, and the name of each output."""
    if model_classes and class_map is None:
        return remap_labels(test_set, splits, model_classes), model_classes
    logit_count = require_logits(model, test_set[:2].to_batch(get_module_device(model)).images, 2)
    if class_map is not None:
        output_names = [*model_classes, *map(str, range(len(model_classes), logit_count))]
        return apply_class_map(test_set, splits.classes, class_map, output_names)
    remapped = remap_labels(test_set, splits, logit_count)
    label_pairs = zip(remapped.labels.tolist(), test_set.labels.tolist(), strict=True)
    names = {index: splits.classes[label] for index, label in label_pairs}
    return remapped, [names.get(index, str(index)) for index in range(logit_count)]
