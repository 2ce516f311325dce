"""Trains a classifier on scikit-learn's digits, with some wrong labels, until it overfits. The callback says when."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from rademacher_torch import RademacherCallback

WRONG_LABELS = 0.15


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch: list[Tensor]) -> None:
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    L.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)  # from the UCI repository (Alpaydin and Kaynak, 1998)
    x = torch.tensor(pixels / 8 - 1).float()
    y = torch.tensor(digits)
    y = torch.where(torch.rand(len(y)) < WRONG_LABELS, torch.randint(10, y.shape), y)
    train, val = random_split(TensorDataset(x, y), [0.6, 0.4])

    trainer = L.Trainer(max_epochs=30, log_every_n_steps=10, callbacks=[RademacherCallback()])
    trainer.fit(Classifier(), DataLoader(train, batch_size=64, shuffle=True), DataLoader(val, batch_size=64))
    print(f"\nNow run: {Path(sys.executable).with_name('tensorboard')} --logdir lightning_logs")


if __name__ == "__main__":
    main()
