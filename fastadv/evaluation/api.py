"""`fastadv.evaluate`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fastadv.allocator import retain_freed_memory
from fastadv.attacks.input_validation import set_attack_modes
from fastadv.compiler.fusion.api import limit_tuning
from fastadv.config_parsing import build_config, coerce_options
from fastadv.console import log_info
from fastadv.data.class_matching import map_class_names
from fastadv.device import select_device
from fastadv.distributed import get_distributed_context, init_distributed
from fastadv.errors import require
from fastadv.evaluation.adversarial_export import require_new_npz
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.evaluator import run_suite
from fastadv.evaluation.per_sample_output import PerSampleOptions, require_new_per_sample_file, write_per_sample_csv
from fastadv.evaluation.result import Evaluation
from fastadv.evaluation.saved_results import save_evaluation
from fastadv.evaluation.target import EvaluationTarget, open_target, upsample_inputs
from fastadv.evaluation.target_config import TargetConfig
from fastadv.evaluation.task import EvaluationTask
from fastadv.instrumentation.module_state import (
    get_module_device,
    preserve_module_state,
    preserve_rng_and_device,
    set_training_mode,
)
from fastadv.models.adapter import adapt_model, copy_model
from fastadv.models.function_module import Model, to_module
from fastadv.models.preprocessing import NormalizedModel
from fastadv.run_directory import Run

RunPath = str | os.PathLike[str]


def _load_source_run(run: Run, model: nn.Module | str | None) -> NormalizedModel:
    """A source run on the user's own code is built from the same `model` as the evaluated run."""
    if not run.needs_model:
        return run.load()
    recorded = run.config.get("model", "")
    require(
        not isinstance(model, str) or model.rpartition(os.sep)[2] == recorded.rpartition(os.sep)[2],
        f"The source run {run.path} was trained on {shlex.quote(recorded)}, which differs from --model. "
        "Pass it in Python, as source=fastadv.load(RUN, model=...).",
    )
    return run.load(copy_model(model))


def _adapt_source(source: nn.Module, target: EvaluationTarget) -> nn.Module:
    if not isinstance(source, NormalizedModel):
        return adapt_model(source, target.data[:2].to_batch(get_module_device(source)).images)
    require(
        map_class_names(source.classes, target.classes) == list(range(len(source.classes))),
        "The source model and the evaluated model have different classes.",
    )
    is_enlarged = source.shape != target.data.shape and source.shape == target.model.network_shape
    return upsample_inputs(source, target.data.shape) if is_enlarged else source


@contextmanager
def open_task(
    run: RunPath | None, data: Any, model: Model | str | None, source: Model | RunPath | None, options: dict[str, Any]
) -> Iterator[EvaluationTask]:
    """Resolve the arguments of `evaluate`. On exit, the caller's modules and the RNG state are restored."""
    values = coerce_options(options, EvaluationConfig, TargetConfig)
    config: EvaluationConfig = build_config(EvaluationConfig, values)
    if config.save_adversarial:
        require_new_npz(Path(config.save_adversarial).expanduser())
    device = select_device(config.device)
    retain_freed_memory(device)
    module = to_module(model) if callable(model) else model
    with ExitStack() as stack:
        stack.enter_context(preserve_module_state(module))
        stack.enter_context(preserve_rng_and_device(module))
        source_module: nn.Module | None = None
        if isinstance(source, str | os.PathLike):
            source_module = _load_source_run(Run.open(source), module)
        elif source is not None:
            source_module = to_module(source)
            stack.enter_context(preserve_module_state(source_module))
        opened_run = None if run is None else Run.open(run)
        target = open_target(opened_run, module, data, build_config(TargetConfig, values), config)
        stack.enter_context(set_training_mode(target.model.to(device), False))
        if source_module is not None:
            source_module = _adapt_source(source_module, target).to(device)
            stack.enter_context(set_training_mode(source_module, False))
        stack.enter_context(set_attack_modes(device))
        yield EvaluationTask(target, source_module, config, device)


def run_task(task: EvaluationTask, per_sample_path: Path | None = None) -> Evaluation:
    """Attack the model, and save the result in its run directory if it has one."""
    with limit_tuning(task.device, task.estimate_flops):
        result, sample_results = run_suite(task)
    if task.target.run:
        save_evaluation(task.target.run, result, task.config.attack or result.suite)
    if per_sample_path:
        write_file = partial(write_per_sample_csv, per_sample_path, task, sample_results)
        log_info(f"Wrote {get_distributed_context().run_on_primary(write_file)}.")
    return result


def evaluate(
    model_or_run: Model | RunPath | None = None,
    data: Any = None,
    *,
    model: Model | str | None = None,
    source: Model | RunPath | None = None,
    per_sample: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    **options: Any,
) -> Evaluation:
    """Attacks a module or function that takes pixels in [0, 1], or a run's model. `options` are `fastadv eval`'s flags.

    `data` is a name, a path, `(images, labels)`, a Dataset or a DataLoader; a run's own test data is the default.
    `source` is the run or module that transfer attacks are computed on. The model is not modified.
    `per_sample` is a new .csv file for each image's result.
    With `distributed`, the processes that torchrun started share the images, and all must make this call.
    """
    run = None
    if isinstance(model_or_run, str | os.PathLike):
        run = model_or_run
    elif model_or_run is not None:
        require(model is None, "Give the model once: as the first argument, or as model= with a run directory.")
        model = to_module(model_or_run)
    with init_distributed(distributed) as distributed_context:
        per_sample_path = None
        if per_sample is not None:
            per_sample_path = Path(coerce_options({"per_sample": per_sample}, PerSampleOptions)["per_sample"])
            per_sample_path = per_sample_path.expanduser()
            distributed_context.run_on_primary(partial(require_new_per_sample_file, per_sample_path))
        with open_task(run, data, model, source, options) as task:
            return run_task(task, per_sample_path)
