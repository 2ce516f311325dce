"""Modules whose step calls a known loss need no arguments. Each knows its own bounded loss, computed by hand."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate
from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

from rademacher_torch import LinearizedClass, ModelClass, OptimizerClass, RademacherCallback
from rademacher_torch.losses import ClippedSquaredError, Ramp
from tests.callback import projects
from tests.callback.projects import BATCH, TRAIN, VAL, Plain, fit, logged, mlp, soft_error


def masked_mean(values, counted):
    return (values * counted).flatten(1).sum(1) / counted.flatten(1).sum(1)


class Known(Plain):
    """``scored`` gives the outputs and targets, ``loss`` what training minimises, and ``losses`` the bounded loss."""

    collate = staticmethod(default_collate)

    def scored(self, batch):
        return self(batch[0]), batch[1]

    def loss(self, batch):
        return F.cross_entropy(*self.scored(batch))

    def losses(self, batch):
        return soft_error(*self.scored(batch))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=BATCH)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class Preprocessing(Known):
    @staticmethod
    def columns(n, generator):
        x, y = Plain.columns(n, generator)
        return (40 * x + 128).clamp(0, 255).byte(), y

    def scored(self, batch):
        return self(batch[0] / 40 - 3), batch[1]


class Rescaling(Known):
    def scored(self, batch):
        return 8 * self(batch[0]).tanh(), 2 - batch[1]


class Mappings(Known):
    @classmethod
    def dataset(cls, n, seed):
        return [{"id": f"{seed}-{i}", "image": x, "label": y} for i, (x, y) in enumerate(Plain.dataset(n, seed))]

    def scored(self, batch):
        return self.net(batch["image"]), batch["label"]


@dataclasses.dataclass(slots=True)
class Slots:
    x: torch.Tensor
    y: torch.Tensor


class Dataclasses(Known):
    collate = staticmethod(lambda rows: Slots(*default_collate(rows)))

    def scored(self, batch):
        return self(batch.x), batch.y


class Holder:
    def __init__(self, rows):
        self.x, self.y = default_collate(rows)
        self.source = "synthetic"


class Objects(Dataclasses):
    collate = Holder


class AveragedWeights(Known):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for averaged, weight in zip(self.average.parameters(), self.net.parameters(), strict=True):
            averaged.lerp_(weight.detach(), 0.3)
        return F.cross_entropy(self(batch[0]), batch[1])

    def scored(self, batch):
        return self.average(batch[0]), batch[1]


class LogProbabilities(Known):
    def loss(self, batch):
        return nn.NLLLoss()(self(batch[0]).log_softmax(1), batch[1])


class Probability(projects.OneLogit, Known):
    def loss(self, batch):
        return F.binary_cross_entropy(self(batch[0]).sigmoid().squeeze(), batch[1].squeeze())


class MultiLabel(projects.MultiLabel, Known):
    def loss(self, batch):
        terms = F.binary_cross_entropy_with_logits(self(batch[0]), batch[1].nan_to_num(), reduction="none")
        return terms[~batch[1].isnan()].mean()


class Segmentation(projects.Segmentation, Known):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)


class FlattenedTokens(projects.TiedTokens, Known):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())


class TimeMajorTokens(FlattenedTokens):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0].T).flatten(0, 1), batch[1].T.flatten())


class MaskedAfterwards(FlattenedTokens):
    def loss(self, batch):
        terms = F.cross_entropy(self(batch[0]).mT, batch[1].clamp_min(0), reduction="none")
        return (terms * (batch[1] >= 0)).sum() / (batch[1] >= 0).sum()


class MaskedBefore(FlattenedTokens):
    def loss(self, batch):
        known = batch[1] >= 0
        return F.cross_entropy(self(batch[0])[known], batch[1][known])


class AuxiliaryFirst(Known):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(3, 6)

    def loss(self, batch):
        logits = 2 * self(batch[0])
        return 5 * F.mse_loss(self.decoder(logits), batch[0]) + F.cross_entropy(logits, batch[1])

    def scored(self, batch):
        return 2 * self(batch[0]), batch[1]


class AuxiliaryHead(Known):
    forward = projects.L.LightningModule.forward

    def __init__(self):
        super().__init__()
        self.early = nn.Linear(6, 3)

    def loss(self, batch):
        return 0.4 * F.cross_entropy(self.early(batch[0]), batch[1]) + F.cross_entropy(*self.scored(batch))

    def scored(self, batch):
        return self.net(batch[0]), batch[1]


class Checkpointed(Known):
    def forward(self, x):
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=True)

    def build(self):
        return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


class PaddedEncoder(Known):
    """Its fast path writes zeros at padded positions, and this model averages over them."""

    @staticmethod
    def columns(n, generator):
        x = torch.randint(1, 20, (n, 9), generator=generator)
        x[torch.arange(9) >= torch.randint(4, 10, (n, 1), generator=generator)] = 0
        return x, x[:, 0] % 3

    def build(self):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 1)
        return nn.ModuleList([nn.Embedding(20, 8), encoder, nn.Linear(8, 3)])

    def forward(self, x):
        return self.net[2](self.net[1](self.net[0](x), src_key_padding_mask=x == 0).mean(1))


def packed(rows):
    sequences = [x[: 2 + y, None] for x, y in rows]
    return rnn.pack_sequence(sequences, enforce_sorted=False), torch.stack([y for _, y in rows])


class PackedSequences(Known):
    collate = staticmethod(packed)

    def build(self):
        return nn.ModuleList([nn.GRU(1, 8), nn.Linear(8, 3)])

    def forward(self, x):
        return self.net[1](self.net[0](x)[1][0])


class SequenceFirst(PackedSequences):
    collate = staticmethod(lambda rows: (default_collate(rows)[0].T[..., None], default_collate(rows)[1]))


def padded(rows):
    ids = rnn.pad_sequence([x[: 3 + int(x[0]) % 5] + 1 for x, _ in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


class CausalLanguageModel(Known):
    collate = staticmethod(padded)

    @staticmethod
    def columns(n, generator):
        return torch.randint(60, (n, 7), generator=generator), torch.zeros(n)

    def build(self):
        return GPT2LMHeadModel(GPT2Config(vocab_size=61, n_positions=8, n_embd=8, n_layer=1, n_head=1))

    def loss(self, batch):
        return self.net(**batch).loss

    def losses(self, batch):
        labels = batch["labels"][:, 1:]
        return masked_mean(soft_error(self.net(**batch).logits[:, :-1], labels), labels >= 0)


class SequenceToSequence(CausalLanguageModel):
    def build(self):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        return T5ForConditionalGeneration(T5Config(vocab_size=61, decoder_start_token_id=0, **sizes))

    def losses(self, batch):
        return masked_mean(soft_error(self.net(**batch).logits, batch["labels"]), batch["labels"] >= 0)


class Regression(projects.Regression, Known):
    def scored(self, batch):
        return self(batch[0]), 100 * batch[1][:, None]

    def loss(self, batch):
        outputs, targets = self.scored(batch)
        return F.smooth_l1_loss(targets, outputs)

    def losses(self, batch):
        """The scale is twice the deviation of the training targets."""
        targets = self.scored(default_collate(list(self.dataset(TRAIN, 1))))[1]
        scale = 2 * targets.var(0, correction=0).mean().sqrt()
        return (torch.sub(*self.scored(batch)) / scale).square().clamp_max(1).mean(1)


class Autoencoder(Regression):
    def build(self):
        return mlp(6)

    def scored(self, batch):
        return self(batch[0]), batch[0]

    def loss(self, batch):
        return F.mse_loss(*self.scored(batch))


class PixelAutoencoder(Autoencoder):
    def scored(self, batch):
        return self(batch[0]).sigmoid(), batch[0].sigmoid()

    def loss(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[0].sigmoid())


SHAPES = [
    Known, Preprocessing, Rescaling, Mappings, Dataclasses, Objects, AveragedWeights, LogProbabilities, Probability,
    MultiLabel, Segmentation, FlattenedTokens, TimeMajorTokens, MaskedAfterwards, MaskedBefore, AuxiliaryFirst,
    AuxiliaryHead, Checkpointed, PaddedEncoder, PackedSequences, SequenceFirst, CausalLanguageModel,
    SequenceToSequence, Regression, Autoencoder, PixelAutoencoder,
]  # fmt: skip


def loaders(shape):
    return [DataLoader(shape.dataset(*part), BATCH, collate_fn=shape.collate) for part in ((TRAIN, 1), (VAL, 2))]


@torch.no_grad()
def true_loss(module, loader):
    return float(torch.cat([module.eval().losses(batch) for batch in loader]).mean())


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
def test_no_arguments(shape):
    expected = projects.everything_training_touches(*fit([], shape, loaders(shape)))
    trainer, module = fit([callback := RademacherCallback()], shape, loaders(shape))
    projects.assert_identical(projects.everything_training_touches(trainer, module), expected)

    report = callback.report
    train, val = loaders(shape)
    assert report.train.loss == pytest.approx(true_loss(module, train), abs=1e-5)
    assert report.val.loss == pytest.approx(true_loss(module, val), abs=1e-5)
    assert (report.n, report.bounds["certified/holdout_loss"].n, report.overlap) == (TRAIN, VAL, 0)
    if shape is AveragedWeights:
        assert "do not depend on any weight that the optimizer trains" in report.withheld.pop("estimated/optimizer")
    else:
        assert len(report.batches["optimizer"]) == 3
    assert report.withheld == {}
    assert report.memorization.n == TRAIN


@pytest.mark.parametrize("shape", [Rescaling, MaskedAfterwards, PackedSequences, Regression], ids=lambda s: s.__name__)
def test_the_other_estimators_read_the_step_too(shape):
    classes = {"linearized": LinearizedClass, "small": lambda model, start: ModelClass(model, 1e3, start)}
    fit([callback := RademacherCallback(classes)], shape, loaders(shape), max_epochs=1)
    assert callback.report.complexities["linearized"].value > 0
    assert callback.report.withheld == {}


def test_a_squared_error_on_labels_has_an_error_rate_at_one_half():
    class Squared(projects.OneLogit, Known):
        def loss(self, batch):
            return F.mse_loss(self(batch[0]), batch[1])

    trainer, module = fit([RademacherCallback({})], Squared)
    x, y = Squared.dataset(VAL, 2).tensors
    assert logged(trainer)["error/val"] == pytest.approx(float(((module.eval()(x) > 0.5) != y).float().mean()))


def test_a_loss_of_the_users_takes_the_steps_outputs():
    trainer, module = fit([RademacherCallback({}, loss=Ramp(2.0))], Rescaling)
    expected = Ramp(2.0)(*module.eval().scored(Plain.dataset(VAL, 2).tensors)).mean()
    assert logged(trainer)["risk/val"] == pytest.approx(expected.item(), abs=1e-5)


def test_every_validation_loader_is_read_by_its_own_branch():
    class Two(Known):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            F.cross_entropy(self(batch[0]) * (1 + 4 * dataloader_idx), batch[1], ignore_index=dataloader_idx - 1)

    train, val = loaders(Two)
    trainer, module = fit([RademacherCallback({})], Two, (train, [val, val]))
    x, y = val.dataset.tensors
    logits = module.eval()(x).detach()
    assert logged(trainer)["risk/val"] == pytest.approx(float(soft_error(logits, y).mean()), abs=1e-5)
    second = soft_error(5 * logits, y)[y != 0].mean()
    assert logged(trainer)["risk/val_dataloader_idx_1"] == pytest.approx(float(second), abs=1e-5)


def test_losses_of_equal_standing_are_refused():
    class Twins(AuxiliaryHead):
        def loss(self, batch):
            return F.cross_entropy(self.early(batch[0]), batch[1]) + F.cross_entropy(*self.scored(batch))

    with pytest.raises(ValueError, match=r"several losses.*No adapter can be offered"):
        fit([RademacherCallback()], Twins)


def test_two_slices_of_one_output_are_of_equal_standing():
    class StartAndEnd(Known):
        def build(self):
            return mlp(6)

        def loss(self, batch):
            start, end = self(batch[0]).chunk(2, 1)
            return F.cross_entropy(start, batch[1]) + F.cross_entropy(end, 2 - batch[1])

    with pytest.raises(ValueError, match="several losses"):
        fit([RademacherCallback()], StartAndEnd)


def test_the_task_says_which_of_several_losses_was_read():
    callback = RademacherCallback({})
    fit([callback], AuxiliaryHead)
    assert "loss 2 of the step's 2" in callback.report.task


@pytest.mark.parametrize(
    "on_sure_rows",
    [
        lambda logits, y, is_sure: F.cross_entropy(logits[is_sure], y[is_sure]),
        lambda logits, y, is_sure: F.cross_entropy(logits, y.masked_fill(~is_sure, -100)),
        lambda logits, y, is_sure: (F.cross_entropy(logits, y, reduction="none") * is_sure.float()).mean(),
    ],
)
def test_a_model_may_not_choose_the_rows_on_which_it_is_scored(on_sure_rows):
    class Choosy(Known):
        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            on_sure_rows(logits, batch[1], logits.softmax(1).amax(1) > 0.4)

    class AndRescaling(Known):
        def validation_step(self, batch, batch_idx):
            logits = self(batch[0] / 2)
            on_sure_rows(logits, batch[1], logits.softmax(1).amax(1) > 0.4)

    trainer, module = fit([RademacherCallback({})], Choosy)
    assert logged(trainer)["risk/val"] == pytest.approx(true_loss(module, loaders(Known)[1]), abs=1e-5)
    with pytest.raises(ValueError, match=r"leaves out examples by what the model predicts.*pass it as predict"):
        fit([RademacherCallback()], AndRescaling)


def test_a_step_that_needs_its_start_hook_is_read_when_validation_begins():
    class Late(Known):
        forward = projects.L.LightningModule.forward

        def on_validation_start(self):
            self.temperature = 3.0

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def scored(self, batch):
            return self.net(batch[0]) * self.temperature, batch[1]

    trainer, module = fit([RademacherCallback({"optimizer": OptimizerClass})], Late, num_sanity_val_steps=0)
    expected = [true_loss(module, loader) for loader in loaders(Late)]
    assert [logged(trainer)[tag] for tag in ("risk/train", "risk/val")] == pytest.approx(expected, abs=1e-5)


def test_regression_without_training_targets_asks_for_a_scale():
    with pytest.raises(ValueError, match="ClippedSquaredError"):
        projects.make_trainer([RademacherCallback()]).validate(Regression(), loaders(Regression)[1], verbose=False)
    trainer = projects.make_trainer([RademacherCallback(loss=ClippedSquaredError(1e-9))])
    assert trainer.validate(Regression(), loaders(Regression)[1], verbose=False)[0]["risk/val"] == 1
