"""Real networks as ordinary LightningModules, with real data. None of them knows about the library."""

import logging
import os
import random
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.datasets import fashion_mnist
from benchmarks.study.models import resnet2d
from benchmarks.workloads import cnn, mlp

FORTUNES = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
TOPICS = ("computers", "politics", "science", "work", "people", "definitions")
RESNET = "microsoft/resnet-18"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
TOKENS = 24
LORA_RANK = 8


class ImageClassifier(L.LightningModule):
    def __init__(self, net: nn.Module, optimizer: Callable[..., torch.optim.Optimizer], cosine: bool = False) -> None:
        super().__init__()
        self.net = net
        self.make_optimizer = optimizer
        self.cosine = cosine

    def logits(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.logits(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.logits(batch[0]), batch[1]))

    def soft_errors(self, batch: list[Tensor]) -> Tensor:
        return 1 - self.logits(batch[0]).softmax(1).gather(1, batch[1][:, None])[:, 0]

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])
        if not self.cosine:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class PretrainedResNet(ImageClassifier):
    def logits(self, x: Tensor) -> Tensor:
        images = F.interpolate(x.view(-1, 1, 28, 28), size=48, mode="bilinear").expand(-1, 3, -1, -1)
        return self.net((images - 0.45) / 0.225).logits


class TextModel(L.LightningModule):
    def __init__(self, net: nn.Module, rate: float) -> None:
        super().__init__()
        self.net = net
        self.rate = rate

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.net(**batch).loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self.net(**batch).loss, batch_size=len(batch["labels"]))

    def soft_errors(self, batch: dict[str, Tensor]) -> Tensor:
        probabilities = self.net(**batch).logits.softmax(-1)
        labels = batch["labels"]
        if labels.dim() == 1:
            return 1 - probabilities.gather(1, labels[:, None])[:, 0]
        following = labels[:, 1:]
        errors = 1 - probabilities[:, :-1].gather(2, following.clamp_min(0)[..., None])[..., 0]
        return (errors * (following >= 0)).sum(1) / (following >= 0).sum(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.rate)


class LowRank(nn.Module):
    """A frozen layer plus a trained update of low rank (Hu et al., 2022)."""

    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        if isinstance(layer, nn.Linear):
            self.down = nn.Linear(layer.in_features, LORA_RANK, bias=False)
            self.up = nn.Linear(LORA_RANK, layer.out_features, bias=False)
        else:
            self.down = nn.Conv2d(layer.in_channels, LORA_RANK, 3, layer.stride, 1, bias=False)
            self.up = nn.Conv2d(LORA_RANK, layer.out_channels, 1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


def adapt(net: nn.Module, how: str, is_adapted: Callable[[str, nn.Module], bool]) -> nn.Module:
    """A frozen trunk stays in evaluation mode, as it was loaded."""
    if how == "full":
        return net.train()
    net.base_model.requires_grad_(False)
    if how == "LoRA":
        for name, layer in list(net.named_modules()):
            if is_adapted(name, layer):
                net.set_submodule(name, LowRank(layer))
    return net


def resnet(how: str) -> L.LightningModule:
    from transformers import AutoModelForImageClassification

    net = AutoModelForImageClassification.from_pretrained(RESNET, num_labels=10, ignore_mismatched_sizes=True)
    net = adapt(net, how, lambda _, layer: isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3))
    return PretrainedResNet(net, partial(torch.optim.AdamW, lr={"full": 1e-4, "frozen trunk": 2e-3, "LoRA": 5e-4}[how]))


def minilm(how: str) -> L.LightningModule:
    from transformers import AutoModelForSequenceClassification

    net = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(TOPICS))
    net = adapt(net, how, lambda name, _: name.endswith((".query", ".value")))
    return TextModel(net, {"full": 1e-4, "frozen trunk": 2e-2, "LoRA": 3e-3}[how])


def language_model() -> L.LightningModule:
    from transformers import AutoModelForCausalLM

    return TextModel(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL).train(), 1e-4)


def images(count: int) -> Dataset:
    x, y = fashion_mnist()
    return TensorDataset(x[:count], y[:count])


def square_images(count: int) -> Dataset:
    x, y = fashion_mnist()
    return TensorDataset(F.avg_pool2d(x[:count].view(-1, 1, 28, 28), 2) * 3 - 1, y[:count])


class Augmented(Dataset):
    """Flips, and shifts by up to a pixel."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        x, y = self.dataset[row]
        x = x.roll((random.randint(-1, 1), random.randint(-1, 1)), (1, 2))
        return x.flip(2) if random.random() < 0.5 else x, y


@cache
def fortunes() -> list[tuple[str, int]]:
    """Quotations from Debian's ``fortunes``, each labelled with its file."""
    labelled = {}
    for label, topic in enumerate(TOPICS):
        for text in (FORTUNES / topic).read_text(errors="replace").split("\n%\n"):
            words = text.lower().split()
            if len(words) > 3:
                labelled[tuple(words[:8])] = (" ".join(text.split()), label)
    return random.Random(0).sample(list(labelled.values()), len(labelled))


def tokenized(name: str, is_language_model: bool, count: int) -> list[dict[str, Tensor]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts, topics = zip(*fortunes()[:count], strict=True)
    columns = dict(
        tokenizer(list(texts), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    )
    next_tokens = columns["input_ids"].masked_fill(columns["attention_mask"] == 0, -100)
    columns["labels"] = next_tokens if is_language_model else torch.tensor(topics)
    return [{key: column[row] for key, column in columns.items()} for row in range(len(texts))]


@dataclass(frozen=True)
class Workload:
    """``data(count)`` gives that many examples: first the test set, then ``n`` for training, then validation's."""

    name: str
    build: Callable[[], L.LightningModule]
    data: Callable[[int], Any]
    n: int
    epochs: int
    batch_size: int
    test_size: int
    is_augmented: bool = False

    def loaders(self, val_share: float) -> tuple[DataLoader, DataLoader, DataLoader, DataLoader]:
        """For training and validation, and the plain training and test sets for measuring the true gap."""
        ends = (self.test_size, self.test_size + self.n, self.test_size + self.n + round(val_share * self.n))
        rows = self.data(ends[-1])
        assert len(rows) == ends[-1]
        spans = zip((0, *ends), ends, strict=False)
        test, train, val = (torch.utils.data.Subset(rows, range(*span)) for span in spans)
        shuffled = DataLoader(Augmented(train) if self.is_augmented else train, self.batch_size, shuffle=True)
        return shuffled, *(DataLoader(part, self.batch_size) for part in (val, train, test))


ADAM = partial(torch.optim.Adam, lr=1e-3)
_SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=5e-4)
_WAYS = ("full", "frozen trunk", "LoRA")

SMALL = [
    Workload("MLP 784-128-10", lambda: ImageClassifier(mlp(784, 128, 10), ADAM), images, 40_000, 10, 128, 10_000),
    Workload("CNN", lambda: ImageClassifier(cnn(), ADAM), images, 40_000, 5, 128, 10_000),
]
REAL = [
    *(Workload(f"ResNet-18, {how}", partial(resnet, how), images, 2000, 4, 32, 3000) for how in _WAYS),
    *(
        Workload(f"MiniLM, {how}", partial(minilm, how), partial(tokenized, ENCODER, False), 2000, 3, 32, 2000)
        for how in _WAYS
    ),
    Workload("DistilGPT2", language_model, partial(tokenized, LANGUAGE_MODEL, True), 640, 3, 16, 400),
    Workload(
        "ResNet from scratch, augmented",
        lambda: ImageClassifier(resnet2d(48), _SGD, cosine=True),
        square_images,
        5000,
        20,
        64,
        10_000,
        is_augmented=True,
    ),
]


def fit(module: L.LightningModule, loaders: Sequence[DataLoader], callbacks: list[L.Callback], **settings: Any) -> None:
    """With TensorBoard, and no progress bar or checkpoints."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(callbacks=callbacks, default_root_dir=folder, **{"accelerator": "cpu", **quiet, **settings})
        trainer.fit(module, *loaders)
