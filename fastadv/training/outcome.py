"""Decides whether a finished run succeeded, and scores its weights."""

from dataclasses import replace

from fastadv.attacks.screen import SCREEN_NAME
from fastadv.console import log_info
from fastadv.data.dataset import ImageDataset
from fastadv.metrics import compute_balanced_accuracy, compute_fraction, compute_majority_baseline
from fastadv.training.monitor import Monitor
from fastadv.training.setup import Job
from fastadv.training.summary import RunSummary, Status
from fastadv.training.validation import Validator


def determine_status(
    monitor: Monitor, validator: Validator, train_set: ImageDataset, diverged_step: int | None
) -> tuple[Status, str | None]:
    """Return the status, and its reason unless it is ok."""
    if diverged_step is not None:
        return "failed", f"the loss stopped being finite by step {diverged_step}. Try a lower --lr"
    _, last_metrics = monitor.validations[-1]
    if last_metrics.constant:
        return "failed", "the model gives every image the same class. Try more --epochs, or a lower --lr or --eps"
    if reason := validator.detect_chance_level(train_set):
        return "failed", f"{reason}. Try more --epochs, another --lr, or a lower --eps"
    if validator.update_surrogate().is_blocked:
        return "failed", "the trained model masks its input gradient. Try `fastadv eval --attack square`"
    if reason := monitor.detect_collapse():
        return "collapsed", reason
    return "ok", None


def add_accuracies(summary: RunSummary, validator: Validator, job: Job) -> RunSummary:
    dataset = job.test_set or job.validation_set
    log_info(f"Scoring {len(dataset):,} images with the {SCREEN_NAME}.")
    correct, robust = validator.score_dataset(dataset)
    return replace(
        summary,
        clean_accuracy=compute_fraction(correct),
        robust_accuracy=compute_fraction(robust),
        balanced_clean_accuracy=compute_balanced_accuracy(correct, dataset.labels),
        balanced_robust_accuracy=compute_balanced_accuracy(robust, dataset.labels),
        majority_baseline=compute_majority_baseline(dataset.labels),
        attack=SCREEN_NAME,
        n=len(dataset),
        scored_on="test" if job.test_set else "held-out",
    )
