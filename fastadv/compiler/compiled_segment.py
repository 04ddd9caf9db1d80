"""Compiles a straight-line graph on its first call, and checks the result against the uncompiled graph."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from fastadv.compiler.artifact import CompiledFunction
from fastadv.compiler.artifact_cache import load_or_compile
from fastadv.compiler.passes import collect_mutated_storages
from fastadv_kernels.quantize import FP8

_BASE_TOLERANCE = 0.05
"""The error allowed in each tensor, beyond a multiple of the error that rounding alone causes in it."""
_ROUNDING_ERROR_MULTIPLIER = 2
_MAX_ROUNDING_TRIALS = 3
_MIN_SAFE_NORM = 1e-12
"""Below this norm, the squares of the elements may underflow in fp32."""


class MiscompilationError(RuntimeError):
    pass


class SegmentOptions(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    """The precision that the program computes in."""

    @property
    def rounding_error(self) -> float:
        """The relative error of a layer's result. A GPU may round fp32 products to TF32."""
        return max(torch.finfo(self.dtype).eps, 1e-3 if self.device.type == "cuda" else 1e-5)


class _InputView(NamedTuple):
    """An output that shares memory with an input. It is recreated, since the compiled code may return a copy."""

    input_index: int
    shape: torch.Size
    strides: tuple[int, ...]
    relative_offset: int

    def apply(self, inputs: Sequence[Tensor]) -> Tensor:
        base = inputs[self.input_index]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.relative_offset)


def _find_input_views(inputs: Sequence[Tensor], outputs: Sequence[Any]) -> dict[int, _InputView]:
    def identify_storage(tensor: Tensor) -> tuple[int, torch.dtype]:
        return tensor.untyped_storage().data_ptr(), tensor.dtype

    input_indices = {identify_storage(tensor): index for index, tensor in enumerate(inputs) if tensor.numel()}
    views = {}
    for output_index, output in enumerate(outputs):
        if isinstance(output, Tensor) and (index := input_indices.get(identify_storage(output))) is not None:
            relative_offset = int(output.storage_offset() - inputs[index].storage_offset())
            views[output_index] = _InputView(index, output.shape, output.stride(), relative_offset)
    return views


def measure_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error, or for an integer or boolean tensor the fraction of elements that differ."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if expected.dtype == FP8:  # PyTorch has almost no operators for it.
        return measure_error(actual.float(), expected.float())
    if torch.equal(actual, expected):
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return (actual != expected).float().mean().item()
    norm = expected.norm().item()
    if not _MIN_SAFE_NORM < norm < math.inf or expected.itemsize < 4:
        # Where the reference overflows, the compiled code need not: it keeps intermediate values in fp32.
        is_finite = expected.isfinite()
        dtype = torch.promote_types(expected.dtype, torch.float64)
        actual = torch.where(is_finite, actual, 0).to(dtype)
        expected = torch.where(is_finite, expected, 0).to(dtype)
        norm = max(expected.norm().item(), torch.finfo(torch.float32).tiny)
    error = (actual - expected).norm().item() / norm
    return math.inf if math.isnan(error) else error


def _copy_tensor(tensor: Tensor) -> Tensor:
    """Unlike `clone`, this keeps the strides of a tensor that is not dense."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _perturb_tensor(tensor: Tensor, relative_error: float, generator: torch.Generator) -> Tensor:
    """Scalars, such as a schedule's progress, are not results of a layer and stay exact."""
    if not tensor.is_floating_point() or tensor.dtype == FP8 or tensor.numel() <= 1 or 0 in tensor.stride():
        return tensor
    factors = torch.empty(tensor.shape, device=tensor.device)
    return _copy_tensor(tensor).mul_(factors.uniform_(1 - relative_error, 1 + relative_error, generator=generator))


def _compute_change(value: Tensor, previous: Tensor | None) -> Tensor:
    if previous is None or not value.is_floating_point():
        return value
    return value - previous.nan_to_num(0, 0, 0)


class CompiledSegment:
    """The first call raises MiscompilationError if any output or mutated input differs by more than rounding."""

    def __init__(self, module: GraphModule, options: SegmentOptions, carried_inputs: Mapping[int, int]) -> None:
        """`carried_inputs` maps the index of each output that a loop carries to that of the input that it replaces."""
        self._module = module
        self._options = options
        self._carried_inputs = carried_inputs
        mutated = collect_mutated_storages(module.graph.nodes)
        placeholders = module.graph.find_nodes(op="placeholder")
        self._mutated_indices = [index for index, node in enumerate(placeholders) if node in mutated]
        self._input_views: dict[int, _InputView] = {}
        self._function: CompiledFunction | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Any]:
        if self._function is None:
            return self._compile_and_check(inputs)
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function("CompiledFxGraph"):
                return self._run_compiled(self._function, inputs)
        return self._run_compiled(self._function, inputs)

    def _run_compiled(self, function: CompiledFunction, inputs: Sequence[Tensor]) -> Sequence[Any]:
        outputs = list(function(list(inputs)))
        for index, view in self._input_views.items():
            outputs[index] = view.apply(inputs)
        return outputs

    def _fork_rng(self) -> AbstractContextManager[None]:
        device = self._options.device
        return torch.random.fork_rng([device] if device.type == "cuda" else [])

    def _copy_mutated_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        copies = list(inputs)
        for index in self._mutated_indices:
            copies[index] = _copy_tensor(inputs[index])
        return copies

    def _collect_results(
        self, initial_inputs: Sequence[Tensor], final_inputs: Sequence[Tensor], outputs: Sequence[Any]
    ) -> dict[str, Tensor]:
        """An updated tensor is represented by its change, since an error in that is small beside its value."""
        results = {}
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor) and index not in self._input_views:
                previous = initial_inputs[self._carried_inputs[index]] if index in self._carried_inputs else None
                results[f"output {index}"] = _compute_change(output, previous)
        for index in self._mutated_indices:
            results[f"the update of input {index}"] = _compute_change(final_inputs[index], initial_inputs[index])
        return results

    def _run_uncompiled(self, initial_inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        inputs = self._copy_mutated_inputs(initial_inputs)
        with self._fork_rng():
            outputs = self._module.forward(*inputs)
        self._input_views = self._input_views or _find_input_views(inputs, outputs)
        return self._collect_results(initial_inputs, inputs, outputs)

    def _compile_and_check(self, inputs: Sequence[Tensor]) -> Sequence[Any]:
        """Every run draws the same random numbers, and only the compiled one mutates `inputs`."""
        initial_inputs = self._copy_mutated_inputs(inputs)
        with self._fork_rng():
            function = load_or_compile(self._module.graph, inputs, self._options.device)
        expected = self._run_uncompiled(initial_inputs)
        with self._fork_rng():
            outputs = self._run_compiled(function, inputs)
        self._require_close(self._collect_results(initial_inputs, inputs, outputs), expected, initial_inputs)
        self._function = function
        return outputs

    def _require_close(self, actual: dict[str, Tensor], expected: dict[str, Tensor], inputs: Sequence[Tensor]) -> None:
        errors = {name: measure_error(actual[name], expected[name]) for name in expected}
        excessive = {name: error for name, error in errors.items() if error > _BASE_TOLERANCE}
        # A sign step, a tie or a deep network magnifies rounding. Perturbing the inputs measures by how much.
        generator = torch.Generator(self._options.device).manual_seed(0)
        for _ in range(_MAX_ROUNDING_TRIALS):
            if not excessive:
                return
            perturbed_inputs = [_perturb_tensor(tensor, self._options.rounding_error, generator) for tensor in inputs]
            perturbed = self._run_uncompiled(perturbed_inputs)
            for name, error in list(excessive.items()):
                rounding_error = measure_error(perturbed[name], expected[name])
                if error <= _BASE_TOLERANCE + _ROUNDING_ERROR_MULTIPLIER * rounding_error:
                    del excessive[name]
        if excessive:
            name = max(excessive, key=excessive.__getitem__)
            raise MiscompilationError(
                f"the compiled graph departs from the uncompiled one (error {excessive[name]:.2g} in {name})"
            )
