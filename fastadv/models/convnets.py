"""LeNet+ and models A to D, from Table 8 of the SADS paper, and cheaper variants."""

from collections.abc import Sequence

import torch
from torch import nn

from fastadv.types import Shape

SLIM_WIDE_WIDTHS = (16, 48, 96, 256)
WIDE_WIDTHS = (32, 64, 96, 192)
"""Twice the FLOPs of `SLIM_WIDE_WIDTHS`. The smaller dense layer makes Muon cheaper."""
_DEEP_CONVOLUTIONS = ((32, 4, 2, 1), (32, 3, 1, 1), (64, 4, 2, 1), (64, 3, 1, 1), (96, 3, 2, 0))
"""The channel count, kernel size, stride and padding of each."""
DEEP_WIDE_CONVOLUTIONS = ((48, 4, 2, 1), (48, 3, 1, 1), (96, 4, 2, 1), (96, 3, 1, 1), (96, 3, 2, 0))


def _append_flatten(shape: Shape, *layers: nn.Module) -> tuple[list[nn.Module], int]:
    """Return `layers` followed by a flatten, and the number of output features for inputs of `shape`."""
    features = nn.Sequential(*layers, nn.Flatten())
    return list(features), features(torch.zeros(1, *shape)).shape[1]


def build_lenet_plus(shape: Shape, class_count: int) -> nn.Module:
    features, feature_count = _append_flatten(
        shape,
        *(nn.Conv2d(shape[0], 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
    )
    return nn.Sequential(*features, nn.Linear(feature_count, 1024), nn.ReLU(), nn.Linear(1024, class_count))


def build_compact(shape: Shape, class_count: int) -> nn.Module:
    """Strided convolutions in place of pooling: under a fifth of LeNet+'s FLOPs."""
    features, feature_count = _append_flatten(
        shape, nn.Conv2d(shape[0], 32, 4, 2, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, padding=1), nn.ReLU()
    )
    return nn.Sequential(*features, nn.Linear(feature_count, 256), nn.ReLU(), nn.Linear(256, class_count))


def build_slim(shape: Shape, class_count: int, widths: tuple[int, int, int, int] = (16, 32, 64, 128)) -> nn.Sequential:
    """Deeper than `compact`, with a third of its FLOPs. The image size must be at least 12 pixels."""
    width1, width2, width3, hidden_width = widths
    features, feature_count = _append_flatten(
        shape,
        *(nn.Conv2d(shape[0], width1, 4, 2, padding=1), nn.ReLU()),
        *(nn.Conv2d(width1, width2, 4, 2, padding=1), nn.ReLU()),
        *(nn.Conv2d(width2, width3, 3, 2), nn.ReLU()),
    )
    return nn.Sequential(
        *features, nn.Linear(feature_count, hidden_width), nn.ReLU(), nn.Linear(hidden_width, class_count)
    )


def build_deep(
    shape: Shape,
    class_count: int,
    *,
    convolutions: Sequence[tuple[int, int, int, int]] = _DEEP_CONVOLUTIONS,
    hidden_width: int = WIDE_WIDTHS[-1],
    activation: type[nn.Module] = nn.ReLU,
    batch_norm: bool = True,
) -> nn.Sequential:
    """By default `WIDE_WIDTHS`, with BatchNorm and a stride-1 convolution at each of the first two resolutions."""
    layers: list[nn.Module] = []
    in_channels = shape[0]
    for out_channels, kernel_size, stride, padding in convolutions:
        layers.append(nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=not batch_norm))
        if batch_norm:
            # In training mode, the pass that counts the features would change BatchNorm's statistics.
            layers.append(nn.BatchNorm2d(out_channels).eval())
        layers.append(activation())
        in_channels = out_channels
    features, feature_count = _append_flatten(shape, *layers)
    head = nn.Linear(feature_count, hidden_width), activation(), nn.Linear(hidden_width, class_count)
    return nn.Sequential(*features, *head).train()


def build_model_a(shape: Shape, class_count: int) -> nn.Module:
    features, feature_count = _append_flatten(
        shape, nn.Conv2d(shape[0], 64, 5), nn.ReLU(), nn.Conv2d(64, 64, 5), nn.ReLU(), nn.Dropout(0.25)
    )
    return nn.Sequential(
        *features, nn.Linear(feature_count, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, class_count)
    )


def build_model_b(shape: Shape, class_count: int) -> nn.Module:
    features, feature_count = _append_flatten(
        shape,
        *(nn.Dropout(0.2), nn.Conv2d(shape[0], 64, 8), nn.ReLU()),
        *(nn.Conv2d(64, 128, 6), nn.ReLU()),
        *(nn.Conv2d(128, 128, 5), nn.ReLU(), nn.Dropout(0.5)),
    )
    return nn.Sequential(*features, nn.Linear(feature_count, class_count))


def build_model_c(shape: Shape, class_count: int) -> nn.Module:
    features, feature_count = _append_flatten(
        shape,
        *(nn.Conv2d(shape[0], 128, 3), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(128, 64, 3), nn.Tanh(), nn.MaxPool2d(2)),
    )
    return nn.Sequential(*features, nn.Linear(feature_count, 128), nn.ReLU(), nn.Linear(128, class_count))


def build_model_d(shape: Shape, class_count: int) -> nn.Module:
    layers, feature_count = _append_flatten(shape)
    for in_features in (feature_count, 300, 300, 300):
        layers += [nn.Linear(in_features, 300), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(300, class_count))
