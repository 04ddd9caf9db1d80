"""Runs one attack on one batch of a caller, with the checks and the programs that earlier calls cached."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fastadv.attacks.algorithms.pgd import Pgd
from fastadv.attacks.base import MAX_RESTARTS, Attack
from fastadv.attacks.fixed_length import FixedLengthAttack, LossFunction
from fastadv.attacks.input_validation import (
    select_attack_execution,
    set_attack_modes,
    to_class_indices,
    validate_images,
    validate_labels,
)
from fastadv.attacks.live_model import CheckedModel, LiveModel, LiveModelConfig, unwrap_model
from fastadv.attacks.losses import MAX_TARGET_CLASSES, is_misclassified
from fastadv.attacks.restarts import run_with_fp32_stage
from fastadv.attacks.runner import AttackRunner, IterateSelection
from fastadv.attacks.surrogate import GradientDiagnostics, apply_surrogate, diagnose_gradients, require_gradients
from fastadv.attacks.threat_model import AttackNorm, require_valid_eps
from fastadv.data.dataset import Batch
from fastadv.errors import require
from fastadv.instrumentation.module_state import preserve_module_state, set_training_mode
from fastadv.instrumentation.signature import record_signature
from fastadv.models.function_module import Model

_TRACE_COST_ITERATIONS = 100
"""An attack of this many iterations amortizes its trace within one call."""


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


@dataclass(frozen=True, kw_only=True)
class AttackPlan:
    attack: Attack
    eps: float
    norm: AttackNorm
    restarts: int
    keep: IterateSelection
    loss_function: LossFunction | None = None
    is_training_attack: bool = False
    """Whether it is one run with no use for the true class: it takes soft labels, and has no fp32 stage."""

    def __post_init__(self) -> None:
        if not self.attack.is_minimum_norm:
            require_valid_eps(self.eps, self.norm)
        is_valid = 1 <= self.restarts <= MAX_RESTARTS
        require(is_valid, f"restarts is {self.restarts}, but must be 1 or more, up to {MAX_RESTARTS:,}.")

    def count_iterations(self, class_count: int) -> int:
        target_count = min(class_count - 1, MAX_TARGET_CLASSES) if self.attack.needs_targets else 1
        return self.attack.steps * self.restarts * target_count


def _require_finite_gradients(nonfinite_mask: Tensor) -> None:
    count = int(nonfinite_mask.sum())
    require(
        count == 0, f"The input gradient is not finite for {count} image(s), so this attack would overstate robustness."
    )


def _validate_targets(plan: AttackPlan, labels: Tensor, images: Tensor) -> Tensor:
    if plan.loss_function is None:
        allow_soft = plan.is_training_attack and isinstance(plan.attack, Pgd) and plan.attack.loss == "ce"
        return validate_labels(labels, images, allow_soft=allow_soft)
    # Only the caller's loss interprets these, so they may be target classes or clean logits.
    labels = torch.as_tensor(labels, device=images.device).detach().clone()
    require(labels.shape[:1] == images.shape[:1], f"labels must have one row for each of the {len(images)} images.")
    return labels


class AttackInvoker:
    """Caches for one model. A copy, or a pickle, starts with an empty cache."""

    def __init__(self, config: LiveModelConfig, traces_runner: bool) -> None:
        """Without `traces_runner`, an attack that needs an `AttackRunner` is traced only if it is long."""
        self._config = config
        self._traces_runner = traces_runner
        self._live_model = LiveModel(config)
        self._runners: dict[tuple[torch.dtype, AttackNorm], AttackRunner] = {}

    def __reduce__(self) -> tuple[type["AttackInvoker"], tuple[LiveModelConfig, bool]]:
        return AttackInvoker, (self._config, self._traces_runner)

    def run_attack(
        self,
        plan: AttackPlan,
        model: Model,
        images: Tensor,
        labels: Tensor,
        *,
        dtype: torch.dtype,
        seed: int,
        first_row: int = 0,
    ) -> Tensor:
        """The caller disables gradients, autocast and inference mode. The model's modes and buffers are restored."""
        network = unwrap_model(model)
        images = validate_images(images)
        targets = _validate_targets(plan, labels, images)
        if plan.loss_function is None:
            batch = Batch(images, to_class_indices(targets))
        else:
            batch = Batch(images, images.new_zeros(len(images), dtype=torch.int64))
        with (
            preserve_module_state(network, include_parameters=False),
            set_training_mode(network, False),
            self._live_model.attach_network(network, batch) as checked,
        ):
            if checked.use_count == 1:
                self._runners.clear()
            needs_runner = plan.restarts > 1 or (dtype != torch.float32 and not plan.is_training_attack)
            if needs_runner or not isinstance(plan.attack, Pgd):
                return self._run_with_runner(plan, checked, batch, dtype, seed, first_row)
            if plan.loss_function is None and targets.is_floating_point():
                checked.require_probability_shape(targets)
            attack = FixedLengthAttack(
                attack=plan.attack,
                norm=plan.norm,
                keeps_latest_success=plan.keep == "latest",
                loss_function=plan.loss_function,
            )
            rng_key = torch.tensor([seed, 0, 0, first_row], device=images.device)
            inputs = [images, targets, images.new_full((), plan.eps), rng_key]
            adversarial = self._run_fixed_length(attack, checked, batch, dtype, inputs)
        if adversarial is None:
            self._live_model.invalidate_checks()
            return self.run_attack(plan, model, images, labels, dtype=dtype, seed=seed, first_row=first_row)
        return adversarial

    def _run_fixed_length(
        self, attack: FixedLengthAttack, checked: CheckedModel, batch: Batch, dtype: torch.dtype, inputs: list[Tensor]
    ) -> Tensor | None:
        """Return None if the gradients show that the cached diagnostics no longer hold for the current weights."""
        was_cached = checked.use_count > 1
        if checked.diagnostics.is_blocked and was_cached:
            return None
        require_gradients(checked.diagnostics)
        loss_signature = None
        if attack.loss_function is not None:
            logits = batch.images.new_zeros(len(batch.images), checked.class_count)
            loss_signature = record_signature(attack.loss_function, logits, inputs[1])
        store = checked.get_program_store(dtype)
        make_function = partial(attack.make_function, checked.surrogate)
        key = replace(attack, loss_function=None), loss_signature
        program = store.find_program(key, make_function, inputs, checked.adapter.buffers())
        function = program or make_function(store.eager_execution)
        adversarial, gradient_norms, violations = function(*inputs)
        if (gradient_norms.isfinite() & (gradient_norms > 0) & ~violations).all():
            return adversarial

        nonfinite_mask = ~gradient_norms.isfinite()
        if attack.loss_function is None:
            nonfinite_mask &= ~is_misclassified(checked.adapter(adversarial), batch.labels)
        _require_finite_gradients(nonfinite_mask)
        if violations.any():
            raise RuntimeError(f"An attack violated its {attack.norm} threat model. Please report this fastadv bug.")
        if was_cached and not checked.matches_diagnostics(diagnose_gradients(checked.adapter, batch)):
            return None
        return adversarial

    def _select_runner(
        self,
        plan: AttackPlan,
        checked: CheckedModel,
        diagnostics: GradientDiagnostics,
        batch: Batch,
        dtype: torch.dtype,
    ) -> AttackRunner:
        device = batch.images.device
        surrogate = apply_surrogate(checked.adapter, diagnostics)
        make_runner = partial(
            AttackRunner,
            checked.adapter,
            constraints=plan.norm,
            device=device,
            batch_size=len(batch.images),
            surrogate=surrogate,
        )
        if not checked.matches_diagnostics(diagnostics):
            requested = self._config.to_execution(dtype, device).to_eager()
            return make_runner(select_attack_execution(surrogate, batch, requested))
        store = checked.get_program_store(dtype)
        is_reused = self._traces_runner and checked.is_stable
        is_long = plan.count_iterations(checked.class_count) >= _TRACE_COST_ITERATIONS
        if diagnostics.temperature != 1 or not (is_reused or is_long):
            return make_runner(replace(store.eager_execution, emulates_trace=False))
        execution = replace(store.execution, emulates_trace=False)
        if not is_reused and device.type == "cuda":
            # A cached CUDA graph would hold its memory for the lifetime of the model.
            return make_runner(execution)
        key = dtype, plan.norm
        if key not in self._runners:
            self._runners[key] = make_runner(execution)
        if is_reused:
            return self._runners[key]
        # A new batch size policy keeps the result independent of earlier calls.
        return make_runner(execution, program_cache=self._runners[key].program_cache)

    def _run_with_runner(
        self, plan: AttackPlan, checked: CheckedModel, batch: Batch, dtype: torch.dtype, seed: int, first_row: int
    ) -> Tensor:
        with set_attack_modes(batch.images.device):
            diagnostics = checked.diagnostics
            if checked.use_count > 1:
                diagnostics = diagnose_gradients(checked.adapter, batch)
            if plan.attack.uses_gradients:
                require_gradients(diagnostics)
            runner = self._select_runner(plan, checked, diagnostics, batch, dtype)
            result = run_with_fp32_stage(
                runner,
                plan.attack,
                batch,
                plan.eps,
                restarts=plan.restarts,
                keep=plan.keep,
                seed=seed,
                first_row=first_row,
            )
        _require_finite_gradients(result.has_nonfinite_gradient & ~result.success)
        return result.images
