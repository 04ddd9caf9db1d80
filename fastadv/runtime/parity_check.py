"""Compares an execution config with eager fp32 on the user's own model."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.device import disable_cudnn_benchmark, disable_tf32
from fastadv.errors import summarize_error
from fastadv.instrumentation.call_graph import CallId, CallInterceptor
from fastadv.instrumentation.dropout import DropoutPlan
from fastadv.instrumentation.module_state import restore_tensors_on_exit
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier, Dropout
from fastadv.runtime.program import build_program, raise_compile_error
from fastadv_kernels import linf_random_init
from fastadv_kernels.dispatch import use_triton
from fastadv_kernels.rng import make_key

PARITY_SAMPLE_COUNT = 32
_BASE_TOLERANCE = 0.1
"""Relative error allowed beyond twice that of eager PyTorch in the same precision: a cosine of 0.995 in fp32.

A deep untrained network is chaotic: a change of layout alone moves its fp32 gradient by a few percent.
"""
_MAX_TOLERANCE = 1.0
"""The relative error at which half precision has lost the gradient: a cosine of 0.5."""
_TRAINING_GRADIENTS = ("training input gradient", "weight gradient")


class _ExpectationInterceptor(CallInterceptor):
    """Replaces the model's own random operators by their mean, since each execution config would draw differently."""

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call[0]
        if "dropout" in name and name != "dropout_masks":
            return args[0]
        if name == "multi_head_attention_forward":
            return function(*args, **{**kwargs, "training": False})
        if name == "scaled_dot_product_attention":
            if len(args) > 4:
                return function(*args[:4], 0.0, *args[5:], **kwargs)
            return function(*args, **{**kwargs, "dropout_p": 0.0})
        if name == "bernoulli" and len(args) > 1:
            return args[0].fill_(args[1])
        if name in ("rand", "rand_like", "randn", "randn_like"):
            return torch.full_like(function(*args, **kwargs), 0.0 if "randn" in name else 0.5)
        return function(*args, **kwargs)


class _DeterministicModel(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def forward(self, images: Tensor) -> Tensor:
        with _ExpectationInterceptor():
            return self.module(images)


@dataclass(frozen=True)
class ParityResult:
    quantity: str
    cosine: float
    error: float
    """The norm of the difference, relative to that of the reference."""
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


class ParityChecker:
    """Computes one batch's gradients under any execution config, with the same masks. All state is restored."""

    def __init__(
        self, module: nn.Module, images: Tensor, labels: Tensor, *, training: bool, dropout: DropoutPlan | None = None
    ) -> None:
        self._module = _DeterministicModel(module)
        self._labels = labels
        self._training = training
        self._key = make_key(0, images.device)
        # Flat regions tie in max pooling, and rounding would then select among equally valid gradients.
        self._images = linf_random_init.reference(0.1 + 0.8 * images, images.new_tensor(0.1), self._key, 0)
        self._dropout = Dropout(dropout, images.new_tensor(0.25)) if dropout else None
        self._eager_quantities: dict[torch.dtype, dict[str, Tensor]] = {}
        self._rounded_input_quantities: dict[torch.dtype, dict[str, Tensor]] = {}
        self._reference = self._compute_reference(self._images)

    def _compute_reference(self, images: Tensor) -> dict[str, Tensor]:
        with disable_tf32(), use_triton(False):
            return self._compute_quantities(EAGER_FP32, images)

    def _compute_quantities(self, execution: ExecutionConfig, images: Tensor) -> dict[str, Tensor]:
        model = Classifier(self._module, execution, CounterRng(self._key))
        model.dropout = self._dropout
        weights = [weight for weight in self._module.parameters() if weight.requires_grad]
        buffers = list(self._module.buffers())

        def compute_losses(logits: Tensor) -> Tensor:
            return cross_entropy(logits, self._labels, reduction="none")

        def compute_gradients() -> list[Tensor]:
            model.rng.reset(self._key)
            attack_pass = model.compute_input_gradient(images, compute_losses)
            results = [attack_pass.logits, attack_pass.gradient]
            if self._training:
                inputs = images.detach().requires_grad_()
                loss = compute_losses(model(inputs)).sum()
                results += torch.autograd.grad(loss, [inputs, *weights], materialize_grads=True)
            return results

        with restore_tensors_on_exit(buffers, self._key.device), torch.enable_grad(), disable_cudnn_benchmark():
            program = build_program(compute_gradients, execution, buffers, self._key.device, None, raise_compile_error)
            logits, attack_gradient, *training_gradients = program()
            groups = {"logits": [logits], "attack gradient": [attack_gradient]}
            if self._training:
                groups["training input gradient"] = training_gradients[:1]
                groups["weight gradient"] = training_gradients[1:]
                groups["buffers"] = buffers
            return {
                name: torch.cat([tensor.flatten().double() for tensor in group])
                for name, group in groups.items()
                if group
            }

    def _measure_eager_error(self, dtype: torch.dtype, quantity: str) -> float:
        if dtype == torch.float32 and self._key.is_cpu:
            return 0.0
        if dtype not in self._eager_quantities:
            self._eager_quantities[dtype] = self._compute_quantities(ExecutionConfig(dtype), self._images)
        return _compute_relative_error(self._eager_quantities[dtype][quantity], self._reference[quantity])

    def _measure_rounding_sensitivity(self, dtype: torch.dtype, quantity: str) -> float:
        """Return the relative change of the fp32 `quantity` when only the images are rounded to `dtype`."""
        if dtype not in self._rounded_input_quantities:
            self._rounded_input_quantities[dtype] = self._compute_reference(self._images.to(dtype).float())
        return _compute_relative_error(self._rounded_input_quantities[dtype][quantity], self._reference[quantity])

    def _compute_tolerance(self, dtype: torch.dtype, quantity: str) -> float:
        tolerance = _BASE_TOLERANCE + 2 * self._measure_eager_error(dtype, quantity)
        if tolerance <= _MAX_TOLERANCE or quantity not in _TRAINING_GRADIENTS:
            return min(tolerance, _MAX_TOLERANCE)
        # An untrained ResNet-50 is so chaotic under batch statistics that rounding its input alone exceeds the maximum.
        chaos_tolerance = 2 * self._measure_rounding_sensitivity(dtype, quantity)
        return min(tolerance, max(_MAX_TOLERANCE, chaos_tolerance))

    def check_execution(self, execution: ExecutionConfig) -> ParityResult:
        """Return the result for the quantity whose error is largest relative to its tolerance."""
        results = []
        for quantity, actual in self._compute_quantities(execution, self._images).items():
            expected = self._reference[quantity]
            if not expected.isfinite().all():
                continue
            tolerance = self._compute_tolerance(execution.dtype, quantity)
            error = _compute_relative_error(actual, expected) if actual.isfinite().all() else math.inf
            cosine = (actual @ expected / (actual.norm() * expected.norm()).clamp(min=1e-300)).item()
            results.append(ParityResult(quantity, cosine, error, tolerance))
        if not results:
            return ParityResult("output, which is not finite", math.nan, math.inf, _BASE_TOLERANCE)
        return max(results, key=lambda result: result.error / result.tolerance)

    def find_error(self, execution: ExecutionConfig) -> str | None:
        """Compiling is not covered: `build_program` checks the compiled code of each program that really runs."""
        try:
            result = self.check_execution(replace(execution, compile=False))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # However an optimization fails on a user's model, the remedy is to disable it.
            return summarize_error(error)
        if result.passed:
            return None
        return f"its {result.quantity} departs from eager fp32 (cosine {result.cosine:.4f})"
