"""What a framework knows about a run, and a plain loop does not say."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from rademacher_torch.data.batches import Batch
from rademacher_torch.data.examples import Examples
from rademacher_torch.runtime.cost import MEMORY_BYTES, Cost, measure_cost
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.inspection import Reading, inspect_batch
from rademacher_torch.runtime.interception import Step
from rademacher_torch.runtime.random_state import derive_seed, isolated
from rademacher_torch.runtime.replica import FULL_PRECISION, ModelReplica, Precision
from rademacher_torch.runtime.weights import trainable
from rademacher_torch.settings import Settings

Stage = Literal["validation", "test"]

_LEAST_DEVICE_MEMORY = 2**24  # training may have filled it, so a pass takes little more than the user's own batch


@dataclass
class Host:
    """The defaults are those of a plain loop.

    Attributes:
        precision: The context in which the steps run, such as autocast.
        default_type: The context in which tensors are created, where that is not the usual one.
        device: Where to run replicas, if not where the model is.
        step: The user's step for a stage and a loader's number.
        transfer: Makes a function that does to ``train_data`` what is done to the loaders' batches.
        schedulers: Those that the framework steps. Others are looked for.
    """

    ranks: DistributedContext = SINGLE_PROCESS
    precision: Precision = FULL_PRECISION
    default_type: Precision = FULL_PRECISION
    device: torch.device | None = None
    step: Callable[[Stage, int], Step | None] = lambda stage, number: None
    transfer: Callable[[], Callable[[Batch], Batch]] = lambda: lambda batch: batch
    schedulers: Sequence[Any] = ()


class Replicator:
    """Makes replicas of one model, and remembers how each loader's batches are read and what a pass costs."""

    def __init__(self, model: nn.Module, settings: Settings, host: Host) -> None:
        self.model = model
        self.settings = settings
        self.host = host
        self.readings: dict[tuple[Stage, int], Reading] = {}
        self._costs: dict[tuple[Any, ...], Cost] = {}

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Everything that runs a replica, or keeps a tensor, does so in here."""
        with isolated(derive_seed(self.settings.seed)), self.host.default_type():
            try:
                yield
            except StopIteration as error:  # a training loop would take it for the end of the data
                raise RuntimeError("A dataset or adapter raised StopIteration.") from error

    def replica(self) -> ModelReplica:
        replica = ModelReplica(self.model, self.settings.predict, self.host.precision, shares_frozen=True)
        if self.host.device is not None and replica.device != self.host.device:
            replica.to(self.host.device)
        return replica

    def inspect(self, replica: ModelReplica, batch: Batch, expected: int | None, stage: Stage, number: int) -> Reading:
        step = self.host.step(stage, number)
        return inspect_batch(replica, self.model, batch, expected, step, self.settings.predict, self.settings.loss)

    def cost(self, replica: ModelReplica, examples: Examples) -> Cost:
        key = (id(replica.predict), examples.batch_size, *trainable(replica.model))
        if key not in self._costs:
            least_memory = MEMORY_BYTES if replica.device.type == "cpu" else _LEAST_DEVICE_MEMORY
            self._costs[key] = measure_cost(replica, examples, least_memory)
        return self._costs[key]
