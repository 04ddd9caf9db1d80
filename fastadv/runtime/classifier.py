"""A model as methods and attacks see it. Precision, rewrites and dropout are applied inside."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.compiler.loops import run_loop
from fastadv.compiler.profiler_ranges import mark_profiler_range
from fastadv.errors import require
from fastadv.instrumentation.call_graph import CallId, CallInterceptor, record_call_graph
from fastadv.instrumentation.dropout import DropoutInterceptor, DropoutPlan
from fastadv.instrumentation.module_state import get_weight_dtype, set_training_mode
from fastadv.instrumentation.split_points import ActivationHook, find_split_points
from fastadv.rewrites.cpu.decompositions import DecompositionMode
from fastadv.rewrites.interceptor import RewriteInterceptor
from fastadv.rewrites.plan import RewritePlan, plan_rewrites
from fastadv.rng import CounterRng
from fastadv_kernels import dropout_masks

_FP16_GRADIENT_SCALE = 64.0
"""The largest logit gradient of an attack in fp16: about midway, in powers of two, between underflow and overflow."""
Objective = Callable[[Tensor], Tensor]
"""Maps logits to one value a sample."""


class GradientResult(NamedTuple):
    logits: Tensor
    objective: Tensor
    gradient: Tensor
    """Of each sample's objective, with respect to its pixels."""


class Dropout(NamedTuple):
    plan: DropoutPlan
    probability: Tensor


class Classifier:
    """Takes pixels in [0, 1] and returns fp32 logits.

    A pass with `training=True` uses batch statistics and, if `dropout` is set, draws new masks.
    """

    def __init__(self, module: nn.Module, execution: ExecutionConfig, rng: CounterRng) -> None:
        self.module = module
        self.execution = execution
        self.rng = rng
        self.dropout: Dropout | None = None
        self._rewrite_plans: dict[bool, RewritePlan] = {}
        self._split_points: list[CallId] = []
        self._uses_fp16 = torch.float16 in (execution.dtype, get_weight_dtype(module))

    def __call__(self, images: Tensor, *, training: bool = True, hook: ActivationHook | None = None) -> Tensor:
        mark_profiler_range("update forward" if training else "attack forward")
        return self._run_forward(images, training=training, hook=hook)

    def _run_forward(self, images: Tensor, *, training: bool, hook: ActivationHook | None = None) -> Tensor:
        interceptors: list[CallInterceptor] = []
        if self.execution.rewrites:
            rewrite_plan = self._get_rewrite_plan(images, training=training)
            interceptors.append(RewriteInterceptor(rewrite_plan, self.execution, training=training))
        else:
            images = images.contiguous()
        if training and self.dropout:
            plan, probability = self.dropout
            masks = dropout_masks(probability, *self.rng.next_stream(), len(images), plan.column_count)
            interceptors.append(DropoutInterceptor(plan, masks))
        if hook:
            interceptors.append(hook)
        is_half = self.execution.dtype != torch.float32
        # Autocast's weight cache cannot be captured. Common subexpression elimination shares the casts instead.
        autocast = torch.autocast(
            images.device.type, self.execution.dtype if is_half else None, enabled=is_half, cache_enabled=False
        )
        with set_training_mode(self.module, training), autocast, ExitStack() as stack:
            stack.enter_context(self._emulate_decompositions(images))
            for interceptor in interceptors:
                stack.enter_context(interceptor)
            logits = self.module(images)
        return logits.float()

    def _emulate_decompositions(self, images: Tensor) -> AbstractContextManager[object]:
        if self.execution.emulates_trace and images.is_cpu and not self.execution.trace:
            return DecompositionMode(self.execution.rewrites)
        return nullcontext()

    def _get_rewrite_plan(self, images: Tensor, *, training: bool) -> RewritePlan:
        if training not in self._rewrite_plans:
            calls = record_call_graph(self.module, images.detach()[[0, 0]].contiguous(), training)
            self._rewrite_plans[training] = plan_rewrites(calls, self.module)
        return self._rewrite_plans[training]

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        return self(images, training=False)

    @torch.enable_grad()
    def compute_input_gradient(self, images: Tensor, objective: Objective, *, training: bool = False) -> GradientResult:
        """Run one attack pass. No weight gradient is computed."""
        images = images.detach().requires_grad_()
        mark_profiler_range("attack forward")
        logits = self._run_forward(images, training=training)
        mark_profiler_range("attack backward")
        detached_logits = logits.detach().requires_grad_()
        values = objective(detached_logits)
        (logit_gradient,) = torch.autograd.grad(values.sum(), detached_logits)
        if not logits.requires_grad:
            return GradientResult(logits, values.detach(), torch.zeros_like(images))
        scale = None
        if self._uses_fp16:
            # Batch statistics mix samples, which then need one common scale.
            magnitude = logit_gradient.abs().amax((0, 1) if training else 1, keepdim=True)
            scale = magnitude.clamp(min=1e-30) / _FP16_GRADIENT_SCALE
            logit_gradient = logit_gradient / scale
        with self._emulate_decompositions(images):
            (gradient,) = torch.autograd.grad(logits, images, logit_gradient, materialize_grads=True)
        mark_profiler_range("perturbation")
        if scale is not None:
            gradient = gradient * scale[..., None, None]
        return GradientResult(logits.detach(), values.detach(), gradient)

    @torch.enable_grad()
    def compute_jacobian(self, images: Tensor, objectives: Callable[[Tensor], Tensor]) -> GradientResult:
        """Differentiate several objectives a sample from one pass in fp32 or bf16. Gradients are stacked on axis 1."""
        images = images.detach().requires_grad_()
        logits = self(images, training=False)
        values = objectives(logits)

        def differentiate_column(column: Tensor) -> Tensor:
            if not column.requires_grad:
                return torch.zeros_like(images)
            return torch.autograd.grad(column.sum(), images, retain_graph=True, materialize_grads=True)[0]

        gradients = [differentiate_column(column) for column in values.unbind(1)]
        return GradientResult(logits.detach(), values.detach(), torch.stack(gradients, dim=1))

    def input_gradient(self, images: Tensor, labels: Tensor, *, training: bool = False) -> Tensor:
        """Return the gradient of each sample's cross-entropy."""

        def compute_losses(logits: Tensor) -> Tensor:
            return cross_entropy(logits, labels, reduction="none")

        return self.compute_input_gradient(images, compute_losses, training=training).gradient

    def saliency(self, images: Tensor, objective: Objective, *, training: bool = False) -> Tensor:
        """Return a differentiable input gradient. In eval mode, no sample's map depends on the others."""
        images = images.detach().requires_grad_()
        # Fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            logits = self(images, training=training)
        mark_profiler_range("attack backward")
        return torch.autograd.grad(objective(logits).sum(), images, create_graph=True)[0]

    def split_at_depth(self, images: Tensor, depth: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return a hidden layer's activations in eval mode, and the rest of the network as a function of them."""
        if not self._split_points:
            self._split_points = [call.id for call in find_split_points(self.module, images.detach().contiguous())]
        require(self._split_points, "This model has no hidden layer that all of its data flows through.")
        split_point = self._split_points[max(0, round(depth * len(self._split_points)) - 1)]
        recorded = []

        def record_activations(activations: Tensor) -> Tensor:
            recorded.append(activations.to(torch.float32, copy=True))
            return activations

        def run_upper_layers(activations: Tensor) -> Tensor:
            hook = ActivationHook({split_point: lambda original: activations.to(original.dtype, copy=True)})
            return self(images, training=False, hook=hook)

        with torch.no_grad():
            self(images, training=False, hook=ActivationHook({split_point: record_activations}))
        return recorded[0], run_upper_layers

    @contextmanager
    def freeze_batch_norm_stats(self) -> Iterator[None]:
        """Restore the running statistics on exit, whatever training passes ran inside."""
        snapshots = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        yield
        for buffer, snapshot in snapshots:
            buffer.copy_(snapshot)

    def repeat(self, count: int, body: Callable[..., Sequence[Tensor]], *carry: Tensor) -> list[Tensor]:
        """Run `carry = body(*carry)` `count` times. Unlike a Python loop, `body` is traced and compiled only once."""
        return run_loop(count, body, carry, self.rng)
