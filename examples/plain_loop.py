"""Adversarial training in a plain PyTorch loop: `python examples/plain_loop.py`.

The settings are those of
`fastadv train sads --eps 0.05 --epochs 4 --batch-size 64 --lr 0.05 --schedule step --dropout-p 0.2`.
"""

from importlib.resources import files

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastadv

EPS = 0.05
EPOCHS = 4
SAMPLE_PATH = str(files("fastadv.data") / "sample" / "fashion-mnist.npz")


def load_dataset(path: str, split: str) -> TensorDataset:
    with np.load(path) as arrays:
        images = torch.from_numpy(arrays[f"x_{split}"]).reshape(-1, 1, 28, 28) / 255
        return TensorDataset(images, torch.from_numpy(arrays[f"y_{split}"]).long())


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def train_model(model: nn.Module, dataset: TensorDataset) -> None:
    loader = DataLoader(dataset, batch_size=64, shuffle=True, drop_last=True)
    total_steps = EPOCHS * len(loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, total_steps // 4, gamma=0.2)
    compute_loss = fastadv.build_loss(model, "sads", eps=EPS, dropout_p=0.2, total_steps=total_steps)
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            compute_loss(images, labels).backward()
            optimizer.step()
            scheduler.step()


@torch.no_grad()
def measure_accuracies(model: nn.Module, dataset: TensorDataset) -> tuple[float, float]:
    """Return the clean accuracy and the accuracy under PGD-10."""
    model.eval()
    attack = fastadv.build_attack(model, "pgd", eps=EPS, steps=10)
    clean_count = 0
    robust_count = 0
    for images, labels in DataLoader(dataset, batch_size=250):
        clean_count += int((model(images).argmax(1) == labels).sum())
        robust_count += int((model(attack(images, labels)).argmax(1) == labels).sum())
    return clean_count / len(dataset), robust_count / len(dataset)


if __name__ == "__main__":
    torch.manual_seed(0)
    network = build_model()
    train_model(network, load_dataset(SAMPLE_PATH, "train"))
    test_set = load_dataset(SAMPLE_PATH, "test")
    clean_accuracy, robust_accuracy = measure_accuracies(network, test_set)
    print(f"{len(test_set)} images of 28x28: clean {clean_accuracy:.1%}, PGD-10 at Linf {EPS} {robust_accuracy:.1%}")
