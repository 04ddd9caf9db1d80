"""VGG in its CIFAR form: batch normalisation, and one dense layer."""

from collections.abc import Sequence

from torch import nn

from fastadv.types import Shape


def build_vgg(shape: Shape, class_count: int, *, depths: Sequence[int]) -> nn.Module:
    layers: list[nn.Module] = []
    in_channels = shape[0]
    for width, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        for _ in range(depth):
            layers += [
                nn.Conv2d(in_channels, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
            in_channels = width
        # `ceil_mode` keeps a 28-pixel image's feature map nonempty through all five poolings.
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, class_count))
