"""Fast adversarial training and robustness evaluation of image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastadv import attacks
    from fastadv.attacks.builder import build_attack
    from fastadv.errors import InputError
    from fastadv.evaluation.api import evaluate
    from fastadv.evaluation.result import Evaluation
    from fastadv.exporter import export
    from fastadv.methods import Method
    from fastadv.prediction import predict
    from fastadv.run_directory import Run
    from fastadv.training.api import load, resume, train
    from fastadv.training.loss_builder import build_loss

__version__ = "0.1.0"
__all__ = [
    "Evaluation",
    "InputError",
    "Method",
    "Run",
    "attacks",
    "build_attack",
    "build_loss",
    "evaluate",
    "export",
    "load",
    "predict",
    "resume",
    "train",
]

# Loaded on first use, so that `fastadv --help` need not wait for torch.
_DEFINING_MODULES = {
    "build_attack": "attacks.builder",
    "build_loss": "training.loss_builder",
    "Evaluation": "evaluation.result",
    "evaluate": "evaluation.api",
    "export": "exporter",
    "InputError": "errors",
    "Method": "methods",
    "Run": "run_directory",
    "load": "training.api",
    "predict": "prediction",
    "resume": "training.api",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name == "attacks":
        return importlib.import_module("fastadv.attacks")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'fastadv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastadv.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
