"""Traces a function of a caller's batch once for each key that recurs, and replays it on later batches."""

import functools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastadv.compiler.cuda_graph import GraphMemoryPool
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.console import log_warning
from fastadv.errors import InputError, summarize_error
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.program import build_program

BatchFunction = Callable[..., Sequence[Tensor]]
"""Takes tensors, and returns tensors that the caller owns."""
FunctionFactory = Callable[[ExecutionConfig], BatchFunction]

_MAX_PROGRAM_COUNT = 8
_MAX_COUNTED_KEYS = 256
_INITIAL_TRACE_BUDGET = 4
_CALLS_PER_EXTRA_TRACE = 50
"""Tracing takes about as long as tens of calls, so a caller whose key always changes must not trace on each."""


class ProgramStore:
    """The programs of one model at one precision. The least recently used is evicted."""

    def __init__(
        self,
        requested: ExecutionConfig,
        select_execution: Callable[[ExecutionConfig], ExecutionConfig],
        device: torch.device,
        eager_call_count: int,
        max_captured_batch_size: float = math.inf,
    ) -> None:
        """`select_execution` runs the parity check. Nothing is traced in the first `eager_call_count` calls."""
        self._max_captured_batch_size = max_captured_batch_size
        self._requested = requested
        self._select_execution = select_execution
        self._device = device
        self._eager_call_count = eager_call_count
        self._call_count = 0
        self._trace_count = 0
        self._key_counts: Counter[Hashable] = Counter()
        self._programs: OrderedDict[Hashable, BatchFunction] = OrderedDict()
        self._memory_pool = GraphMemoryPool()

    @functools.cached_property
    def execution(self) -> ExecutionConfig:
        """The requested optimizations that pass the parity check."""
        return self._select_execution(self._requested)

    @functools.cached_property
    def eager_execution(self) -> ExecutionConfig:
        """For calls without a program. It does not need the parity check of a trace, which is slow."""
        if "execution" in vars(self):
            return self.execution.to_eager()
        return self._select_execution(self._requested.to_eager())

    def find_program(
        self, key: Hashable, make_function: FunctionFactory, inputs: Sequence[Tensor], state: Iterable[Tensor]
    ) -> BatchFunction | None:
        """Return the program for `key` and the shapes of `inputs`, or None if this call should run eagerly.

        `state` yields every tensor that the function mutates.
        """
        self._call_count += 1
        key = key, tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key in self._programs:
            self._programs.move_to_end(key)
            return self._programs[key]
        if len(self._key_counts) >= _MAX_COUNTED_KEYS:
            self._key_counts.clear()
        self._key_counts[key] += 1
        if not self._should_trace(key):
            return None
        self._trace_count += 1
        program = self._build_with_fallback(make_function, inputs, list(state))
        if program:
            self._programs[key] = program
        if len(self._programs) > _MAX_PROGRAM_COUNT:
            self._programs.popitem(last=False)
        return program

    def _should_trace(self, key: Hashable) -> bool:
        is_recurring = self._call_count == 1 or self._key_counts[key] > 1
        trace_budget = _INITIAL_TRACE_BUDGET + self._call_count // _CALLS_PER_EXTRA_TRACE
        is_amortized = self._call_count > self._eager_call_count and self._trace_count < trace_budget
        return is_recurring and is_amortized and self.execution.trace

    def _build_with_fallback(
        self, make_function: FunctionFactory, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> BatchFunction | None:
        programs: dict[ExecutionConfig, BatchFunction] = {}

        def try_build(execution: ExecutionConfig) -> str | None:
            try:
                programs[execution] = self._build_program(make_function(execution), execution, inputs, state)
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # A user's loss or method may fail to trace or be captured in any way.
                return summarize_error(error)
            return None

        eager = self.execution.to_eager()
        self.execution = select_execution_config(self.execution, try_build, log_warning, baseline=eager)
        return programs.get(self.execution)

    def _build_program(
        self, function: BatchFunction, execution: ExecutionConfig, examples: Sequence[Tensor], state: Sequence[Tensor]
    ) -> BatchFunction:
        if len(examples[0]) > self._max_captured_batch_size:
            execution = replace(execution, cuda_graph=False)
        static_inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in examples]
        program = build_program(
            partial(function, *static_inputs), execution, state, self._device, self._memory_pool, reuse_buffers=True
        )

        def replay_program(*inputs: Tensor) -> Sequence[Tensor]:
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            outputs = program()
            if execution.cuda_graph:
                return [tensor.clone() for tensor in outputs]
            return outputs

        return replay_program
