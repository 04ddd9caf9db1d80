from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastadv.methods.base import Context, Method


class LogitPair(NamedTuple):
    start_logits: Tensor
    adversarial_logits: Tensor
    gradient: Tensor
    """Of the training loss, with respect to the start."""


@dataclass(frozen=True, kw_only=True)
class ConsistentFgsm(Method):
    """One step from a given start. The attack's forward pass also serves a penalty on the change in the outputs."""

    @property
    def passes(self) -> float:
        return 7

    def compute_logit_pair(self, context: Context, start: Tensor) -> LogitPair:
        """Both sets of logits are differentiable with respect to the weights."""
        images, labels = context.batch
        start = start.detach().requires_grad_()
        start_logits = context.model(start)
        start_loss = self.cross_entropy(start_logits, labels, "sum")
        (gradient,) = torch.autograd.grad(start_loss, start, retain_graph=True, materialize_grads=True)
        adversarial = context.threat.step(start.detach(), gradient, around=images)
        return LogitPair(start_logits, context.model(adversarial), gradient)
