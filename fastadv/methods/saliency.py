"""Saliency maps and their discriminator, as JARN, IGAM and the teacher-guided curriculum use them."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastadv.attacks.losses import gather_class_logits
from fastadv.methods.base import Context

Score = Literal["logit", "probability"]


def make_true_class_objective(score: Score, labels: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda logits: gather_class_logits(logits if score == "logit" else logits.softmax(1), labels)


def standardize_maps(maps: Tensor) -> Tensor:
    """Each map centred, with a mean square of one."""
    centered = maps - maps.mean((1, 2, 3), keepdim=True)
    # The epsilon keeps the gradient finite where a confident prediction has an all-zero map.
    return centered * (centered.square().mean((1, 2, 3), keepdim=True) + 1e-12).rsqrt()


def compute_squared_distance(maps: Tensor, targets: Tensor) -> Tensor:
    return (maps - targets).square().sum((1, 2, 3)).mean()


def build_discriminator(example: Tensor, width: int) -> nn.Module:
    """Up to five strided convolutions, as the image's size allows, and one logit."""
    layers: list[nn.Module] = []
    channels, height, map_width = example.shape[1:]
    while min(height, map_width) >= 2 and len(layers) < 15:
        layers += [nn.Conv2d(channels, width, 4, 2, 1), nn.BatchNorm2d(width), nn.LeakyReLU(0.1)]
        channels = width
        width = 2 * width
        height = height // 2
        map_width = map_width // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * map_width, 1))


def compute_discriminator_loss(discriminator: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """Return minus the papers' L_Robust. Real and fake maps share a batch, so BatchNorm cannot separate them."""
    real_logits, fake_logits = discriminator(standardize_maps(torch.cat([real, fake]))).chunk(2)
    return functional.softplus(-real_logits).mean() + functional.softplus(fake_logits).mean()


def update_model_and_discriminators(
    context: Context, loss: Tensor, beta: float, discriminator_losses: dict[str, Tensor], interval: int
) -> None:
    """Update the model to maximize each discriminator's loss, and the discriminators every `interval` steps."""
    context.update(loss - beta * sum(discriminator_losses.values()), keep_graph=True)
    for name, discriminator_loss in discriminator_losses.items():
        context.update(discriminator_loss, name, condition=context.step_index % interval == 0)
