"""The one key under which evaluation results are cached: for progress, saved evaluations, report and reproduce."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastadv.attacks.finite_differences import FiniteDifferenceProbe
from fastadv.data.dataset import Batch
from fastadv.device import disable_tf32
from fastadv.instrumentation.module_state import fork_rng, restore_tensors_on_exit
from fastadv.models.weights import hash_weights

ATTACK_VERSION = 5
"""Increment it with any change that can alter a figure, so that no earlier result is reused."""
FINGERPRINT_SAMPLE_COUNT = 16
_FINGERPRINT_TOLERANCE = 1e-3


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _are_close(values: list[float], other_values: list[float]) -> bool:
    tolerance = _FINGERPRINT_TOLERANCE * max(map(abs, values))
    return len(values) == len(other_values) and all(
        math.isclose(value, other, abs_tol=tolerance) for value, other in zip(values, other_values, strict=True)
    )


@dataclass(frozen=True)
class ModelFingerprint:
    """Outputs and gradients stand for the model's code. They are compared with a tolerance, for GPU rounding."""

    weights: str
    outputs: list[float]
    gradients: list[float]

    @classmethod
    def compute(cls, model: nn.Module, batch: Batch) -> "ModelFingerprint":
        """`model` must be in eval mode, on the device of `batch`."""
        device = batch.images.device
        probe = FiniteDifferenceProbe(model, batch, len(batch.labels))
        with torch.no_grad(), disable_tf32(), restore_tensors_on_exit(model.buffers(), device):
            torch.manual_seed(0)
            with fork_rng(device):
                logits = model(batch.images.clone()).float().nan_to_num(0, 0, 0)
            class_weights = torch.linspace(1, 2, logits.shape[1], device=device)
            outputs = torch.cat([(logits * class_weights).mean(1), probe.compute_objective(probe.points)])
            gradients = (probe.compute_gradient() * probe.random_direction).flatten(1).sum(1).nan_to_num(0, 0, 0)
        return cls(hash_weights(model), outputs.tolist(), gradients.tolist())

    def matches(self, other: "ModelFingerprint") -> bool:
        return (
            self.weights == other.weights
            and _are_close(self.outputs, other.outputs)
            and _are_close(self.gradients, other.gradients)
        )


@dataclass(frozen=True)
class CacheKey:
    models: list[ModelFingerprint]
    """The evaluated model, and then the source model of transfer attacks if there is one."""
    data: str
    settings: str
    """A hash of the resolved attacks, threat model, precision and seed."""
    attack_version: int = ATTACK_VERSION

    @classmethod
    def from_dict(cls, values: Any) -> "CacheKey | None":
        """Return None for a key that is absent or damaged, or that another version wrote."""
        try:
            return cls(**values | {"models": [ModelFingerprint(**model) for model in values["models"]]})
        except (KeyError, TypeError):
            return None

    @property
    def digest(self) -> str:
        """A name for cache files. It covers the parts that are compared exactly."""
        return hash_text(
            repr(([model.weights for model in self.models], self.data, self.settings, self.attack_version))
        )

    def matches(self, other: "CacheKey | None") -> bool:
        if other is None or self.digest != other.digest:
            return False
        return all(model.matches(other_model) for model, other_model in zip(self.models, other.models, strict=True))
