"""Adapts a user's attack, a callable of `(model, images, labels, threat)`, to the runner."""

import inspect
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from fastadv.attacks.base import Attack, AttackState
from fastadv.attacks.threat_model import ThreatModel
from fastadv.errors import InputError, require, summarize_error
from fastadv.instrumentation.module_state import preserve_module_state, set_training_mode
from fastadv.models.factory import import_user_module
from fastadv.runtime.classifier import Classifier

AttackFunction = Callable[[nn.Module, Tensor, Tensor, ThreatModel], Tensor]


@contextmanager
def _protect_module(module: nn.Module) -> Iterator[None]:
    """Keep `backward` from writing parameter gradients, and undo any change to weights, buffers or modes."""
    trainable_parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        with preserve_module_state(module), set_training_mode(module, False):
            yield
    finally:
        for parameter in trainable_parameters:
            parameter.requires_grad_()


@dataclass(frozen=True, kw_only=True)
class UserAttack(Attack):
    """The whole attack is one step, and the runner never traces a single step, so any Python code may run in it."""

    function: AttackFunction = field(compare=False, repr=False)
    display_name: str
    steps: int = 1
    cache_token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Unique, so that no result is reused: a hash could not cover all the code and state that `function` reads."""

    @property
    def name(self) -> str:
        return self.display_name

    @property
    def uses_gradients(self) -> bool:  # type: ignore[override]
        return bool(getattr(self.function, "uses_gradients", True))

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        return {"adversarial": state["clean"]}

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        clean = state["clean"]
        # Copies keep in-place operations from altering what the outputs are verified against.
        arguments = clean.clone(), state["labels"].clone(), replace(threat, eps=threat.eps[0].clone())
        try:
            with _protect_module(model.module), torch.enable_grad():
                outputs = self.function(model.module, *arguments)
        except Exception as error:
            message = f"The attack {self.name} raised {type(error).__name__}: {summarize_error(error)}"
            raise InputError(message) from error
        return {"adversarial": self._validate_outputs(outputs, clean, threat)}

    def _validate_outputs(self, outputs: object, clean: Tensor, threat: ThreatModel) -> Tensor:
        if not isinstance(outputs, Tensor):
            raise InputError(f"The attack {self.name} returned a {type(outputs).__name__}, but must return a tensor.")
        require(
            outputs.shape == clean.shape and outputs.is_floating_point(),
            f"The attack {self.name} returned {outputs.dtype} of shape {tuple(outputs.shape)}, "
            f"but must return float images of shape {tuple(clean.shape)}.",
        )
        adversarial = outputs.detach().to(clean)
        require(adversarial.isfinite().all(), f"The attack {self.name} returned values that are not finite.")
        for description, is_violated in threat.find_violations(adversarial, clean).items():
            require(
                not is_violated.any(),
                f"The attack {self.name} violated the threat model: {int(is_violated.sum())} of {len(clean)} images "
                f"have {description}. Return threat.project(adversarial, images).",
            )
        return adversarial


def load_user_attack(source: object) -> UserAttack:
    """`source` is `file.py:name`, `package.module:name`, a class that takes no arguments, or a callable."""
    attack = source
    try:
        if isinstance(source, str):
            module_name, _, attribute_name = source.rpartition(":")
            require(Path(module_name).expanduser().is_file() or not module_name.endswith(".py"), "no such file.")
            attack = getattr(import_user_module(module_name), attribute_name)
        if inspect.isclass(attack):
            attack = attack()
    except Exception as error:
        raise InputError(f"Cannot load the attack {source}: {summarize_error(error)}") from error
    name = getattr(attack, "__name__", type(attack).__name__)
    if not callable(attack):
        raise InputError(f"The attack {name} must define __call__(self, model, images, labels, threat).")
    return UserAttack(function=attack, display_name=name)
