"""Builds a job's engine on the fastest execution config that passes the parity check."""

from collections.abc import Sequence

from torch import nn

from fastadv.allocator import retain_freed_memory
from fastadv.attacks.bpda import BpdaMode
from fastadv.attacks.input_validation import select_attack_execution
from fastadv.attacks.surrogate import apply_surrogate, build_surrogate
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.console import log_info, log_warning
from fastadv.device import select_dtype
from fastadv.distributed import get_distributed_context
from fastadv.instrumentation.dropout import DropoutPlan
from fastadv.models.weights import load_weights
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.parity_check import PARITY_SAMPLE_COUNT, ParityChecker
from fastadv.training.engine import Engine, FrozenModel
from fastadv.training.setup import Job


def select_training_execution(job: Job) -> ExecutionConfig:
    config = job.config
    example = job.train_set[: min(PARITY_SAMPLE_COUNT, config.batch_size)].to_batch(job.device)
    dropout_plan = None
    if job.method.dropout_p:
        dropout_plan = DropoutPlan(job.model, example.images, job.method.dropout_at)
        message = f"Dropout goes after {len(dropout_plan.sites)} activations"
        if dropout_plan.skip_path_count:
            message += f", and not after {dropout_plan.skip_path_count} on the skip path"
        log_info(f"{message}.")
    if job.gradient_diagnostics.bpda_mode is not BpdaMode.OFF:
        # The parity check cannot notice that a trace has frozen the result of a NumPy step.
        log_info(f"The model blocks its input gradient, which BPDA restores. Path: {EAGER_FP32}.")
        return EAGER_FP32
    if config.compile:
        log_info("Compiling. This is slow the first time, and cached after that.")
    requested = ExecutionConfig(
        select_dtype(job.device, config.amp),
        Rewrite.ALL,
        trace=True,
        compile=bool(config.compile),
        cuda_graph=bool(config.cuda_graph),
    )
    checker = ParityChecker(job.model, *example, training=True, dropout=dropout_plan)
    selected = select_execution_config(requested, checker.find_error, log_warning)
    execution = get_distributed_context().run_on_primary(lambda: selected)
    log_info(f"Path: {execution}.")
    return execution


def build_engine(job: Job, execution: ExecutionConfig, frozen_modules: Sequence[nn.Module] = ()) -> Engine:
    """`frozen_modules` are the method's teacher or source models."""
    retain_freed_memory(job.device)
    frozen_models = []
    for module in frozen_modules:
        example = job.train_set[:PARITY_SAMPLE_COUNT].to_batch(job.device)
        surrogate = build_surrogate(module, example, training=True)
        frozen_execution = select_attack_execution(surrogate, example, execution.to_eager())
        frozen_models.append(FrozenModel(module, frozen_execution, surrogate))
    if frozen_modules and job.method.fine_tunes:
        load_weights(job.model, frozen_modules[0].state_dict(), "the teacher")
    surrogate = apply_surrogate(job.model, job.gradient_diagnostics, training=True)
    return Engine(
        job.method,
        job.model,
        job.train_set,
        job.config,
        execution,
        job.device,
        frozen_models,
        log_warning,
        surrogate,
        job.extra_set,
    )
