"""`build_loss`: a training method as a differentiable loss, for a caller's own optimizer and loop."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.attacks.builder import require_valid_seed
from fastadv.attacks.input_validation import (
    override_caller_modes,
    require_image_batch,
    to_class_indices,
    validate_images,
    validate_labels,
)
from fastadv.attacks.invocation import draw_seed
from fastadv.attacks.live_model import (
    ChannelValues,
    CheckedModel,
    LiveModel,
    LiveModelConfig,
    get_first_row,
    unwrap_model,
)
from fastadv.attacks.surrogate import require_gradients
from fastadv.attacks.threat_model import Norm, ThreatModel, require_valid_eps
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.config_parsing import build_config, coerce_options
from fastadv.data.dataset import Batch
from fastadv.device import get_amp_dtype
from fastadv.errors import make_unknown_choice_error, require
from fastadv.instrumentation.compatibility import disable_checkpointing
from fastadv.methods import Method, load_method
from fastadv.methods.ensemble import Ensemble
from fastadv.models.function_module import Model, to_module
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier, Dropout
from fastadv.runtime.program_store import BatchFunction
from fastadv.training.autograd_bridge import attach_gradients, call_as_ddp_forward
from fastadv.training.loss_support import create_host_state, extract_loss, has_schedule, require_single_update
from fastadv.training.schedules import compute_dropout_probability


@dataclass(frozen=True, kw_only=True)
class _LossSettings:
    method: Method
    eps: float
    norm: Norm
    eps_warmup: float
    total_steps: int
    sources: tuple[nn.Module, ...]
    seed: int | None
    amp: bool | None


def _can_precompute_gradients(network: nn.Module, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """fp16 needs the caller's loss scale, a trace would repeat a gradient hook, and SyncBatchNorm communicates."""
    has_plain_weights = all(weight.is_leaf and not weight._backward_hooks for weight in weights)
    has_collectives = any(isinstance(layer, nn.SyncBatchNorm) for layer in network.modules())
    return bool(weights) and has_plain_weights and not has_collectives and dtype != torch.float16


class BuiltLoss:
    """Maps images and labels to a method's loss on the current weights of its model."""

    def __init__(self, model: Model, settings: _LossSettings, config: LiveModelConfig) -> None:
        self._model = to_module(model)
        self._settings = settings
        self._live_model = LiveModel(config)
        self._host_state: dict[str, Any] | None = None
        self._step = 0
        self._call_count = 0

    def __call__(self, images: Tensor, labels: Tensor, *, step: int | None = None) -> Tensor:
        """Return a scalar. `step` is the position in the schedules, by default one after that of the previous call.

        A call without gradients, as in validation, has no scheduled dropout and does not advance the schedules.
        """
        require_image_batch(images)
        require(step is None or step >= 0, f"step is {step}, but must be 0 or more.")
        step_index = self._step if step is None else int(step)
        compute_loss = partial(self._compute_loss, images, labels, step_index)
        if not torch.is_grad_enabled():
            return compute_loss()
        require(
            images.grad_fn is None,
            "images has a grad_fn, but the loss is differentiable only in the model's weights. Move the trainable "
            "layers that produce images into the model, or pass images.detach().",
        )
        loss = call_as_ddp_forward(self._model, compute_loss, images)
        self._step = step_index + 1
        self._call_count += 1
        return loss

    def state_dict(self) -> dict[str, int]:
        """Return the position in the schedules, and in the noise sequence of `seed`."""
        return {"step": self._step, "call_count": self._call_count}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._step = state["step"]
        self._call_count = state["call_count"]
        self._host_state = None

    def _select_dtype(self, device: torch.device) -> torch.dtype:
        if self._settings.amp is not False and torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        return get_amp_dtype(device) if self._settings.amp else torch.float32

    def _compute_loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        settings = self._settings
        method = settings.method
        device = images.device
        is_update = torch.is_grad_enabled()
        dtype = self._select_dtype(device)
        network = unwrap_model(self._model)
        with override_caller_modes(device), disable_checkpointing():
            images = validate_images(images)
            labels = validate_labels(labels, images, allow_soft=True)
            has_soft_labels = labels.is_floating_point()
            require(
                method.accepts_soft_labels or not has_soft_labels,
                f"{type(method).__name__} needs class indices as labels, not probabilities.",
            )
            batch = Batch(images, to_class_indices(labels))
            if self._host_state is None:
                self._host_state = create_host_state(method, batch)
            progress = min(step, settings.total_steps - 1) / settings.total_steps
            phase = method.phase(progress, self._host_state)
            seed = draw_seed() if settings.seed is None else settings.seed
            call_index = 0 if settings.seed is None else self._call_count
            rng_key = torch.tensor([seed, call_index, 0, get_first_row(len(images))], device=device)
            inputs = [images, labels, torch.tensor(step, device=device), rng_key]
            with self._live_model.attach_network(network, batch) as checked:
                require_gradients(checked.diagnostics)
                if has_soft_labels:
                    checked.require_probability_shape(labels)
                if not is_update:
                    model = Classifier(checked.surrogate, ExecutionConfig(dtype), CounterRng(rng_key))
                    return self._run_method(model, checked, phase, False, *inputs).detach()
                uses_dropout = method.dropout_p > 0 and progress < method.dropout_span
                return self._compute_update_loss(checked, dtype, phase, uses_dropout, inputs)

    def _compute_update_loss(
        self, checked: CheckedModel, dtype: torch.dtype, phase: Hashable, uses_dropout: bool, inputs: list[Tensor]
    ) -> Tensor:
        """Replay a program of the loss and its weight gradients if there is one, and otherwise run under autograd."""
        signature = checked.record_signature(training=True)
        weights = signature.trainable_tensors
        store = checked.get_program_store(dtype)

        def bind_method(execution: ExecutionConfig) -> partial[Tensor]:
            model = Classifier(checked.surrogate, execution, CounterRng(inputs[-1]))
            return partial(self._run_method, model, checked, phase, uses_dropout)

        def make_function(execution: ExecutionConfig) -> BatchFunction:
            run_method = bind_method(execution)

            def compute_loss_and_gradients(*tensors: Tensor) -> list[Tensor]:
                loss = run_method(*tensors)
                return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]

            return compute_loss_and_gradients

        if _can_precompute_gradients(checked.adapter, weights, dtype):
            key = phase, uses_dropout, signature, tuple(map(id, weights))
            if program := store.find_program(key, make_function, inputs, checked.adapter.buffers()):
                loss, *gradients = program(*inputs)
                return attach_gradients(loss, weights, gradients)
        return bind_method(store.eager_execution)(*inputs)

    @torch.enable_grad()
    def _run_method(
        self, model: Classifier, checked: CheckedModel, phase: Hashable, uses_dropout: bool, *inputs: Tensor
    ) -> Tensor:
        images, labels, step, rng_key = inputs
        settings = self._settings
        method = settings.method
        # This equals the engine's progress, so that a schedule's boundary falls on the same step.
        progress = ((step.double() + 1e-3) / settings.total_steps).clamp(max=1)
        model.rng.reset(rng_key, stream=1)
        if uses_dropout and checked.dropout_plan:
            probability = compute_dropout_probability(progress, method.dropout_p, method.dropout_span)
            model.dropout = Dropout(checked.dropout_plan, probability.float())
        eps = images.new_full((), settings.eps)
        if settings.eps_warmup:
            eps = eps * (progress.float() / settings.eps_warmup).clamp(max=1)
        source_execution = ExecutionConfig(model.execution.dtype)
        return extract_loss(
            method,
            model,
            Batch(images, labels),
            ThreatModel(settings.norm, eps, model.rng),
            progress=progress.float(),
            step_index=step,
            phase=phase,
            state=self._host_state or {},
            frozen=[Classifier(source, source_execution, model.rng) for source in settings.sources],
        )


def _build_method(method: str | Method, options: Mapping[str, Any], source_count: int) -> Method:
    if isinstance(method, Method):
        instance = replace(method, **coerce_options(options, type(method)))
    else:
        require(isinstance(method, str), f"method must be a name or a Method instance, not {method!r}.")
        _, method_class = load_method(method)
        instance = build_config(method_class, coerce_options(options, method_class))
    require_single_update(instance)
    if isinstance(instance, Ensemble):
        require(source_count, "ensemble requires sources=[...]: the frozen models whose FGSM images it trains on.")
        return replace(instance, source=tuple(map(str, range(source_count))))
    expected_count = len(instance.frozen_runs(False))
    require(
        source_count == expected_count,
        f"{type(instance).__name__} uses {expected_count} frozen model(s), but sources has {source_count}.",
    )
    return instance


def build_loss(
    model: Model,
    method: str | Method,
    *,
    eps: float,
    norm: Norm = "linf",
    total_steps: int | None = None,
    eps_warmup: float = 0.0,
    mean: ChannelValues = None,
    std: ChannelValues = None,
    sources: Sequence[Model] = (),
    seed: int | None = None,
    amp: bool | None = None,
    trace: bool = True,
    compile: bool = False,
    **options: Any,
) -> BuiltLoss:
    """Return `compute_loss(images, labels)`. Its training passes use the modes that the layers of `model` are in.

    Args:
        model: A module or a function. Pass the DistributedDataParallel wrapper, if the caller created one.
        method: A name such as "pgd", "trades" or "sads", or a `Method` instance.
        eps: The radius, for pixels in [0, 1].
        norm: "linf" or "l2".
        total_steps: The number of updates in the run. Every method with a schedule requires it.
        eps_warmup: The fraction of the run over which the radius rises from zero to `eps`.
        mean: Subtracted from the pixels before `model`: one value, or one for each channel.
        std: Divides the pixels after `mean`.
        sources: The frozen models of "ensemble", which take pixels in [0, 1].
        seed: Determines the noise and the dropout masks. By default, each call draws from torch's generator.
        amp: Whether to run in half precision where the device has it. By default, only under autocast.
        trace: Whether to trace the loss with its gradients and, on a GPU, capture a CUDA graph.
        compile: Whether to compile the trace with Inductor.
        options: The method's own, such as `steps` and `beta`.
    """
    instance = _build_method(method, options, len(sources))
    if norm not in ("linf", "l2"):
        raise make_unknown_choice_error("norm", str(norm), ("linf", "l2"))
    require_valid_eps(eps, norm)
    require_valid_seed(seed)
    require(0 <= eps_warmup <= 1, f"eps_warmup is {eps_warmup}, but must be from 0 to 1.")
    if total_steps is None:
        require(
            not (has_schedule(instance) or eps_warmup),
            f"{type(instance).__name__} follows a schedule here, so it requires total_steps, the number of updates in "
            "the run: epochs * len(loader).",
        )
        total_steps = 1
    require(1 <= total_steps < torch.inf, f"total_steps is {total_steps}, but must be finite and 1 or more.")
    settings = _LossSettings(
        method=instance,
        eps=eps,
        norm=norm,
        eps_warmup=eps_warmup,
        total_steps=int(total_steps),
        sources=tuple(map(to_module, sources)),
        seed=seed,
        amp=amp,
    )
    config = LiveModelConfig(
        mean=mean,
        std=std,
        # The signature of the model does not cover the sources.
        trace=trace and not sources,
        compile=compile,
        training=True,
        dropout_placement=instance.dropout_at if instance.dropout_p else None,
    )
    return BuiltLoss(model, settings, config)
