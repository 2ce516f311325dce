"""What a pass through the model costs. Budgets are counted in this work, not in seconds, so that runs repeat.

The unit is one floating-point operation of a large matrix product. The other prices are round figures for a CPU.
They decide how much is measured, and enter no formula.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from rademacher_torch.data.batches import RowsOf, size_in_bytes
from rademacher_torch.data.examples import Examples
from rademacher_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import first_batch, graph_nodes

T = TypeVar("T")

MEMORY_BYTES = 2**28  # for the activations and stacked copies of one pass
PER_BYTE = 20.0
PER_CALL = 6e5
_FAST_BYTES = 2**24  # larger passes leave the cache and gain nothing
_LOOP_CALLS = 150  # of a training loop's own step
_LOSS_CALLS = 30
_REPLICA_STEP_CALLS = 60
_SMALLEST_FAST_BATCH = 32
_LARGEST_FAST_BATCH = 4096
_BYTES_PER_WEIGHT_UPDATE = 8
_FLOPS_PER_ACTIVATION_BYTE = 256
_SHRINKING = 4
_PASSES_OVER_WATCHED_BYTES = 4


@dataclass(frozen=True)
class Cost:
    """Forward and backward operations and activation bytes for one example; operator calls and weights for a pass."""

    forward_flops: float
    backward_flops: float
    activation_bytes: float
    calls: int
    weights: int
    memory: int = MEMORY_BYTES
    least_batch: int = _SMALLEST_FAST_BATCH
    input_bytes: float = 0.0
    passes_per_example: float = 0.0  # where batches cannot be joined

    def forward(self, examples: int) -> float:
        per_example = self.forward_flops + PER_BYTE * self.activation_bytes
        return examples * per_example + (1 + examples * self.passes_per_example) * PER_CALL * (self.calls + _LOSS_CALLS)

    def gradient(self, examples: int) -> float:
        """One forward and one backward pass, and an update of every trainable weight."""
        arithmetic = examples * (self.backward_flops - self.forward_flops)
        return 2 * self.forward(examples) + arithmetic + _BYTES_PER_WEIGHT_UPDATE * PER_BYTE * self.weights

    def training_step(self, examples: int) -> float:
        return self.gradient(examples) + PER_CALL * (_LOOP_CALLS + examples / 2)

    def replica_step(self, examples: int) -> float:
        """A step of the optimizer fit, which has no loader and no framework around it."""
        return self.gradient(examples) + PER_CALL * _REPLICA_STEP_CALLS

    def validation_step(self, examples: int) -> float:
        return self.forward(examples) + PER_CALL * (_LOOP_CALLS + examples / 2)

    def watching(self, examples: int) -> float:
        """Copying and fingerprinting examples as they pass."""
        return examples * _PASSES_OVER_WATCHED_BYTES * PER_BYTE * self.input_bytes

    def evaluation(self, examples: int) -> float:
        """Forward passes over many examples, in batches of ``fast_batch``."""
        return examples / self.fast_batch * self.forward(self.fast_batch)

    @property
    def largest_batch(self) -> int:
        return max(1, int(self.memory / self.activation_bytes))

    @property
    def fast_batch(self) -> int:
        in_cache = min(_LARGEST_FAST_BATCH, int(_FAST_BYTES / self.activation_bytes))
        return min(self.largest_batch, max(self.least_batch, in_cache))


NO_COST = Cost(0.0, 0.0, 1.0, 0, 0)


def measure_cost(replica: ModelReplica, examples: Examples, least_memory: int = MEMORY_BYTES) -> Cost:
    """A pass may take as many examples as the user's own batches, until it runs out of memory."""
    batch, count = first_batch(examples)
    is_whole = isinstance(batch, RowsOf)
    if is_whole:
        batch = batch.batch
        count = examples.batch_size
    weights = [p for p in replica.model.parameters() if p.requires_grad]
    stored = {p.untyped_storage().data_ptr() for p in replica.model.parameters()}
    saved: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in stored:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()  # the tensor itself would keep its own graph alive for good

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(record, lambda t: t):
        outputs = replica(batch)[0]
    total = sum(p.numel() for p in replica.model.parameters())
    trained = sum(p.numel() for p in weights)
    flops = counter.get_total_flops() / count or 2.0 * total  # fused recurrent kernels are not counted
    # Frozen layers save nothing for the backward pass, and still need room.
    activations = max(
        sum(saved.values()) / count, size_in_bytes(batch) / count, flops / _FLOPS_PER_ACTIVATION_BYTE, 4.0
    )
    calls = max(sum(1 for _ in graph_nodes(outputs)), sum(1 for _ in replica.model.modules()))
    memory = max(least_memory, math.ceil(activations * examples.batch_size) + 1)
    least_batch = max(_SMALLEST_FAST_BATCH, examples.batch_size)
    backward_flops = 2 * flops * trained / max(total, 1)
    return Cost(
        forward_flops=flops,
        backward_flops=backward_flops,
        activation_bytes=activations,
        calls=calls,
        weights=trained,
        memory=memory,
        least_batch=least_batch,
        input_bytes=size_in_bytes(batch) / count,
        passes_per_example=1 / count if is_whole else 0.0,
    )


def within_memory(cost: Cost, attempt: Callable[[Cost], T], ranks: DistributedContext = SINGLE_PROCESS) -> T:
    """Runs ``attempt``, again with smaller passes each time that it runs out of memory on any of the ``ranks``."""
    while True:
        try:
            with ranks.propagate_errors():
                return attempt(cost)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or cost.largest_batch == 1:
                raise
        cost = replace(cost, memory=int(cost.fast_batch * cost.activation_bytes / _SHRINKING))
        torch.cuda.empty_cache()
