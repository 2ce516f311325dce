"""Small Lightning projects of many shapes. Each knows its own loss, computed without the library."""

import random

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from rademacher_torch.losses import ClippedSquaredError, MultiLabelError, SoftError

TRAIN, VAL, BATCH = 96, 40, 16


def mlp(outputs=3, *extra):
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs), *extra
    )


def soft_error(logits, labels):
    return 1 - logits.float().softmax(-1).gather(-1, labels.clamp_min(0)[..., None])[..., 0]


class Steps:
    """An ordinary classifier. Subclasses change one thing each."""

    options = {}

    def __init__(self):
        super().__init__()
        self.net = self.build()

    def build(self):
        return mlp()

    @staticmethod
    def columns(n, generator):
        x = torch.randn(n, 6, generator=generator)
        return x, (x[:, :3] + 0.5 * torch.randn(n, 3, generator=generator)).argmax(1)

    @classmethod
    def dataset(cls, n, seed):
        return TensorDataset(*cls.columns(n, torch.Generator().manual_seed(seed)))

    def forward(self, x):
        return self.net(x)

    def losses(self, batch):
        return soft_error(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.losses(batch).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.losses(batch).mean(), batch_size=BATCH, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)


class Plain(Steps, L.LightningModule):
    pass


class LogProbabilities(Plain):
    def build(self):
        return mlp(3, nn.LogSoftmax(1))


class Probabilities(Plain):
    options = {"loss": SoftError(from_logits=False)}

    def build(self):
        return mlp(3, nn.Softmax(1))

    def losses(self, batch):
        return 1 - self(batch[0]).gather(1, batch[1][:, None])[:, 0]


class OneLogit(Plain):
    def build(self):
        return mlp(1)

    @staticmethod
    def columns(n, generator):
        x, y = Plain.columns(n, generator)
        return x, (y == 0).float()[:, None]

    def losses(self, batch):
        return (self(batch[0]).sigmoid() - batch[1]).abs()[:, 0]


class MultiLabel(Plain):
    options = {"loss": MultiLabelError()}

    @staticmethod
    def columns(n, generator):
        x = torch.randn(n, 6, generator=generator)
        y = (x[:, :3] > 0).float()
        y[::3, 1] = float("nan")
        return x, y

    def losses(self, batch):
        known = ~batch[1].isnan()
        return ((self(batch[0]).sigmoid() - batch[1].nan_to_num()).abs() * known).sum(1) / known.sum(1)


class Regression(Plain):
    options = {"loss": ClippedSquaredError(2.0)}

    def build(self):
        return mlp(1)

    @staticmethod
    def columns(n, generator):
        x = torch.randn(n, 6, generator=generator)
        return x, x[:, 0]

    def losses(self, batch):
        return ((self(batch[0])[:, 0] - batch[1]) / 2).square().clamp_max(1)


class Segmentation(Plain):
    options = {"loss": SoftError(ignore_index=255)}

    def build(self):
        return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 1))

    @staticmethod
    def columns(n, generator):
        x = torch.randn(n, 2, 4, 5, generator=generator)
        return x, (x > 0).sum(1).masked_fill(x[:, 0] > 1.5, 255)

    def losses(self, batch):
        known = batch[1] != 255
        return (soft_error(self(batch[0]).movedim(1, -1), batch[1] * known) * known).sum((1, 2)) / known.sum((1, 2))


class TiedTokens(Plain):
    def build(self):
        net = nn.Sequential(nn.Embedding(11, 8, padding_idx=0), nn.Tanh(), nn.Linear(8, 11))
        net[2].weight = net[0].weight
        return net

    @staticmethod
    def columns(n, generator):
        x = torch.randint(11, (n, 7), generator=generator)
        y = (x + 1) % 11
        y[::2, -2:] = -100
        return x, y

    def losses(self, batch):
        known = batch[1] >= 0
        return (soft_error(self(batch[0]), batch[1]) * known).sum(1) / known.sum(1)


class SparseEmbedding(Plain):
    def build(self):
        return nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 3))

    @staticmethod
    def columns(n, generator):
        x = torch.randint(50, (n, 5), generator=generator)
        return x, x[:, 0] % 3

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def reconstruct(model, batch):
    x, _ = batch
    return model(x), x


class Autoencoder(Plain):
    options = {"predict": reconstruct, "loss": ClippedSquaredError(3.0)}

    def build(self):
        return mlp(6)

    def losses(self, batch):
        return ((self(batch[0]) - batch[0]) / 3).square().clamp_max(1).mean(1)


class NoForward(Plain):
    options = {"predict": lambda model, batch: (model.net(batch[0]), batch[1])}
    forward = L.LightningModule.forward

    def losses(self, batch):
        return soft_error(self.net(batch[0]), batch[1])


class Preprocessing(Plain):
    options = {"predict": lambda model, batch: (model(3 * batch[0] + 1), batch[1])}

    def losses(self, batch):
        return soft_error(self(3 * batch[0] + 1), batch[1])


class OtherWeights(Plain):
    options = {"predict": lambda model, batch: (model.other(batch[0]), batch[1])}

    def __init__(self):
        super().__init__()
        self.other = mlp()

    def losses(self, batch):
        return soft_error(self.other(batch[0]), batch[1])


class WithIndex(Plain):
    options = {"predict": lambda model, batch: (model(batch[0]), batch[1])}

    @staticmethod
    def columns(n, generator):
        return *Plain.columns(n, generator), torch.arange(n)


class HuggingFaceStyle(Plain):
    @classmethod
    def dataset(cls, n, seed):
        return [{"features": x, "labels": y} for x, y in Plain.dataset(n, seed)]

    def forward(self, features, labels=None):
        return {"logits": self.net(features)}

    def losses(self, batch):
        return soft_error(self(**batch)["logits"], batch["labels"])


class Strings(Plain):
    @classmethod
    def dataset(cls, n, seed):
        return [(" ".join(f"{v:.3f}" for v in x), y) for x, y in Plain.dataset(n, seed)]

    def forward(self, texts):
        return self.net(torch.tensor([[float(word) for word in text.split()] for text in texts]))


class Lstm(Plain):
    kind = nn.LSTM

    def build(self):
        return nn.ModuleList([self.kind(2, 8, num_layers=2, dropout=0.1, batch_first=True), nn.Linear(8, 3)])

    def forward(self, x):
        return self.net[1](self.net[0](x.view(-1, 3, 2))[0][:, -1])


class Gru(Lstm):
    kind = nn.GRU


class Attention(Plain):
    def build(self):
        block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        return nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 8), block, nn.Flatten(), nn.Linear(24, 3))


class WeightNorm(Plain):
    def build(self):
        net = mlp()
        nn.utils.weight_norm(net[0])
        nn.utils.parametrizations.spectral_norm(net[4])
        return net


class PrunedInMidRun(Plain):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            prune.l1_unstructured(self.net[0], "weight", 0.3)


class Lazy(Plain):
    def build(self):
        return nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Linear(16, 3))


class CompiledChild(Plain):
    def build(self):
        return torch.compile(mlp(), backend="eager")


class Unfreezing(Plain):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)


class InPlace(Plain):
    def forward(self, x):
        return self.net(x.mul_(2))


class TransferHooks(Plain):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 1, batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, batch[1]]

    def true_losses(self, batch):
        return self.losses([(batch[0] + 1) * 2, batch[1]])


class Plateau(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


SHAPES = [
    Plain, LogProbabilities, Probabilities, OneLogit, MultiLabel, Regression, Segmentation, TiedTokens, SparseEmbedding,
    Autoencoder, NoForward, Preprocessing, OtherWeights, WithIndex, HuggingFaceStyle, Strings, Lstm, Gru, Attention,
    WeightNorm, PrunedInMidRun, Lazy, CompiledChild, Unfreezing, InPlace, TransferHooks,
]  # fmt: skip


class Stream(IterableDataset):
    """Shuffles with a generator of its own, which any extra pass would advance."""

    def __init__(self, dataset):
        self.dataset, self.random = dataset, random.Random(0)

    def __iter__(self):
        return iter(self.random.sample(list(self.dataset), len(self.dataset)))


class Augmented(Dataset):
    """Draws from all three global generators and its own. The noise is too small to change a loss."""

    def __init__(self, dataset):
        self.dataset, self.generator = dataset, np.random.default_rng(0)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        x, y = self.dataset[row]
        return x + 1e-6 * (torch.rand(()) + random.random() + np.random.rand() + self.generator.random()), y


def loaders(shape=Plain):
    train = DataLoader(shape.dataset(TRAIN, 1), BATCH, shuffle=True, generator=torch.Generator().manual_seed(3))
    return train, DataLoader(shape.dataset(VAL, 2), BATCH)


def make_trainer(callbacks=(), namespace=L, **settings):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return namespace.Trainer(callbacks=list(callbacks), **{"max_epochs": 2, "accelerator": "cpu", **quiet, **settings})


def fit(callbacks=(), shape=Plain, data=None, ckpt_path=None, **settings):
    L.seed_everything(0, verbose=False)
    module, trainer = shape(), make_trainer(callbacks, **settings)
    trainer.fit(module, *(data or loaders(shape)), ckpt_path=ckpt_path)
    return trainer, module


@torch.no_grad()
def true_loss(module, dataset):
    batch = next(iter(DataLoader(dataset, len(dataset))))
    if isinstance(batch, list) and isinstance(batch[0], torch.Tensor) and batch[0].is_floating_point():
        batch[0] = batch[0].to(module.dtype)
    return float(getattr(module.eval(), "true_losses", module.losses)(batch).mean())


def logged(trainer):
    return {tag: float(value) for tag, value in trainer.callback_metrics.items()}


class Recorder(L.Callback):
    """The logged values after every validation round."""

    def __init__(self):
        self.rounds = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.rounds.append(logged(trainer))


def everything_training_touches(trainer, module):
    optimizer = trainer.optimizers[0].state_dict()
    return {
        "state": {name: tensor.clone() for name, tensor in module.state_dict().items()},
        "gradients": [None if p.grad is None else p.grad.to_dense() for p in module.parameters()],
        "optimizer": optimizer["state"],
        "rates": [group["lr"] for group in optimizer["param_groups"]],
        "modes": [part.training for part in module.modules()],
        "random": [
            torch.get_rng_state(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate()[1],
        ],
    }


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
