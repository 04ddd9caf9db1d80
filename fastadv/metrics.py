"""Validation metrics, as training methods see them and as run directories store them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ValidationMetrics:
    n: int
    attack: str
    clean_accuracy: float
    fgsm_accuracy: float
    """Of the perturbed images alone, so label leaking can put it above the clean accuracy."""
    robust_accuracy: float
    """Correct when clean, and under both attacks."""
    clean_loss: float
    r_eps: float
    """Equation 2 of the SADS paper: the loss under FGSM over the clean loss. Under 1, FGSM has stopped working."""
    r_eps_pgd: float
    constant: bool
    """The model predicts one class for nearly every image, and is no better than the majority baseline."""
    transfer_losses: Sequence[float] = ()
    """On adversarial images from other models. They rise when this model overfits to its own attack."""


def compute_fraction(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def compute_balanced_accuracy(correct: Tensor, labels: Tensor) -> float:
    """Return the mean accuracy over the classes that occur in `labels`."""
    class_sizes = torch.bincount(labels)
    correct_counts = torch.bincount(labels[correct], minlength=len(class_sizes))
    return (correct_counts.double() / class_sizes)[class_sizes > 0].mean().item()


def compute_majority_baseline(labels: Tensor) -> float:
    """Return the accuracy of always predicting the most frequent label, which no attack can lower."""
    return int(torch.bincount(labels).max()) / len(labels)
