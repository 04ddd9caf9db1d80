"""Collects the content of a report, and evaluates each model that has no current saved evaluation."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastadv.console import log_info
from fastadv.errors import require
from fastadv.evaluation import curves
from fastadv.evaluation.api import RunPath, open_task, run_task
from fastadv.evaluation.multiple_runs import name_model, open_run_task, open_runs
from fastadv.evaluation.result import Evaluation
from fastadv.evaluation.runner_factory import build_runner
from fastadv.evaluation.saved_results import is_current, load_saved_evaluations
from fastadv.evaluation.suites import VERDICT_SUITES
from fastadv.evaluation.task import EvaluationTask
from fastadv.models.function_module import Model
from fastadv.report.data import ModelReport, TrainingRecord
from fastadv.report.page import require_replaceable, write_page
from fastadv.run_directory import PICTURE_COUNT, Run

_EVALUATION_IMAGES = 1000
_CURVE_IMAGES = 128


def _select_headline(results: Sequence[Evaluation]) -> Evaluation | None:
    candidates = [result for result in results if result.suite in VERDICT_SUITES]
    return max(candidates, key=lambda result: (result.n, result.suite == "full"), default=None)


def _satisfies_request(result: Evaluation, task: EvaluationTask) -> bool:
    """Return whether `result` has every eps of `task`, and the full suite if `task` asks for that."""
    if task.config.suite == "full" and result.suite != "full":
        return False
    evaluated_eps = {result.eps, *(point["eps"] for point in result.curve or ())}
    return evaluated_eps.issuperset(task.config.eps or ())


def _select_curve_evaluation(
    headline: Evaluation, saved: Sequence[Evaluation], task: EvaluationTask
) -> Evaluation | None:
    """Prefer `headline`. Another current evaluation can have any largest eps."""
    if headline.curve:
        return headline
    candidates = [
        result
        for result in saved
        if result.curve and is_current(result, replace(task, target=replace(task.target, eps=result.curve[-1]["eps"])))
    ]
    return _select_headline(candidates) or max(candidates, key=lambda result: result.n, default=None)


def _read_training_record(run: Run, checkpoint: str) -> TrainingRecord:
    return TrainingRecord(run.config, run.summary, run.metrics, checkpoint, run.pictures)


def _collect_model_report(name: str, task: EvaluationTask, training: TrainingRecord | None) -> ModelReport:
    limit = task.config.limit
    saved = load_saved_evaluations(task.target.run) if task.target.run else []
    saved = [result for result in saved if limit is None or result.n == len(task.data)]
    current = [result for result in saved if is_current(result, task)]
    headline = _select_headline([result for result in current if _satisfies_request(result, task)])
    task = replace(task, config=replace(task.config, limit=headline.n if headline else limit or _EVALUATION_IMAGES))
    if headline is None:
        log_info(f"Evaluating {name}, which has no current saved evaluation.")
        headline = run_task(task)

    log_info(f"Computing the curves for {name}.")
    batch = task.load_example(_CURVE_IMAGES)
    image_count = len(batch.labels)
    # The curves have no fp32 stage, so they never use half precision.
    fp32_config = replace(task.config, amp=False)
    runner, _ = build_runner(
        task.target.model, batch, task.constraints, fp32_config, image_count, 2 * curves.STEP_COUNTS[-1]
    )
    return ModelReport(
        name=name,
        training=training,
        classes=task.target.classes,
        headline=headline,
        others=[result for result in current if result.suite not in (*VERDICT_SUITES, "quick")],
        curve_evaluation=_select_curve_evaluation(headline, saved, task),
        curve_images=image_count,
        by_eps=curves.compute_accuracy_by_eps(runner, batch, task.eps),
        by_steps=curves.compute_accuracy_by_steps(runner, batch, task.eps),
        examples=curves.generate_examples(runner, task.load_example(PICTURE_COUNT), task.eps),
    )


def _collect_run_reports(
    runs: Sequence[Run], data: Any, model: Model | str | None, options: dict[str, Any]
) -> list[ModelReport]:
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]
    records = [_read_training_record(run, options.get("checkpoint") or "best") for run in runs]
    open_run = partial(open_run_task, data=data, model=model, source=None, options=options)
    # A bad run is reported before the first attack.
    for run in runs[1:]:
        with open_run(run):
            pass
    reports = []
    for run, name, record in zip(runs, names, records, strict=True):
        with open_run(run) as task:
            reports.append(_collect_model_report(name, task, record))
    return reports


def _resolve_page_path(out: RunPath | None, runs: Sequence[Run]) -> Path:
    if out:
        path = Path(out).expanduser()
    elif runs:
        path = runs[0].path / ("report" if len(runs) == 1 else "comparison")
    else:
        path = Path("report")
    return path if path.suffix.lower() in (".html", ".htm") else path / "report.html"


def write_report(
    runs: Sequence[RunPath] | RunPath = (),
    out: RunPath | None = None,
    *,
    model: str | Model | None = None,
    data: Any = None,
    **options: Any,
) -> Path:
    """Write the page and its figures for `runs`, or else for `model`, and return the page's path.

    `options` are the flags of `fastadv report`. Without `runs`, a module passed as `model` is not modified.
    """
    require(not callable(runs), "Pass a module or function as model=..., and run directories as the first argument.")
    opened_runs = open_runs([runs] if isinstance(runs, str | os.PathLike) else runs, model)
    require(
        opened_runs or model is not None,
        "Name run directories, as in `fastadv report runs/NAME`, or give --model with --weights and --data.",
    )
    require(
        options.get("attack") is None and options.get("suite") in (None, *VERDICT_SUITES),
        "A report needs a verdict. Omit attack=, and give suite= only as 'standard' or 'full'.",
    )
    for run in opened_runs:
        require(run.summary["status"] != "failed", f"{run.path} failed, so it has no model to report on.")
    page = _resolve_page_path(out, opened_runs)
    if opened_runs:
        require_replaceable(page)
        reports = _collect_run_reports(opened_runs, data, model, options)
    else:
        with open_task(None, data, model, None, options) as task:
            # After the inputs are validated, since this creates a directory.
            require_replaceable(page)
            reports = [_collect_model_report(name_model(model, options.get("weights")), task, None)]
    write_page(page, reports)
    return page
