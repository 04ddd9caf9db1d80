"""One run of PGD, or of a special case of it, as a single function of tensors with no host synchronization."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fastadv.attacks.algorithms.pgd import Pgd
from fastadv.attacks.base import record_success, select_per_sample
from fastadv.attacks.losses import LOSSES, is_misclassified, shifted_cross_entropy
from fastadv.attacks.surrogate import RESCALED_MARGIN, SATURATED_MARGIN
from fastadv.attacks.threat_model import AttackNorm, ThreatModel
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier
from fastadv.runtime.program_store import BatchFunction

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps logits and labels to the value to maximize: one for each sample, or their sum or mean."""


def compute_unsaturated_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Divide by a temperature the logits of each sample whose softmax gradient would underflow."""
    top_logits = logits.detach().topk(2).values
    margin = (top_logits[:, :1] - top_logits[:, 1:]).nan_to_num(0, 0, 0)
    temperature = torch.where(margin > SATURATED_MARGIN, margin / RESCALED_MARGIN, 1.0)
    return shifted_cross_entropy(logits / temperature, labels)


@dataclass(frozen=True, kw_only=True)
class FixedLengthAttack:
    attack: Pgd
    norm: AttackNorm
    keeps_latest_success: bool
    """Whether to return the latest misclassified iterate in place of a correctly classified last one."""
    loss_function: LossFunction | None = None
    """Replaces the loss of `attack`."""

    def make_function(self, module: nn.Module, execution: ExecutionConfig) -> BatchFunction:
        return partial(self._run_attack, Classifier(module, execution, CounterRng(torch.empty(0))))

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.loss_function is not None:
            return self.loss_function(logits, labels)
        if self.attack.loss == "ce":
            return compute_unsaturated_cross_entropy(logits, labels)
        return LOSSES[self.attack.loss](logits, labels)

    def _run_attack(
        self, model: Classifier, images: Tensor, labels: Tensor, eps: Tensor, rng_key: Tensor
    ) -> list[Tensor]:
        """Return the adversarial images, and by sample: the summed gradient L1 norms, and any constraint violation."""
        model.rng.reset(rng_key)
        constants = {"clean": images, "eps": eps.repeat(len(images))}
        carried = self.attack.init_state(constants, ThreatModel(self.norm, eps, model.rng))
        constants["step_size"] = carried.pop("step_size")
        carried["gradient_norm"] = torch.zeros_like(constants["eps"])
        if self.keeps_latest_success:
            carried["best_adversarial"] = images
            carried["success"] = torch.zeros_like(labels, dtype=torch.bool)
        threat = ThreatModel(self.norm, constants["eps"], model.rng)

        def run_step(*tensors: Tensor) -> list[Tensor]:
            state = dict(zip(carried, tensors, strict=True))
            objective = partial(self._compute_loss, labels=labels)
            logits, _, gradient = model.compute_input_gradient(state["adversarial"], objective)
            state["gradient_norm"] = state["gradient_norm"] + gradient.abs().sum((1, 2, 3))
            if self.keeps_latest_success:
                state |= record_success(state | {"labels": labels}, logits)
            state |= self.attack.take_step(state | constants, gradient, threat)
            return list(state.values())

        final = dict(zip(carried, model.repeat(self.attack.steps, run_step, *carried.values()), strict=True))
        adversarial = final["adversarial"]
        if self.keeps_latest_success:
            has_lost_success = final["success"] & ~is_misclassified(model.predict(adversarial), labels)
            adversarial = select_per_sample(has_lost_success, final["best_adversarial"], adversarial)
        violations = torch.stack(list(threat.find_violations(adversarial, images).values())).any(0)
        return [adversarial, final["gradient_norm"], violations]
