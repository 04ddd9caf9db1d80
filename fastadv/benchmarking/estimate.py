"""Counts the work of a training step as a GPU would run it, uncompiled. It needs no GPU and measures nothing."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastadv import methods
from fastadv.benchmarking.epoch_timing import get_workload_options
from fastadv.benchmarking.operator_costs import Cost, count_operator
from fastadv.benchmarking.workload import WorkloadConfig, build_workload
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.compiler.fusion.api import select_most_fused, use_selector
from fastadv.compiler.loops import LOOP_MARKER
from fastadv.errors import InputError, make_unknown_choice_error, require, summarize_error
from fastadv_kernels.dispatch import use_triton


class Card(NamedTuple):
    """Peak rates from NVIDIA's data sheet for the SXM part."""

    flop_rate: float
    """Dense bf16. TF32, which cuDNN uses for fp32 by default, runs at half of it."""
    bandwidth: float


CARDS = {"a100": Card(312e12, 2.039e12), "h100": Card(989e12, 3.35e12), "h200": Card(989e12, 4.8e12)}
GPU_REWRITES = (
    Rewrite.CHANNELS_LAST
    | Rewrite.FP32_HEAD
    | Rewrite.POOL_FIRST
    | Rewrite.FOLD_BATCH_NORM
    | Rewrite.REORDER_DENSE
    | Rewrite.FUSE_KERNELS
)
"""The rewrites that have an effect on a GPU."""


@dataclass(frozen=True)
class Totals:
    launches: int
    gigabytes: float
    gigabytes_outside_products: float
    """Moved by operators other than convolutions and matrix products. An epilogue counts with its convolution."""
    gigaflops: float
    roofline_ms: float
    """For each operator, the longer of its arithmetic and its traffic at peak rates. Launch overhead is left out."""


@dataclass(frozen=True)
class StepEstimate:
    method: str
    model: str
    card: str
    precision: str
    fused: Totals
    """If every fused kernel wins its timing."""
    unfused: Totals
    """If none does."""
    operators: dict[str, Totals]
    """Of the fused step, longest roofline time first."""


@torch.library.register_fake(LOOP_MARKER)
def _clone_fake_carry(carry: list[torch.Tensor], count: int) -> list[torch.Tensor]:
    return [tensor.clone() for tensor in carry]


def _make_buffers_fake(model: nn.Module, fake_mode: FakeTensorMode) -> None:
    """Recording a call graph restores buffers through `.data`, which would put a fake value in a real tensor."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, fake_mode.from_tensor(buffer))


class _CostRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.costs: list[Cost] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.costs += count_operator(func, args, kwargs or {}, result)
        return result


def sum_costs(costs: Sequence[Cost], card: Card) -> Totals:
    return Totals(
        launches=sum(cost.launches for cost in costs),
        gigabytes=sum(cost.bytes for cost in costs) / 1e9,
        gigabytes_outside_products=sum(cost.bytes for cost in costs if not cost.flops) / 1e9,
        gigaflops=sum(cost.flops for cost in costs) / 1e9,
        roofline_ms=1e3 * sum(max(cost.flops / card.flop_rate, cost.bytes / card.bandwidth) for cost in costs),
    )


def record_step_costs(method: str, data: str, execution: ExecutionConfig, **overrides: Any) -> tuple[str, list[Cost]]:
    """The model's name, and the costs of `method`'s first step, built as in training and run on fake tensors."""
    overrides |= {"device": "cpu", "compile": False, "cuda_graph": False}
    # Any other config would start a parity check of the frozen models, which takes minutes in emulated bf16.
    engine = build_workload(method, data, execution=EAGER_FP32, **overrides).engine
    engine.execution = execution
    engine.frozen_models = [frozen._replace(execution=execution) for frozen in engine.frozen_models]
    engine.loader.prepare(0)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    for model in (engine.module, *(frozen.module for frozen in engine.frozen_models)):
        _make_buffers_fake(model, fake_mode)
    with fake_mode, use_triton(True), use_selector(select_most_fused), warnings.catch_warnings():
        # Restoring a model's buffers compares their addresses, which fake tensors lack.
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        program = engine.prepare_step()
        require(engine.execution == execution, f"Cannot estimate {method}: its step could not be traced and fused.")
        with _CostRecorder() as recorder:
            program()
    engine.close()
    return engine.config.model, recorder.costs


def _estimate_step(method: str, config: WorkloadConfig, card_name: str) -> StepEstimate:
    card = CARDS[card_name]
    if not config.amp:
        card = card._replace(flop_rate=card.flop_rate / 2)
    execution = ExecutionConfig(torch.bfloat16 if config.amp else torch.float32, GPU_REWRITES, trace=True)
    record_costs = partial(record_step_costs, method, config.data or "mnist", **get_workload_options(method, config))
    try:
        model, costs = record_costs(execution=execution)
        _, unfused_costs = record_costs(execution=replace(execution, rewrites=GPU_REWRITES & ~Rewrite.FUSE_KERNELS))
    except RuntimeError as error:
        raise InputError(f"Cannot estimate {method}, whose step must be traceable: {summarize_error(error)}") from error
    costs_by_operator = defaultdict(list)
    for cost in costs:
        costs_by_operator[cost.operator].append(cost)
    operators = {name: sum_costs(operator_costs, card) for name, operator_costs in costs_by_operator.items()}
    return StepEstimate(
        method=method,
        model=model,
        card=card_name,
        precision=execution.precision_name,
        fused=sum_costs(costs, card),
        unfused=sum_costs(unfused_costs, card),
        operators=dict(sorted(operators.items(), key=lambda item: -item[1].roofline_ms)),
    )


def estimate_methods(names: Sequence[str], config: WorkloadConfig, card_name: str) -> Iterator[StepEstimate]:
    if card_name not in CARDS:
        raise make_unknown_choice_error("card", card_name, CARDS)
    method_names = dict.fromkeys(methods.load_method(name)[0] for name in names)
    require(method_names, "Name one or more methods, as in `fastadv profile sads pgd --estimate`.")
    return (_estimate_step(method, config, card_name) for method in method_names)
