"""Run by test_distributed.py in a process of its own: trains on two ranks, and writes what each logged."""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

from rademacher_torch import LinearClass, RademacherCallback, RademacherComplexity
from tests.callback import projects
from tests.callback.projects import BATCH, Plain

TRAIN_SET, VAL_SET = Plain.dataset(101, 1), Plain.dataset(41, 2)  # odd, so that the shards are padded


class OnlyOnRankZero(IterableDataset):
    def __iter__(self):
        return iter([] if torch.distributed.get_rank() else list(VAL_SET))


class Unsynchronised(Plain):
    def validation_step(self, batch, batch_idx):
        self.losses(batch)


class WithoutBuffers(Unsynchronised):
    """DDP itself waits for an idle rank if it has buffers to broadcast."""

    def build(self):
        return torch.nn.Linear(6, 3)


def fails_on_rank_one(model, batch):
    if torch.distributed.get_rank() == 1 and len(batch[0]) > 32:
        raise RuntimeError("only here")
    return model(batch[0]), batch[1]


class Writer(projects.L.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, module):
        rank = trainer.global_rank
        metric, idle = RademacherComplexity(LinearClass(1.0), draws=1), RademacherComplexity(LinearClass(1.0))
        own = float(metric(TRAIN_SET.tensors[0]))
        if rank == 0:
            idle.update(torch.eye(4))
        result = {"own": own, "pooled": float(metric.compute()), "examples": metric.estimate().examples}
        result |= {"idle": float(idle.compute()), "logged": projects.logged(trainer)}
        Path(f"{self.name}-{rank}.json").write_text(json.dumps(result))
        torch.save(projects.everything_training_touches(trainer, module), f"{self.name}-{rank}.pt")


def run(name, callbacks, val=VAL_SET, shape=Unsynchronised):
    data = DataLoader(TRAIN_SET, BATCH, shuffle=True), DataLoader(val, BATCH)
    projects.fit([*callbacks, Writer(name)], shape, data, strategy=sys.argv[1], devices=2)


if __name__ == "__main__":
    run("with", [RademacherCallback()])
    if sys.argv[1] == "ddp":
        run("without", [])
        run("idle", [RademacherCallback()], OnlyOnRankZero(), WithoutBuffers)
        run("fault", [RademacherCallback(predict=fails_on_rank_one)])
