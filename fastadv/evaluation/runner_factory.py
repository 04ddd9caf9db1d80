"""Builds an evaluation's attack runner: its batch size, its execution config and, if needed, a surrogate model."""

import functools
from dataclasses import replace

import torch
from torch import nn

from fastadv.attacks.constraints import Constraints
from fastadv.attacks.decision_rules import NOT_TARGET_LABEL, MajorityVoteModel, TargetClassModel
from fastadv.attacks.input_validation import select_attack_execution
from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.surrogate import GradientDiagnostics, apply_surrogate, diagnose_gradients, require_gradients
from fastadv.attacks.threat_model import AttackNorm
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.data.dataset import Batch
from fastadv.device import select_dtype, should_compile
from fastadv.errors import require
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.masking_checks import count_degenerate_gradients
from fastadv.instrumentation.model_analysis import count_forward_flops, measure_activation_bytes

_TRACE_COST_PASSES = 5_000
_COMPILE_FLOPS_MULTIPLIER = 3
"""An attack has no weight update to compile, so it amortizes compilation in a third of the FLOPs of training."""
_ACTIVATION_MEMORY_FRACTION = 0.25
"""For one attack pass. CUDA graphs hold one pass, a new program's warm-up needs another, and cuDNN needs workspace."""


def compute_max_batch_size(model: nn.Module, example: Batch, memory_bytes: int) -> int:
    bytes_per_sample = max(1, measure_activation_bytes(model, example.images))
    return max(1, int(_ACTIVATION_MEMORY_FRACTION * memory_bytes) // bytes_per_sample)


def select_batch_size(model: nn.Module, example: Batch, sample_count: int, flops_per_sample: float = torch.inf) -> int:
    """Large batches saturate a GPU. Small batches fit a CPU's cache, which matters unless the model is very small."""
    images = example.images
    if images.is_cuda:
        upper_limit = 1024
    elif flops_per_sample < 1e7:
        upper_limit = 256
    else:
        upper_limit = 128
    resolution_limit = min(upper_limit, 512) * 64 * 64 // images.shape[2:].numel()
    batch_size = min(sample_count, max(16, min(upper_limit, resolution_limit)))
    if not images.is_cuda:
        return batch_size
    # Total memory, since free memory varies between runs and an evaluation resumes only at the same batch size.
    total_memory = torch.cuda.get_device_properties(images.device).total_memory
    return min(batch_size, compute_max_batch_size(model, example, total_memory))


def build_reference_model(model: nn.Module, diagnostics: GradientDiagnostics, config: EvaluationConfig) -> nn.Module:
    """Return the model whose predictions are scored."""
    if diagnostics.is_stochastic:
        return MajorityVoteModel(model, config.draws)
    return model


def build_runner(
    model: nn.Module,
    example: Batch,
    constraints: Constraints | AttackNorm,
    config: EvaluationConfig,
    sample_count: int,
    pass_count: int,
    *,
    uses_gradients: bool = True,
    target_index: int | None = None,
) -> tuple[AttackRunner, GradientDiagnostics]:
    """Build a runner for about `pass_count` model passes on each of `sample_count` samples.

    With `target_index`, the runner's model is a `TargetClassModel`.
    """
    device = example.images.device
    require(device.type == "cuda" or not config.cuda_graph, "--cuda-graph needs a CUDA device. Leave it out.")
    diagnostics = diagnose_gradients(model, example, len(example.labels))
    if uses_gradients:
        require_gradients(diagnostics)
    surrogate = apply_surrogate(model, diagnostics)

    if config.has_user_attack:
        # It calls the module itself, so no optimization would apply to it.
        config = replace(config, amp=False, compile=False, cuda_graph=False)
    should_trace = bool(config.compile or config.cuda_graph) or pass_count * sample_count > _TRACE_COST_PASSES
    requested = ExecutionConfig(
        dtype=select_dtype(device, config.amp),
        rewrites=Rewrite.ALL if pass_count > 2 else Rewrite.NONE,
        trace=should_trace,
        compile=bool(config.compile),
        cuda_graph=should_trace and device.type == "cuda" and config.cuda_graph is not False,
    )
    if not diagnostics.is_blocked and count_degenerate_gradients(model, diagnostics, example).nonfinite_count:
        # The parity check cannot validate any optimization on such a model.
        requested = EAGER_FP32
    reference = build_reference_model(model, diagnostics, config)
    if target_index is not None:
        reference = TargetClassModel(reference, target_index)
        surrogate = TargetClassModel(surrogate, target_index)
        example = Batch(example.images, torch.full_like(example.labels, NOT_TARGET_LABEL))
    execution = select_attack_execution(surrogate, example, requested)

    @functools.cache
    def select_compiled_execution() -> ExecutionConfig:
        return select_attack_execution(surrogate, example, replace(execution, compile=True))

    def select_execution(total_flops: float) -> ExecutionConfig:
        """Compilation is deferred, since `total_flops` depends on how many samples remain active."""
        # The unrolled bisections of an L1 step take minutes to compile.
        is_automatic = config.compile is None and execution.trace and runner.norm != "l1"
        if is_automatic and should_compile(device, _COMPILE_FLOPS_MULTIPLIER * total_flops, surrogate):
            return select_compiled_execution()
        return execution

    flops_per_sample = count_forward_flops(surrogate, example.images[:2])
    batch_size = config.batch_size or select_batch_size(surrogate, example, sample_count, flops_per_sample)
    runner = AttackRunner(
        reference,
        execution,
        constraints,
        device,
        min(sample_count, batch_size),
        surrogate=surrogate,
        flops_per_sample=flops_per_sample,
        select_execution=select_execution,
    )
    return runner, diagnostics
