"""Defenses that mask a model's gradients and add no robustness."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Defense = Callable[[nn.Module, Tensor], Tensor]


class DefendedModel(nn.Module):
    def __init__(self, model: nn.Module, defense: Defense) -> None:
        super().__init__()
        self.model = model
        self.defense = defense

    def forward(self, images: Tensor) -> Tensor:
        return self.defense(self.model, images)


def _replace_gradient(model: nn.Module, images: Tensor) -> Tensor:
    """Return the same logits, with a nonzero gradient that is unrelated to the model."""
    corner = images[:, 0, 0, :10]
    return model(images.detach()) + (corner - corner.detach())


MASKING_DEFENSES: dict[str, Defense] = {
    "input rounding": lambda model, images: model((images * 16).round() / 16),
    "detached input": lambda model, images: model(images.detach()),
    "scaled logits": lambda model, images: model(images) * 1e4,
    "softmax output": lambda model, images: (30 * model(images)).softmax(1),
    "random noise": lambda model, images: model(images + 0.05 * torch.randn_like(images)),
    "non-finite gradient": lambda model, images: model(images + (0 * images).sqrt()),
    "misleading gradient": _replace_gradient,
}
