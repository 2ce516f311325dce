"""Run by test_distributed.py in a process of its own: trains on two ranks, and writes what each logged."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, random_split

from rademacher_torch import LinearClass, Monitor, OptimizerClass, RademacherCallback, RademacherComplexity
from tests.callback import projects
from tests.callback.projects import BATCH, Plain

TRAIN_SET, VAL_SET = Plain.dataset(101, 1), Plain.dataset(41, 2)  # odd, so that the shards are padded
QUICK = {"optimizer": OptimizerClass}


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
    if torch.distributed.get_rank() == 1 and model.trainer.global_step > 0:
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


class Shallow(WithoutBuffers):
    def build(self):
        return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))


def split_by_rank():
    """As an unseeded ``random_split`` does."""
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    return random_split(TRAIN_SET, [70, 31], generator=generator)


def in_a_plain_loop():
    projects.L.seed_everything(0, verbose=False)
    module = Shallow()
    wrapped = torch.nn.parallel.DistributedDataParallel(module)
    optimizer = module.configure_optimizers()
    monitor = Monitor(wrapped, optimizer, checks=2, classes=QUICK)
    sampler = DistributedSampler(TRAIN_SET)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in monitor.watch(DataLoader(TRAIN_SET, BATCH, sampler=sampler)):
            optimizer.zero_grad()
            projects.soft_error(wrapped(x), y).mean().backward()
            optimizer.step()
        report = monitor.check(DataLoader(VAL_SET, BATCH, sampler=DistributedSampler(VAL_SET, shuffle=False)))
    Path(f"loop-{torch.distributed.get_rank()}.json").write_text(json.dumps({"logged": report.scalars()}))


def run(name, callbacks, val=VAL_SET, shape=Unsynchronised, train=TRAIN_SET):
    data = DataLoader(train, BATCH, shuffle=True), DataLoader(val, BATCH)
    projects.fit([*callbacks, Writer(name)], shape, data, strategy=sys.argv[1], devices=2)


if __name__ == "__main__":
    run("with", [RademacherCallback()])
    if sys.argv[1] == "ddp":
        run("without", [])
        run("idle", [RademacherCallback()], OnlyOnRankZero(), WithoutBuffers)
        run("fault", [RademacherCallback(predict=fails_on_rank_one)])
        run("shallow", [RademacherCallback(QUICK)], shape=Shallow)
        in_a_plain_loop()
        train, val = split_by_rank()
        run("split", [RademacherCallback({})], val, train=train)
        torch.distributed.barrier()
        os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
