"""Evaluates several runs with the same options."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fastadv.config_parsing import format_flag
from fastadv.console import log_info
from fastadv.distributed import get_distributed_context
from fastadv.errors import require
from fastadv.evaluation.api import RunPath, open_task, run_task
from fastadv.evaluation.saved_results import find_saved_evaluation
from fastadv.evaluation.seed_groups import NamedEvaluation
from fastadv.evaluation.task import EvaluationTask
from fastadv.models.factory import IN_MEMORY
from fastadv.models.function_module import Model
from fastadv.run_directory import Run


def name_model(model: Model | str | None, weights: str | os.PathLike[str] | None) -> str:
    """Return a name for a model that has no run directory."""
    name = model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
    return f"{name} ({Path(weights).name})" if weights else name


def open_runs(paths: Sequence[RunPath], model: Model | str | None) -> list[Run]:
    """Open the run directories, and require that the one `model` can stand for all that need it."""
    runs = [Run.open(path) for path in paths]
    recorded_models = {run.config.get("model", IN_MEMORY) for run in runs if run.needs_model} - {IN_MEMORY}
    # Weights also load into other code with the same parameter shapes, which would give a wrong accuracy.
    require(
        model is None or len({recorded.rpartition(os.sep)[2] for recorded in recorded_models}) <= 1,
        f"These runs were trained on different models ({', '.join(sorted(recorded_models))}), and --model names only "
        "one. Use one command for each model.",
    )
    return runs


@contextmanager
def open_run_task(
    run: Run, data: Any, model: Model | str | None, source: RunPath | None, options: dict[str, Any]
) -> Iterator[EvaluationTask]:
    """Like `open_task`, but only a run on user code gets `model`, and an error names the run."""
    try:
        with open_task(run, data, model if run.needs_model else None, source, options) as task:
            yield task
    except Exception as error:
        error.add_note(f"The run is {run.path}.")
        raise


def evaluate_runs(
    paths: Sequence[RunPath],
    data: Any = None,
    *,
    model: Model | str | None = None,
    source: RunPath | None = None,
    **options: Any,
) -> Iterator[NamedEvaluation]:
    """Validate every run, then yield each result as it finishes. A saved result with the same cache key is reused."""
    for name in ("per_sample", "save_adversarial"):
        require(options.get(name) is None, f"{format_flag(name)} takes one run. Evaluate each run separately.")
    runs = open_runs(paths, model)
    resolved_paths = [run.path.resolve() for run in runs]
    for run, path in zip(runs, resolved_paths, strict=True):
        require(resolved_paths.count(path) == 1, f"{run.path} is given more than once.")
    require(model is None or any(run.needs_model for run in runs), "These runs have their own models. Omit --model.")

    # Each task is opened twice, so that only one model and one test set are in memory at a time.
    saved_results = []
    for run in runs:
        with open_run_task(run, data, model, source, options) as task:
            find_saved = partial(find_saved_evaluation, run, task.compute_cache_key())
            saved_results.append(get_distributed_context().run_on_primary(find_saved))

    for run_number, (run, result) in enumerate(zip(runs, saved_results, strict=True), 1):
        log_info(f"Run {run_number} of {len(runs)}: {run.path}", "bold")
        if result is None:
            with open_run_task(run, data, model, source, options) as task:
                result = run_task(task)
        else:
            log_info("Reusing its saved evaluation, which has the same model, images and settings.")
        yield NamedEvaluation(str(run.path), run, result)
