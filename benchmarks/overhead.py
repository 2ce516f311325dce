"""What the callback adds to ten epochs on Fashion-MNIST, and a run in which the fitted bound is informative."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.datasets import fashion_mnist
from benchmarks.fitter import timed
from benchmarks.workloads import cnn, images, mlp
from rademacher_torch import LinearizedClass, RademacherCallback
from rademacher_torch.losses import SoftError


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def train(
    build: Callable[[], nn.Module], x: Tensor, y: Tensor, callbacks: list[L.Callback], epochs: int = 10
) -> nn.Module:
    """On the first five sixths of the examples, with TensorBoard and no progress bar or checkpoints."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    L.seed_everything(0, verbose=False)
    module, n = Classifier(build()), len(x) * 5 // 6
    loaders = DataLoader(TensorDataset(x[:n], y[:n]), 128, shuffle=True), DataLoader(TensorDataset(x[n:], y[n:]), 128)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
        trainer = L.Trainer(max_epochs=epochs, callbacks=callbacks, default_root_dir=folder, accelerator="cpu", **quiet)
        trainer.fit(module, *loaders)
    return module


class TimedCallback(RademacherCallback):
    """Adds up the time in its own hooks. Separate runs with and without it differ more by the machine's drift."""

    seconds = 0.0

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if not (name.startswith("on_") and name in vars(RademacherCallback)):
            return found

        def hook(*args: Any, **kwargs: Any) -> None:
            self.seconds += timed(lambda: found(*args, **kwargs))[1]

        return hook


def overhead() -> None:
    x, y = images()
    train(lambda: mlp(784, 10), x[:600], y[:600], [], 1)  # imports
    print("| model | classes | training, s | callback, s | ratio |\n|---|---|---|---|---|")
    for name, build in (("MLP 784-128-10", lambda: mlp(784, 128, 10)), ("CNN", cnn)):
        for label, classes in (("default", None), ("`linearized` alone", {"linearized": LinearizedClass})):
            callback = TimedCallback(classes, verbose=False)
            _, total = timed(lambda: train(build, x, y, [callback]))
            rest = total - callback.seconds
            print(f"| {name} | {label} | {rest:.1f} | {callback.seconds:.1f} | {total / rest:.2f}x |", flush=True)


def informative() -> None:
    """A linear classifier on the images pooled to 7 x 7."""
    (x, y), (test_x, test_y) = (
        (F.avg_pool2d(pixels.view(-1, 1, 28, 28), 4).flatten(1) * 4 - 1, labels)
        for pixels, labels in map(fashion_mnist, ("train", "t10k"))
    )
    module = train(lambda: mlp(49, 10), x, y, [callback := RademacherCallback(verbose=False)], epochs=20)
    print(f"{callback.report}\nTest loss: {SoftError()(module(test_x), test_y).mean():.4f}")
