"""Runs a suite on a model, at each value of eps."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.surrogate import GradientDiagnostics
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.data.dataset import Batch
from fastadv.distributed import get_distributed_context
from fastadv.errors import Interrupted
from fastadv.evaluation.adaptive_search import run_adaptive_search
from fastadv.evaluation.adversarial_export import save_adversarial
from fastadv.evaluation.autoattack import require_autoattack
from fastadv.evaluation.cache_key import FINGERPRINT_SAMPLE_COUNT, CacheKey
from fastadv.evaluation.masking_checks import count_degenerate_gradients
from fastadv.evaluation.masking_monitor import DIAGNOSTIC_SAMPLE_COUNT, MaskingMonitor
from fastadv.evaluation.progress_cache import ProgressCache
from fastadv.evaluation.result import CurvePoint, Evaluation
from fastadv.evaluation.runner_factory import build_reference_model, build_runner, select_batch_size
from fastadv.evaluation.sample_results import PerSampleResults
from fastadv.evaluation.stage_runner import StageRunner
from fastadv.evaluation.suite_runner import SuiteRunner
from fastadv.evaluation.suites import VERDICT_SUITES, add_fp32_stage
from fastadv.evaluation.summary import SuiteOutcome, list_notes, summarize_results
from fastadv.evaluation.task import EvaluationTask
from fastadv.instrumentation.model_analysis import require_logits
from fastadv.metrics import compute_fraction


def _run_at_eps(
    task: EvaluationTask,
    stage_runner: StageRunner,
    results: PerSampleResults,
    diagnostics: GradientDiagnostics,
    example: Batch,
) -> SuiteOutcome:
    """Attack the samples that are still robust in `results`, and update it."""
    suite = task.suite
    if suite.name in VERDICT_SUITES and stage_runner.runner.execution.dtype != torch.float32:
        suite = add_fp32_stage(suite)
    suite_runner = SuiteRunner(stage_runner, suite, task.eps, results)
    checks = []
    coverage = None
    if task.eps > 0 and suite.name in VERDICT_SUITES:
        counts = count_degenerate_gradients(task.target.model, diagnostics, example)
        monitor = MaskingMonitor(suite_runner, diagnostics, counts)
        if suite.name == "standard":
            coverage = run_adaptive_search(suite_runner, monitor.is_masked)
        else:
            suite_runner.run_cascade()
        checks = monitor.run_checks()
    elif task.eps > 0 and suite.cascade:
        suite_runner.run_cascade()
    elif task.eps > 0:
        suite_runner.run_independently()
    if suite.cascade or task.eps == 0:
        results.set_cascade_results([stage.name for stage in suite.stages])
    return SuiteOutcome(CurvePoint(eps=task.eps, robust_accuracy=compute_fraction(results.robust)), checks, coverage)


def _save_images(path: Path, task: EvaluationTask, results: PerSampleResults, runner: AttackRunner) -> str:
    """Return a note on the saved file."""
    assert results.adversarial is not None
    save_images = partial(
        save_adversarial,
        path,
        images=results.adversarial,
        labels=task.data.labels,
        indices=task.indices,
        robust=results.robust,
        classes=task.target.classes,
        runner=runner,
    )
    misclassified_count = get_distributed_context().run_on_primary(save_images)
    return f"Saved {len(task.data):,} images to {path}. Reloaded, {misclassified_count:,} of them are misclassified."


def _build_stage_runner(
    task: EvaluationTask, example: Batch, cache_key: CacheKey
) -> tuple[StageRunner, GradientDiagnostics]:
    suite = task.suite
    config = replace(task.config, amp=task.config.amp and not suite.is_minimum_norm)
    target_index = task.target.target_index
    transfer_passes = sum(stage.passes for stage in suite.stages if stage.category == "transfer")
    white_box_passes = sum(stage.passes for stage in suite.stages) - transfer_passes
    build_task_runner = partial(
        build_runner,
        example=example,
        constraints=task.constraints,
        sample_count=len(task.data),
        target_index=target_index,
    )
    runner, diagnostics = build_task_runner(
        task.target.model,
        config=config,
        pass_count=white_box_passes if task.eps else 0,
        uses_gradients=task.eps > 0 and suite.uses_gradients,
    )
    scoring_runner = runner
    if target_index is not None:
        reference = build_reference_model(task.target.model, diagnostics, config)
        scoring_runner = AttackRunner(reference, EAGER_FP32, task.constraints, task.device, runner.batch_size)
    source_runner = None
    if task.source is not None:
        source_runner, _ = build_task_runner(task.source, config=replace(config, amp=False), pass_count=transfer_passes)
    # Stage indices depend on the precision that the parity check allowed.
    progress_cache = ProgressCache(replace(cache_key, settings=f"{cache_key.settings} {runner.execution.dtype}"))
    stage_runner = StageRunner(
        data=task.data,
        runner=runner,
        scoring_runner=scoring_runner,
        target_index=target_index,
        source_runner=source_runner,
        seed=config.seed,
        progress_cache=progress_cache,
        keep_images=bool(config.save_adversarial),
    )
    return stage_runner, diagnostics


def run_suite(task: EvaluationTask) -> tuple[Evaluation, PerSampleResults]:
    start_time = time.perf_counter()
    model = task.target.model
    config = task.config
    label_count = int(task.data.labels.max()) + 1
    shape_check_batch = task.load_example(2)
    class_count = require_logits(model, shape_check_batch.images, label_count)
    batch_size = config.batch_size or select_batch_size(model, shape_check_batch, len(task.data))
    example = task.load_example(min(DIAGNOSTIC_SAMPLE_COUNT, max(batch_size, FINGERPRINT_SAMPLE_COUNT)))
    if task.suite.name == "autoattack":
        require_autoattack(class_count)
    if task.source is not None:
        require_logits(task.source, shape_check_batch.images, label_count)
    cache_key = task.compute_cache_key()

    torch.manual_seed(config.seed)
    stage_runner, diagnostics = _build_stage_runner(task, example, cache_key)
    torch.manual_seed(config.seed)
    try:
        results = stage_runner.classify_clean_images()
        outcomes = [
            _run_at_eps(eps_task, stage_runner, results, diagnostics, example) for eps_task in task.split_by_eps()
        ]
    except KeyboardInterrupt as interrupt:
        stage_runner.progress_cache.save()
        raise Interrupted.from_interrupt(interrupt, "Stopped. Run the same evaluation again to continue it.") from None

    notes = list_notes(task, results, diagnostics, class_count)
    if config.save_adversarial:
        path = Path(config.save_adversarial).expanduser()
        notes.append(_save_images(path, task, results, stage_runner.scoring_runner))
    stage_runner.progress_cache.discard()
    execution = stage_runner.runner.execution
    if stage_runner.runner.program_cache.has_compile_failed:
        execution = replace(execution, compile=False)
    provenance = {
        "weights": cache_key.models[0].weights,
        "data": cache_key.data,
        "fast_path": str(execution),
        "seed": config.seed,
        "source": None if task.source is None else cache_key.models[1].weights,
        "cache_key": asdict(cache_key),
    }
    seconds = time.perf_counter() - start_time
    return summarize_results(task, results, outcomes, notes=notes, provenance=provenance, seconds=seconds), results
