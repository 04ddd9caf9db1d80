"""ResNets and wide ResNets in their CIFAR form."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from fastadv.types import MAX_SMALL_IMAGE_SIZE, Shape

ActivationFactory = Callable[[], nn.Module]
_RELU: ActivationFactory = partial(nn.ReLU, inplace=True)


def _build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


class BasicBlock(nn.Module):
    """He et al., 2015: the activation follows the residual addition."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: ActivationFactory = _RELU) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(_build_conv(in_channels, out_channels, 3, stride), nn.BatchNorm2d(out_channels), activation()),
            *(_build_conv(out_channels, out_channels, 3), nn.BatchNorm2d(out_channels)),
        )
        changes_shape = stride != 1 or in_channels != out_channels
        self.skip = nn.Sequential()
        if changes_shape:
            self.skip.extend([_build_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)])
        self.activation = activation()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.branch(features) + self.skip(features))


class PreActBlock(nn.Module):
    """He et al., 2016: normalization and activation precede each convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: ActivationFactory = _RELU) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.activation = activation()
        self.branch = nn.Sequential(
            _build_conv(in_channels, out_channels, 3, stride),
            *(nn.BatchNorm2d(out_channels), activation(), _build_conv(out_channels, out_channels, 3)),
        )
        self.skip = (
            _build_conv(in_channels, out_channels, 1, stride) if stride != 1 or in_channels != out_channels else None
        )

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activation(self.norm(features))
        return self.branch(activated) + (features if self.skip is None else self.skip(activated))


def build_residual_network(
    shape: Shape,
    class_count: int,
    *,
    preactivation: bool,
    stem: int,
    widths: Sequence[int],
    depths: Sequence[int],
    activation: ActivationFactory = _RELU,
) -> nn.Module:
    is_large_image = max(shape[1:]) > MAX_SMALL_IMAGE_SIZE
    layers: list[nn.Module] = [_build_conv(shape[0], stem, 7, 2) if is_large_image else _build_conv(shape[0], stem, 3)]
    if not preactivation:
        layers += [nn.BatchNorm2d(stem), activation()]
    if is_large_image:
        layers.append(nn.MaxPool2d(3, 2, padding=1))
    block_class = PreActBlock if preactivation else BasicBlock
    in_channels = stem
    for stage_index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block_index in range(depth):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            layers.append(block_class(in_channels, width, stride, activation))
            in_channels = width
    if preactivation:
        layers += [nn.BatchNorm2d(in_channels), activation()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, class_count))


def build_resnet(shape: Shape, class_count: int, *, depths: Sequence[int], preactivation: bool = False) -> nn.Module:
    widths = (64, 128, 256, 512)
    return build_residual_network(
        shape, class_count, preactivation=preactivation, stem=64, widths=widths, depths=depths
    )


def build_slim_resnet(
    shape: Shape,
    class_count: int,
    *,
    widths: Sequence[int] = (64, 128, 256),
    depths: Sequence[int] = (1, 1, 1),
    activation: ActivationFactory = _RELU,
) -> nn.Module:
    """A stem of stride 2. By default, three blocks follow it: a tenth of ResNet-18's FLOPs."""
    network = build_residual_network(
        shape, class_count, preactivation=False, stem=widths[0], widths=widths, depths=depths, activation=activation
    )
    if max(shape[1:]) <= MAX_SMALL_IMAGE_SIZE:
        network.set_submodule("0", nn.Conv2d(shape[0], widths[0], 4, 2, padding=1, bias=False))
    return network


def build_wide_resnet(shape: Shape, class_count: int, *, depth: int, widen_factor: int) -> nn.Module:
    widths = [16 * widen_factor, 32 * widen_factor, 64 * widen_factor]
    depths = [(depth - 4) // 6] * 3
    return build_residual_network(shape, class_count, preactivation=True, stem=16, widths=widths, depths=depths)
