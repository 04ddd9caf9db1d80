"""Decides whether a method is one update on a loss, and extracts that loss from the method's own step."""

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from fastadv.attacks.threat_model import ThreatModel
from fastadv.data.dataset import Batch
from fastadv.errors import InputError
from fastadv.methods import Context, Method
from fastadv.methods.auto import Auto
from fastadv.methods.awp import Awp
from fastadv.methods.base import PerSample, SecondOptimizer
from fastadv.methods.fgsm_pgi import FgsmPgi
from fastadv.methods.free import Free
from fastadv.methods.igam import Igam
from fastadv.methods.jarn import Jarn
from fastadv.methods.lat import Lat
from fastadv.methods.teacher_guided import TeacherGuided
from fastadv.runtime.classifier import Classifier

_UNSUPPORTED_REASONS: dict[type[Method], str] = {
    Auto: "it lengthens its attack and rolls the weights back according to validation",
    Awp: "it perturbs the weights before the optimizer step and restores them after it",
    Free: "it makes several updates on each batch, and carries its perturbation between them",
    FgsmPgi: "it keeps a perturbation for each training image",
    Lat: "it makes two updates on each batch, with two optimizers",
    Jarn: "it also trains a discriminator and an adaptor",
    Igam: "it also trains a discriminator",
    TeacherGuided: "it also trains two discriminators",
}


def _refuse_method(method: Method, reason: str) -> NoReturn:
    raise InputError(
        f"{type(method).__name__} is not one update on a loss: {reason}. Run it with fastadv.train, or give "
        "build_loss a method such as pgd, trades or sads."
    )


def require_single_update(method: Method) -> None:
    """Refuse what is evident without a batch. `create_host_state` and `extract_loss` refuse the rest."""
    for method_class, reason in _UNSUPPORTED_REASONS.items():
        if isinstance(method, method_class):
            _refuse_method(method, reason)
    if type(method).adapt is not Method.adapt:
        _refuse_method(method, "it adds layers to the network, which the caller's optimizer would not train")
    if method.steps_per_batch != 1:
        _refuse_method(method, f"it makes {method.steps_per_batch} updates on each batch")


def has_schedule(method: Method) -> bool:
    """Return whether the loss may depend on the fraction of the run that is done."""
    return (method.dropout_p > 0 and method.dropout_fades) or type(method).step is not Method.step


def create_host_state(method: Method, example: Batch) -> dict[str, Any]:
    state = method.setup(example)
    for name, value in state.items():
        if isinstance(value, Tensor | nn.Module | PerSample | SecondOptimizer):
            _refuse_method(method, f"its steps also update the state {name!r}")
    return state


def extract_loss(
    method: Method,
    model: Classifier,
    batch: Batch,
    threat: ThreatModel,
    *,
    progress: Tensor,
    step_index: Tensor,
    phase: Hashable,
    state: dict[str, Any],
    frozen: Sequence[Classifier],
) -> Tensor:
    """Run `method.step`, and return the loss that it passes to `update`."""
    losses = []

    def record_update(loss: Tensor, name: str = "model", **options: Any) -> None:
        if name != "model" or options:
            _refuse_method(method, f"its update sets {', '.join(options) or 'name'}")
        losses.append(loss)

    def refuse_gradients(loss: Tensor, weights: Sequence[Tensor]) -> NoReturn:
        _refuse_method(method, "it reads weight gradients before its update")

    context = Context(
        model=model,
        batch=batch,
        threat=threat,
        progress=progress,
        phase=phase,
        state=state,
        update=record_update,
        step_index=step_index,
        frozen=frozen,
        compute_gradients=refuse_gradients,
    )
    method.step(context)
    if len(losses) != 1:
        _refuse_method(method, f"its step makes {len(losses)} updates")
    return losses[0]
