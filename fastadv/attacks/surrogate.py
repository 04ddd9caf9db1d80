"""Checks a model's input gradients before an attack relies on them, and builds a surrogate that restores them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastadv.attacks.bpda import BpdaInterceptor, BpdaMode
from fastadv.attacks.finite_differences import FiniteDifferenceProbe, Forward, compute_rms
from fastadv.data.dataset import Batch
from fastadv.device import disable_tf32
from fastadv.errors import require
from fastadv.instrumentation.call_graph import CallId, CallInterceptor
from fastadv.instrumentation.module_state import restore_tensors_on_exit, set_training_mode

EOT_SAMPLE_COUNT = 8
_OUTPUT_SAMPLE_COUNT = 8
_CHECK_POINT_COUNT = 8
_BPDA_POINT_COUNT = 16
_CHECK_STEP_SIZES = (1e-3, 1e-4, 1e-2, 3e-2, 1e-5)
"""Agreement at any one suffices: a deep network is linear only over small steps, and half precision over large ones."""
_BPDA_STEP_SIZES = (1e-2, 3e-2, 1e-1)
_MAX_GRADIENT_ERROR = 0.5
_MIN_BPDA_GAIN = 1.2
"""One gradient is better than another if a step along it changes the output this many times as much."""
SATURATED_MARGIN = 50.0
"""The softmax gradient is 2e-22 at this logit margin, where its square underflows, and it is zero above 104."""
RESCALED_MARGIN = 16.0
"""The largest margin at which the label's probability is below 1 in fp32."""


@dataclass(frozen=True)
class GradientDiagnostics:
    is_stochastic: bool = False
    probability_inverse: Literal["softmax_input", "log"] | None = None
    """How to recover logits, if the model returns probabilities."""
    temperature: float = 1.0
    """The divisor that keeps the logits from saturating the softmax."""
    bpda_mode: BpdaMode = BpdaMode.OFF
    is_blocked: bool = False
    """Whether the gradient disagrees with finite differences, even with BPDA."""

    @property
    def outputs_probabilities(self) -> bool:
        return self.probability_inverse is not None


class _SoftmaxInputRecorder(CallInterceptor):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call[0] == "softmax":
            self.inputs = [args[0]]
        return function(*args, **kwargs)


class Surrogate(nn.Module):
    """Applies to `module` what `diagnostics` call for: BPDA, the inverse of softmax, EOT and a temperature."""

    def __init__(self, module: nn.Module, diagnostics: GradientDiagnostics) -> None:
        super().__init__()
        self.module = module
        self.diagnostics = diagnostics
        self.training = module.training

    def forward(self, images: Tensor) -> Tensor:
        if self.diagnostics.is_stochastic:
            logits = torch.stack([self._compute_logits(images).float() for _ in range(EOT_SAMPLE_COUNT)]).mean(0)
        else:
            logits = self._compute_logits(images)
        if self.diagnostics.temperature != 1:
            return logits.float() / self.diagnostics.temperature
        return logits

    def _compute_logits(self, images: Tensor) -> Tensor:
        diagnostics = self.diagnostics
        recorder = _SoftmaxInputRecorder()
        with ExitStack() as stack:
            # A pass that needs no input gradient, such as a weight update, keeps the model's own backward pass.
            if diagnostics.bpda_mode is not BpdaMode.OFF and images.requires_grad and torch.is_grad_enabled():
                stack.enter_context(BpdaInterceptor(self.module, images, diagnostics.bpda_mode))
            if diagnostics.probability_inverse == "softmax_input":
                stack.enter_context(recorder)
            outputs = self.module(images)
        if diagnostics.probability_inverse == "softmax_input":
            return recorder.inputs[0]
        if diagnostics.probability_inverse == "log":
            return (outputs.float() + 1e-37).log()
        return outputs


def _differ(outputs: Tensor, other_outputs: Tensor) -> bool:
    # Atomic additions on a GPU are nondeterministic in the least significant bits.
    return bool(((outputs - other_outputs).abs() > 1e-4 * outputs.nan_to_num(0, 0, 0).abs().max()).any())


def _diagnose_outputs(model: nn.Module, images: Tensor) -> GradientDiagnostics:
    logits = model(images.clone()).float()
    # A model that draws one transformation per batch can repeat its outputs by chance.
    is_stochastic = any(_differ(logits, model(images.clone())) for _ in range(2))
    diagnostics = GradientDiagnostics(is_stochastic=is_stochastic)
    if logits.min() >= 0 and ((logits.sum(1) - 1).abs() < 1e-3).all():
        with _SoftmaxInputRecorder() as recorder:
            probabilities = model(images.clone()).float()
        inputs = [tensor.float() for tensor in recorder.inputs if tensor.shape == probabilities.shape]
        if inputs and torch.allclose(inputs[0].softmax(1), probabilities, atol=1e-2):
            diagnostics = replace(diagnostics, probability_inverse="softmax_input")
            logits = inputs[0]
        else:
            diagnostics = replace(diagnostics, probability_inverse="log")
    top_logits = logits.topk(2).values
    max_margin = (top_logits[:, 0] - top_logits[:, 1]).nan_to_num(0, 0, 0).max().item()
    if max_margin > SATURATED_MARGIN:
        return replace(diagnostics, temperature=max_margin / RESCALED_MARGIN)
    return diagnostics


def _select_bpda_mode(model: nn.Module, batch: Batch, diagnostics: GradientDiagnostics) -> BpdaMode:
    """Return the mode whose gradient agrees best with finite differences, which is OFF unless BPDA is verified."""
    probe = FiniteDifferenceProbe(Surrogate(model, diagnostics), batch, _BPDA_POINT_COUNT)
    # A threshold on binary images responds only to a large step.
    for step_size in (0.03, 0.5):
        random_change = compute_rms(probe.measure_change(probe.random_direction, step_size))
        if random_change > probe.noise_floor:
            break

    def measure_ascent(gradient: Tensor) -> float:
        return probe.measure_change(gradient.nan_to_num(0, 0, 0).sign(), step_size).mean().item()

    def measure_error(gradient: Tensor) -> float:
        return min(probe.measure_error(gradient, size) for size in _BPDA_STEP_SIZES)

    selected_mode = BpdaMode.OFF
    own_gradient = probe.compute_gradient()
    best_ascent = max(measure_ascent(own_gradient), probe.noise_floor)
    best_error = measure_error(own_gradient)
    for mode in (BpdaMode.QUANTIZATION, BpdaMode.THRESHOLDS):
        try:
            gradient = probe.compute_gradient(Surrogate(model, replace(diagnostics, bpda_mode=mode)))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            continue
        ascent = measure_ascent(gradient)
        error = measure_error(gradient)
        is_better = ascent > _MIN_BPDA_GAIN * best_ascent or 2 * error < best_error
        # The identity does not predict the size of a threshold's response, only its direction.
        if (is_better and error <= _MAX_GRADIENT_ERROR) or ascent > 2 * max(best_ascent, random_change):
            selected_mode = mode
            best_ascent = ascent
            best_error = error
    return selected_mode


def _compute_gradient_if_no_barrier(model: nn.Module, forward: Forward, probe: FiniteDifferenceProbe) -> Tensor | None:
    """Return the model's own gradient, or None if its forward pass has a call that may block the gradient."""
    interceptors = []

    def run_intercepted(images: Tensor) -> Tensor:
        interceptors.append(BpdaInterceptor(model, images, BpdaMode.QUANTIZATION))
        with interceptors[0]:
            return forward(images)

    try:
        gradient = probe.compute_gradient(run_intercepted)
    except (RuntimeError, TypeError):
        # An error of the model itself is raised again by the next pass.
        return None
    return None if interceptors[0].has_found_barrier else gradient


def _is_blocked(probe: FiniteDifferenceProbe, gradient: Tensor, *, is_stochastic: bool) -> bool:
    if not gradient.isfinite().all():
        # The attack runner counts no such sample as robust.
        return False
    if not gradient.any():
        # Zero is the correct gradient of a constant predictor only.
        return compute_rms(probe.measure_change(probe.random_direction, 0.5)) > probe.noise_floor
    if is_stochastic and compute_rms(probe.measure_change(probe.random_direction, 0)) > probe.noise_floor:
        # The noise is not from torch's generator, so finite differences cannot cancel it.
        return False
    return all(probe.measure_error(gradient, step_size) > _MAX_GRADIENT_ERROR for step_size in _CHECK_STEP_SIZES)


@contextmanager
def _isolate_passes(model: nn.Module, device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        disable_tf32(),
        set_training_mode(model, False),
        restore_tensors_on_exit(model.buffers(), device),
    ):
        yield


def diagnose_gradients(model: nn.Module, batch: Batch, sample_count: int = _OUTPUT_SAMPLE_COUNT) -> GradientDiagnostics:
    """Run a few eval-mode passes on the first `sample_count` images. The model and the RNG state are unchanged."""
    with _isolate_passes(model, batch.images.device):
        diagnostics = _diagnose_outputs(model, batch.images[:sample_count].contiguous())
        single_pass = GradientDiagnostics(probability_inverse=diagnostics.probability_inverse)
        forward = Surrogate(model, single_pass)
        probe = FiniteDifferenceProbe(forward, batch, _CHECK_POINT_COUNT)
        gradient = _compute_gradient_if_no_barrier(model, forward, probe)
        if gradient is None:
            if (bpda_mode := _select_bpda_mode(model, batch, single_pass)) is not BpdaMode.OFF:
                return replace(diagnostics, bpda_mode=bpda_mode)
            gradient = probe.compute_gradient()
        return replace(diagnostics, is_blocked=_is_blocked(probe, gradient, is_stochastic=diagnostics.is_stochastic))


def require_gradients(diagnostics: GradientDiagnostics) -> None:
    require(
        not diagnostics.is_blocked,
        "The model's input gradient disagrees with finite differences of its outputs, and BPDA does not restore it, "
        "so a gradient attack would overstate robustness. Give the non-differentiable step a backward pass, as in "
        "x + (step(x) - x).detach(), or evaluate without this model's gradient: --attack square, or --attack pgd "
        "with --source.",
    )


def apply_surrogate(model: nn.Module, diagnostics: GradientDiagnostics, *, training: bool = False) -> nn.Module:
    """Return `model` itself if `diagnostics` show no symptom. With `training`, the outputs equal the model's."""
    if training:
        diagnostics = GradientDiagnostics(bpda_mode=diagnostics.bpda_mode)
    if diagnostics == GradientDiagnostics():
        return model
    return Surrogate(model, diagnostics)


def build_surrogate(model: nn.Module, batch: Batch, *, training: bool = False) -> nn.Module:
    """Return `model` if its gradients are sound, and otherwise a wrapper on the same weights that restores them.

    Raise `InputError` if the gradient cannot be restored.
    """
    diagnostics = diagnose_gradients(model, batch)
    require_gradients(diagnostics)
    return apply_surrogate(model, diagnostics, training=training)
