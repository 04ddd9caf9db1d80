"""Fixed curves that a network applies to each pixel in [0, 1].

A network can otherwise learn a threshold from dead ReLUs, which masks its gradients. These functions are strictly
increasing, so they preserve the sign of each pixel's gradient, which is all that an Linf attack uses.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from fastadv.types import Shape


class Contrast(nn.Module):
    """A soft threshold, for near-binary images such as MNIST."""

    threshold = 0.5

    def forward(self, images: Tensor) -> Tensor:
        centered = 2 * images - 2 * self.threshold
        return functional.hardtanh(20 * centered) + 0.05 * centered


class StrokeContrast(Contrast):
    """With a lower threshold, a perturbation of 0.3 can erase fewer of a stroke's pixels."""

    threshold = 0.44


class ForegroundContrast(nn.Module):
    """Nearly flat up to 0.115, steep up to 0.24, then of slope 1.

    For gray objects on black, such as Fashion-MNIST: a perturbation of 0.1 leaves the background in the flat part.
    """

    def forward(self, images: Tensor) -> Tensor:
        shifted = images - 0.115
        return functional.leaky_relu(shifted, 0.05) + functional.hardtanh(8 * shifted, 0.0, 1.0)


def prepend_input_curve(
    input_curve: type[nn.Module], build_layers: Callable[[Shape, int], nn.Sequential], shape: Shape, class_count: int
) -> nn.Module:
    return nn.Sequential(input_curve(), *build_layers(shape, class_count))
