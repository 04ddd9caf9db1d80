"""Adversarial training in Lightning: `python examples/lightning_module.py`."""

from importlib.resources import files

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastadv

EPS = 0.05


class RobustClassifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(
            nn.Conv2d(1, 16, 4, stride=2), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 13 * 13, 10)
        )
        self.attack = fastadv.build_attack(self.model, "pgd", eps=EPS, steps=10)

    def on_train_start(self) -> None:
        total_steps = self.trainer.estimated_stepping_batches
        self.compute_loss = fastadv.build_loss(self.model, "sads", eps=EPS, dropout_p=0.2, total_steps=total_steps)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        # With Lightning's step count, the dropout schedule survives a resume and gradient accumulation.
        return self.compute_loss(*batch, step=self.global_step)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        is_correct = self.model(self.attack(images, labels)).argmax(1) == labels
        self.log("pgd_10_accuracy", is_correct.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def build_loader(split: str, image_count: int) -> DataLoader:
    with np.load(str(files("fastadv.data") / "sample" / "fashion-mnist.npz")) as arrays:
        images = torch.from_numpy(arrays[f"x_{split}"][:image_count]).reshape(-1, 1, 28, 28) / 255
        labels = torch.from_numpy(arrays[f"y_{split}"][:image_count]).long()
    return DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=split == "train")


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(RobustClassifier(), build_loader("train", 3000), build_loader("test", 300))
