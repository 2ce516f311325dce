"""What the default callback takes on the tests' stand-in device: ``python -m benchmarks.device``. It is no GPU."""

import gc
import io
from functools import partial

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetConfig, ResNetForImageClassification

from benchmarks.networks import ImageClassifier, adapt, fit
from benchmarks.study.tables import table
from rademacher_torch import RademacherCallback
from tests.devices.stand_in import METER, trainer_settings

BATCH_SIZE = 16
PIXELS = 224
EPOCHS = 2
MEGABYTE = 2**20


class ResNet50(ImageClassifier):
    pass_sizes: list[int] = []  # noqa: RUF012

    def __init__(self, how: str) -> None:
        net = ResNetForImageClassification(ResNetConfig(num_labels=10, depths=[3, 4, 6, 3])).eval()
        net = adapt(net, how, lambda _, layer: isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3))
        super().__init__(net, partial(torch.optim.Adam, lr=1e-5))

    def logits(self, x: Tensor) -> Tensor:
        ResNet50.pass_sizes.append(len(x))
        return self.net(x).logits / 100  # untrained weights give huge outputs


def peak_of(module: L.LightningModule, callbacks: list[L.Callback], precision: str) -> int:
    gc.collect()
    METER.restart()
    before = METER.allocated
    sets = [TensorDataset(torch.randn(n, 3, PIXELS, PIXELS), torch.randint(10, (n,))) for n in (64, 32)]
    loaders = [DataLoader(each, BATCH_SIZE) for each in sets]
    fit(module, loaders, callbacks, max_epochs=EPOCHS, precision=precision, **trainer_settings())
    return METER.peak - before


def row(how: str, precision: str) -> list[object]:
    alone = peak_of(ResNet50(how), [], precision)
    module = ResNet50(how)
    callback = RademacherCallback(verbose=False)
    ResNet50.pass_sizes.clear()
    peak = peak_of(module, [callback], precision)
    assert "estimated/optimizer" in callback.report.bounds, callback.report.withheld
    trainable = sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
    stored = io.BytesIO()
    torch.save(callback.state_dict(), stored)
    others = (size for line, size in METER.uploads.items() if "runtime.replica" not in line)
    return [
        f"{how}, {precision}",
        f"{alone / MEGABYTE:.0f}",
        f"{peak / alone:.2f}x",
        f"{trainable / MEGABYTE:.2f}",
        f"{stored.tell() / MEGABYTE:.2f}",
        f"{sum(others) / EPOCHS / MEGABYTE:.2f}",
        max(ResNet50.pass_sizes),
    ]


if __name__ == "__main__":
    ways = [("frozen trunk", "32-true"), ("LoRA", "32-true"), ("LoRA", "bf16-true"), ("full", "32-true")]
    header = ["ResNet-50", "training's peak, MB", "with the callback", "trainable, MB", "stored, MB"]
    print(table([*header, "uploaded in a check, besides examples, MB", "largest pass"], [row(*way) for way in ways]))
