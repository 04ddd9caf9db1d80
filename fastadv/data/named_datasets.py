"""The data sets that `--data` and `--preset` accept by name."""

from dataclasses import dataclass

from fastadv.types import Shape


@dataclass(frozen=True)
class NamedDataset:
    shape: Shape
    class_count: int
    train_size: int
    eps: float
    """The Linf radius that is standard in the literature."""
    torchvision_class: str | None
    """Its class in `torchvision.datasets`, or None for the bundled sample."""


NAMED_DATASETS = {
    "sample": NamedDataset((1, 28, 28), 10, 10_000, 0.1, None),
    "mnist": NamedDataset((1, 28, 28), 10, 60_000, 0.3, "MNIST"),
    "fashion-mnist": NamedDataset((1, 28, 28), 10, 60_000, 0.1, "FashionMNIST"),
    "cifar10": NamedDataset((3, 32, 32), 10, 50_000, 8 / 255, "CIFAR10"),
    "cifar100": NamedDataset((3, 32, 32), 100, 50_000, 8 / 255, "CIFAR100"),
    "svhn": NamedDataset((3, 32, 32), 10, 73_257, 8 / 255, "SVHN"),
}
