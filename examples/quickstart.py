"""Trains a classifier on scikit-learn's digits, and shows its complexity and bounds in TensorBoard."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from rademacher_torch import RademacherCallback


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch: list[Tensor]) -> None:
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main() -> None:
    L.seed_everything(0)
    x, y = load_digits(return_X_y=True)  # from the UCI repository (Alpaydin and Kaynak, 1998)
    train, val = random_split(TensorDataset(torch.tensor(x / 8 - 1).float(), torch.tensor(y)), [0.75, 0.25])

    trainer = L.Trainer(max_epochs=15, log_every_n_steps=10, callbacks=[RademacherCallback()])
    trainer.fit(Classifier(), DataLoader(train, batch_size=64, shuffle=True), DataLoader(val, batch_size=64))
    print(f"\nNow run: {Path(sys.executable).with_name('tensorboard')} --logdir lightning_logs")


if __name__ == "__main__":
    main()
