"""The teacher or source runs that a method needs. Those that the user did not give are trained in subdirectories."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fastadv.data.class_matching import has_default_names, match_names
from fastadv.errors import require
from fastadv.models.factory import IN_MEMORY, is_user_code
from fastadv.models.preprocessing import NormalizedModel
from fastadv.run_directory import Run
from fastadv.training.setup import Job

_MODEL_OPTIONS = ("pretrained", "weights", "weights_key", "mean", "std")


def load_frozen_model(run: Run, job: Job) -> NormalizedModel:
    require(run.summary["status"] != "failed", f"{run.path} failed, so nothing can learn from it.")
    model = run.load(job.model_factory() if run.needs_model else None)
    require(model.shape == job.model.shape, f"{run.path} takes images of shape {model.shape}, not {job.model.shape}.")
    expected = job.model.classes
    matches_by_index = has_default_names(model.classes) or has_default_names(expected)
    matches_by_name = list(map(match_names(expected, model.classes).get, expected)) == model.classes
    require(
        len(model.classes) == len(expected) and (matches_by_index or matches_by_name),
        f"{run.path} has other classes than this data, or in another order.",
    )
    return model.to(job.device).requires_grad_(False)


def load_given_models(job: Job) -> dict[str, NormalizedModel]:
    """Load the runs that the user named, before anything is written, so that a wrong one leaves nothing behind."""
    runs = job.frozen_runs | {path: path for path in job.config.probe_source or ()}
    return {name: load_frozen_model(Run.open(path), job) for name, path in runs.items() if isinstance(path, str)}


def get_auxiliary_objects(job: Job, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data and `model` arguments for training or resuming the auxiliary run with `options`."""
    objects = {"data": job.data if job.config.data == IN_MEMORY else job.config.data}
    if job.extra_data is not None:
        objects["extra_data"] = job.extra_data
    if "model" not in options and is_user_code(job.config.model):
        objects["model"] = job.model_factory()
    return objects


def get_inherited_options(job: Job, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job's settings that also apply to the auxiliary run with `options`."""
    names = set(job.serialize_config())
    if job.config.budget:
        names.discard("total_steps")
    if "model" in options:
        names.difference_update(_MODEL_OPTIONS)
    return {name: value for name, value in asdict(job.config).items() if name in names}
