"""The candidate networks and training steps that `bench.auto_ablation` compares with `auto`'s own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fastadv.attacks.inner_maximization import run_pgd
from fastadv.attacks.losses import LOSSES
from fastadv.data.dataset import Batch
from fastadv.instrumentation.module_state import set_training_mode
from fastadv.methods.auto import Auto
from fastadv.methods.base import Context
from fastadv.models.convnets import build_deep
from fastadv.models.input_curves import Contrast, ForegroundContrast, StrokeContrast
from fastadv.models.resnet import build_slim_resnet
from fastadv.types import Shape

_TEACHER_DECAY = 0.97
_LATE_PROGRESS = 0.75


class _Centering(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return 2 * images - 1


_INPUT_CURVES = {
    "linear": _Centering,
    "contrast": Contrast,
    "threshold": StrokeContrast,
    "foreground": ForegroundContrast,
}


@dataclass(frozen=True, kw_only=True)
class NetworkVariant:
    """The defaults are `slim-wide`."""

    input_curve: str = "linear"
    convolutions: Sequence[tuple[int, int, int, int]] = ((16, 4, 2, 1), (48, 4, 2, 1), (96, 3, 2, 0))
    """The channel count, kernel size, stride and padding of each."""
    hidden_width: int = 256
    activation: type[nn.Module] = nn.ReLU
    batch_norm: bool = False

    def build_network(self, shape: Shape, class_count: int) -> nn.Sequential:
        layers = build_deep(
            shape,
            class_count,
            convolutions=self.convolutions,
            hidden_width=self.hidden_width,
            activation=self.activation,
            batch_norm=self.batch_norm,
        )
        return nn.Sequential(_INPUT_CURVES[self.input_curve](), *layers)


@dataclass(frozen=True, kw_only=True)
class ResidualVariant:
    """The defaults are `slim-resnet`."""

    widths: Sequence[int] = (64, 128, 256)
    depths: Sequence[int] = (1, 1, 1)
    halves_image: bool = True
    activation: type[nn.Module] = nn.ReLU

    def build_network(self, shape: Shape, class_count: int) -> nn.Sequential:
        network = build_slim_resnet(
            shape, class_count, widths=self.widths, depths=self.depths, activation=self.activation
        )
        if not self.halves_image:
            network.set_submodule("0", nn.Conv2d(shape[0], self.widths[0], 3, padding=1, bias=False))
        return nn.Sequential(_Centering(), network)


@dataclass(frozen=True, kw_only=True)
class AutoVariant(Auto):
    """`attack_loss`, `consistency` and `distillation` apply to an attack from a random start."""

    attack_loss: Literal["ce", "margin"] = "ce"
    consistency: float = 0.0
    """The weight of the squared change in the probabilities from the attack's start, whose forward pass it reuses."""
    distillation: float = 0.0
    """The final fraction of each label that is an EMA model's prediction for the clean image."""
    parameter_count: int = 0
    """Of the model, to allocate its EMA."""
    late_steps: int = 0
    """The attack steps in the last quarter of the run."""

    @property
    def passes(self) -> float:
        late_passes = 2 * (1 - _LATE_PROGRESS) * max(0, self.late_steps - self.steps)
        return super().passes + late_passes + 2 * bool(self.consistency) + bool(self.distillation)

    def setup(self, example: Batch) -> dict[str, Any]:
        state = super().setup(example)
        if self.distillation:
            state["average"] = example.images.new_zeros(self.parameter_count)
        return state

    def phase(self, progress: float, state: dict[str, Any]) -> int:
        return max(state["steps"], self.late_steps * (progress >= _LATE_PROGRESS))

    @torch.no_grad()
    def _compute_distilled_labels(self, context: Context) -> Tensor:
        module = context.model.module
        weights = dict(module.named_parameters())
        average = context.state["average"]
        average.lerp_(torch.cat([weight.reshape(-1) for weight in weights.values()]), 1 - _TEACHER_DECAY)
        chunks = average.split([weight.numel() for weight in weights.values()])
        teacher_weights = {name: chunk.view(weights[name].shape) for name, chunk in zip(weights, chunks, strict=True)}
        with set_training_mode(module, False):
            probabilities = functional_call(module, teacher_weights, context.batch.images).softmax(1)
        one_hot = torch.zeros_like(probabilities).scatter(1, context.batch.labels[:, None], 1.0)
        return one_hot.lerp(probabilities, self.distillation * context.progress)

    def step(self, context: Context) -> None:
        if self.attack_loss == "ce" and not (self.consistency or self.distillation):
            super().step(context)
            return
        model = context.model
        batch = context.batch
        threat = replace(context.threat, eps=context.threat.eps * self.overshoot)
        steps = cast(int, context.phase)
        step_size = threat.eps * self.reach / steps

        def compute_attack_loss(logits: Tensor) -> Tensor:
            return LOSSES[self.attack_loss](logits, batch.labels)

        start = threat.random_start(batch.images)
        if self.consistency:
            start_logits = model(start.requires_grad_())
            (gradient,) = torch.autograd.grad(compute_attack_loss(start_logits).sum(), start, retain_graph=True)
            start = threat.step(start.detach(), gradient, step_size, around=batch.images)
            steps -= 1
        images = run_pgd(model, batch, threat, steps, step_size, start=start, objective=compute_attack_loss).images
        labels = self._compute_distilled_labels(context) if self.distillation else batch.labels
        logits = model(images)
        loss = self.compute_loss(logits, labels, context.progress)
        if self.consistency:
            loss = loss + self.consistency * (logits.softmax(1) - start_logits.softmax(1)).square().sum(1).mean()
        context.update(loss)
