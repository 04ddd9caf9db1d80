"""The record in summary.json, and the messages that open and close a run."""

from dataclasses import dataclass
from typing import Literal

from fastadv.attacks.threat_model import describe_threat
from fastadv.console import log_info, log_warning
from fastadv.distributed import get_distributed_context
from fastadv.metrics import ValidationMetrics
from fastadv.run_directory import FORMAT_VERSION, Run
from fastadv.training.setup import Job
from fastadv.types import Shape, format_shape

Status = Literal["ok", "collapsed", "failed"]
_MAX_LOGGED_CLASSES = 20
_IMBALANCE_RATIO = 1.25
"""Classes count as imbalanced when the largest is this many times the mean size."""


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The field names are the keys of summary.json."""

    format_version: int = FORMAT_VERSION
    status: Status
    reason: str | None
    first_collapse_step: int | None
    method: str
    eps: float
    norm: str
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    balanced_clean_accuracy: float | None = None
    balanced_robust_accuracy: float | None = None
    majority_baseline: float | None = None
    attack: str | None = None
    n: int | None = None
    scored_on: Literal["test", "held-out"] | None = None
    best_step: int | None = None
    best_probe: ValidationMetrics | None = None
    steps: int
    epochs: float
    resumed_from_step: int
    train_seconds: float
    probe_seconds: float
    teacher_seconds: float
    epoch_seconds: list[float]
    fast_path: str
    ranks: int
    skipped_files: int
    torch: str
    classes: list[str]
    shape: Shape
    kernel_choices: dict[str, str]


def log_config(job: Job) -> None:
    config = job.config
    if config.data == "sample":
        log_info("Using the bundled sample of Fashion-MNIST (10,000 training images). Choose other data with --data.")
    length = f"{config.total_steps:,} steps" if config.total_steps else f"{config.epochs} epochs"
    devices = str(job.device)
    if (world_size := get_distributed_context().world_size) > 1:
        devices += f" and {world_size - 1} more"
    log_info(
        f"Training {job.method_name} on {len(job.train_set):,} images with {len(job.validation_set):,} for validation: "
        f"{config.model}, {format_shape(job.model.shape)}, {config.budget or length}, {devices}, "
        f"{config.loader} loader."
    )
    classes = job.model.classes
    class_names = ", ".join(classes[:_MAX_LOGGED_CLASSES])
    if len(classes) > _MAX_LOGGED_CLASSES:
        class_names += ", ..."
    log_info(f"{len(classes):,} classes, in label order: {class_names}")
    advice = "" if config.preset else " Set --eps to the threat that matters for your data."
    log_info(f"Threat: {describe_threat(config.eps, config.norm)}.{advice}", "bold")


def log_summary(run: Run) -> None:
    summary = run.summary
    if summary.get("teacher_seconds"):
        log_info(
            f"Training took {summary['train_seconds']:,.0f} s, and its teacher or source models "
            f"{summary['teacher_seconds']:,.0f} s before that."
        )
    if summary["status"] == "failed":
        log_warning(f"FAILED: {summary['reason']}.")
    else:
        size = f" of {format_shape(summary['shape'])}" if "shape" in summary else ""
        images = f"test images{size}"
        if summary["scored_on"] != "test":
            images = f"validation images{size}, which also selected the weights"
        log_info(
            f"Quick estimate on {summary['n']:,} {images}: "
            f"{summary['clean_accuracy']:.1%} clean, {summary['robust_accuracy']:.1%} under {summary['attack']} at "
            f"{describe_threat(summary['eps'], summary['norm'])}. Stronger attacks can go lower: run `fastadv eval`.",
            "bold",
        )
        if summary.get("majority_baseline", 0) * len(summary["classes"]) > _IMBALANCE_RATIO:
            log_info(
                f"The classes are imbalanced. Balanced accuracy is {summary['balanced_clean_accuracy']:.1%} clean and "
                f"{summary['balanced_robust_accuracy']:.1%} under attack. "
                f"The majority baseline is {summary['majority_baseline']:.1%}.",
                "bold",
            )
        log_info(f"These are the best weights, from step {summary['best_step']} of {summary['steps']}.")
    if summary["status"] == "collapsed":
        log_warning(
            f"COLLAPSED: {summary['reason']}. Single-step accuracy says nothing about the last weights' robustness."
        )
    elif summary["first_collapse_step"] is not None and summary["status"] == "ok":
        log_warning(f"The run collapsed at step {summary['first_collapse_step']}, and had recovered by the end.")
    log_info(f"Run directory: {run.path}")
