"""Summarizes per-sample results as an `Evaluation`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastadv.attacks.bpda import BpdaMode
from fastadv.attacks.surrogate import GradientDiagnostics
from fastadv.evaluation import masking_checks
from fastadv.evaluation.result import Check, ClassAccuracy, Coverage, CurvePoint, Evaluation, Verdict
from fastadv.evaluation.sample_results import PerSampleResults
from fastadv.evaluation.statistics import compute_wilson_interval
from fastadv.evaluation.suites import VERDICT_SUITES
from fastadv.evaluation.task import EvaluationTask
from fastadv.metrics import compute_balanced_accuracy, compute_fraction, compute_majority_baseline

_DEFAULT_UNCHECKED_REASON = "These attacks alone can overstate robustness. The standard suite gives a verdict."
_UNCHECKED_REASONS = {
    **dict.fromkeys(VERDICT_SUITES, "No attack runs at eps 0, so nothing was checked."),
    "quick": "This is a quick estimate, which can overstate robustness. The standard suite gives a verdict.",
    "autoattack": "This is the reference AutoAttack's figure. The standard suite gives a verdict.",
}


class SuiteOutcome(NamedTuple):
    point: CurvePoint
    checks: list[Check]
    coverage: Coverage | None


def _select_checks(outcomes: Sequence[SuiteOutcome]) -> list[Check]:
    """Return the checks at the largest eps that failed one, or else at the largest eps."""
    failed = [outcome for outcome in outcomes if not all(check.passed for check in outcome.checks)]
    return (failed or outcomes)[-1].checks


def list_notes(
    task: EvaluationTask, results: PerSampleResults, diagnostics: GradientDiagnostics, class_count: int
) -> list[str]:
    notes = list(task.target.notes)
    if task.target.target_index is not None:
        notes.append(
            f"The attacks changed {int((results.correct & ~results.robust).sum()):,} of {int(results.correct.sum()):,} "
            "correct predictions to the target class. A change to any other class counts as robust."
        )
    if class_count < 4 and any(stage.name.startswith("apgd-t") for stage in task.suite.stages):
        notes.append(f"With {class_count} classes, APGD-T uses the margin loss, since the DLR loss needs four.")
    if nonfinite_count := int(results.has_nonfinite_gradient.sum()):
        notes.append(f"{nonfinite_count:,} images gave a gradient that is not finite. None of them counts as robust.")
    if diagnostics.is_stochastic:
        notes.append(
            "The outputs are random, so the attacks averaged several samples (EOT), "
            f"and each prediction is the majority vote of {task.config.draws:,} draws."
        )
    if diagnostics.bpda_mode is not BpdaMode.OFF:
        notes.append("The attacks treated a non-differentiable step as the identity in the backward pass (BPDA).")
    if diagnostics.temperature != 1:
        notes.append(f"The logits saturate the softmax, so the attacks divided them by {diagnostics.temperature:.3g}.")
    if diagnostics.outputs_probabilities:
        notes.append("The model returns probabilities, so the attacks used their logarithms.")
    return notes


def _compute_class_accuracies(labels: Tensor, classes: Sequence[str], results: PerSampleResults) -> list[ClassAccuracy]:
    accuracies = []
    for label in labels.unique().tolist():
        class_mask = labels == label
        accuracy = ClassAccuracy(
            name=classes[label],
            n=int(class_mask.sum()),
            clean_accuracy=compute_fraction(results.correct[class_mask]),
            robust_accuracy=compute_fraction(results.robust[class_mask]),
        )
        accuracies.append(accuracy)
    return accuracies


def summarize_results(
    task: EvaluationTask,
    results: PerSampleResults,
    outcomes: Sequence[SuiteOutcome],
    *,
    notes: list[str],
    provenance: dict[str, Any],
    seconds: float,
) -> Evaluation:
    """`outcomes` has one entry for each eps, in ascending order."""
    suite = task.suite
    data = task.data
    eps = task.eps
    sample_count = len(data)
    verdict: Verdict = "unchecked"
    reason = _UNCHECKED_REASONS.get(suite.name, _DEFAULT_UNCHECKED_REASON)
    if checks := _select_checks(outcomes):
        verdict, reason = masking_checks.determine_verdict(checks, int(results.correct.sum()))
    distances = results.distance[results.correct & ~results.robust & (results.distance > 0)]
    return Evaluation(
        suite=suite.name,
        norm=task.norm,
        eps=eps if math.isfinite(eps) else None,
        n=sample_count,
        clean_accuracy=compute_fraction(results.correct),
        robust_accuracy=compute_fraction(results.robust),
        clean_interval=compute_wilson_interval(int(results.correct.sum()), sample_count),
        robust_interval=compute_wilson_interval(int(results.robust.sum()), sample_count),
        attacks={name: compute_fraction(robust) for name, robust in results.robust_by_attack.items()},
        cascade=suite.cascade,
        verdict=verdict,
        reason=reason,
        checks=checks,
        per_class=_compute_class_accuracies(data.labels, task.target.classes, results),
        notes=notes,
        seconds=seconds,
        success_rate=(int((~results.correct).sum()) + len(distances)) / sample_count if suite.is_minimum_norm else None,
        mean_l2=distances.mean().item() if suite.is_minimum_norm and len(distances) else None,
        provenance=provenance,
        image_size=list(data.shape[1:]),
        balanced_clean_accuracy=compute_balanced_accuracy(results.correct, data.labels),
        balanced_robust_accuracy=compute_balanced_accuracy(results.robust, data.labels),
        majority_baseline=compute_majority_baseline(data.labels),
        coverage=outcomes[-1].coverage,
        restrictions=task.restrictions,
        curve=[outcome.point for outcome in outcomes] if len(outcomes) > 1 else None,
    )
