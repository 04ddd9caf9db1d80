"""Stores evaluations in a run directory, and finds those that are still valid."""

import re
from dataclasses import replace
from pathlib import Path

from fastadv.atomic_io import write_json
from fastadv.console import log_warning
from fastadv.distributed import get_distributed_context
from fastadv.errors import InputError
from fastadv.evaluation.cache_key import CacheKey
from fastadv.evaluation.result import Evaluation
from fastadv.evaluation.task import EvaluationTask
from fastadv.run_directory import FORMAT_VERSION, Run, name_damaged_file, read_json, require_known_format


def get_cache_key(result: Evaluation) -> CacheKey | None:
    return CacheKey.from_dict(result.provenance.get("cache_key"))


def save_evaluation(run: Run, result: Evaluation, name: str) -> None:
    """The file name contains the cache key's digest, so only a repeated evaluation overwrites a file."""
    cache_key = get_cache_key(result)
    assert cache_key is not None
    if not get_distributed_context().is_primary:
        return
    if not re.fullmatch(r"[\w-]+", str(name)):
        name = "user-attack"
    path = run.path / "evaluations" / f"{name}-{cache_key.digest[:12]}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION, **result.to_dict()})
    except OSError as error:
        log_warning(f"Cannot save the evaluation in {run.path}: {error}")


def read_evaluation(path: Path) -> Evaluation | None:
    """Return None if the file is absent or damaged, since the evaluation can be repeated."""
    if not path.exists():
        return None
    try:
        with name_damaged_file(path):
            values = dict(read_json(path))
            version = values.pop("format_version", FORMAT_VERSION)
            result = Evaluation.from_dict(values) if version == FORMAT_VERSION else None
    except InputError as error:
        log_warning(f"{error} It is ignored.")
        return None
    require_known_format(version, path)
    return result


def load_saved_evaluations(run: Run) -> list[Evaluation]:
    return [result for path in sorted(run.path.glob("evaluations/*.json")) if (result := read_evaluation(path))]


def find_saved_evaluation(run: Run, cache_key: CacheKey) -> Evaluation | None:
    return next((result for result in load_saved_evaluations(run) if cache_key.matches(get_cache_key(result))), None)


def is_current(result: Evaluation, task: EvaluationTask) -> bool:
    """Return whether `result` holds for the model, threat model and test set of `task`, whichever attacks it ran."""
    saved_key = get_cache_key(result)
    if saved_key is None or (result.eps, result.norm, result.restrictions) != (task.eps, task.norm, task.restrictions):
        return False
    key = replace(task, config=replace(task.config, limit=result.n)).compute_cache_key()
    return replace(key, settings=saved_key.settings).matches(replace(saved_key, models=saved_key.models[:1]))
