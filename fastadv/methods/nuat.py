from dataclasses import dataclass

from torch import Tensor

from fastadv.config_parsing import bounded_field
from fastadv.methods.gat import Gat
from fastadv.newton_schulz import CUBIC_COEFFICIENTS, orthogonalize_matrix

_ITERATIONS = 20
"""These reach singular values down to a thousandth of the norm."""


@dataclass(frozen=True, kw_only=True)
class Nuat(Gat):
    """Nuclear-norm adversarial training (Sriramanan et al., 2021): GAT, with the nuclear norm of changed logits."""

    beta: float = bounded_field(4.5, 0)
    """The weight of the norm (the paper's lambda). It rises from zero over 0.9 of the run."""

    def compute_penalty(self, adversarial_logits: Tensor, clean: Tensor) -> Tensor:
        # With the factor held fixed, this has both the norm's value and its gradient.
        difference = adversarial_logits - clean
        return (orthogonalize_matrix(difference.detach(), _ITERATIONS, CUBIC_COEFFICIENTS) * difference).sum(1)

    def compute_penalty_weight(self, progress: Tensor) -> Tensor:
        return self.beta * (progress / 0.9).clamp(max=1)
