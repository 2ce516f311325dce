"""What a pass through the model costs. Budgets are counted in this work, not in seconds, so that runs repeat.

The unit is one floating-point operation of a large matrix product. The other prices are round figures for a CPU.
They decide how much is measured, and enter no formula.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from rademacher_torch.data.batches import size_in_bytes
from rademacher_torch.data.examples import Examples
from rademacher_torch.runtime.copying import is_out_of_memory
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import PROBE_SIZE, graph_nodes

T = TypeVar("T")

MEMORY_BYTES = 2**28  # for the activations and stacked copies of one pass
PER_BYTE = 20.0
PER_CALL = 6e5
_FAST_BYTES = 2**24  # larger passes leave the cache and gain nothing
_LOOP_CALLS = 150  # of a training loop's own step
_LOSS_CALLS = 30


@dataclass(frozen=True)
class Cost:
    """Forward and backward operations and activation bytes for one example; operator calls and weights for a pass."""

    forward_flops: float
    backward_flops: float
    activation_bytes: float
    calls: int
    weights: int
    memory: int = MEMORY_BYTES

    def forward(self, examples: int) -> float:
        per_example = self.forward_flops + PER_BYTE * self.activation_bytes
        return examples * per_example + PER_CALL * (self.calls + _LOSS_CALLS)

    def gradient(self, examples: int) -> float:
        """One forward and one backward pass, and an update of every trainable weight."""
        arithmetic = examples * (self.backward_flops - self.forward_flops)
        return 2 * self.forward(examples) + arithmetic + 8 * PER_BYTE * self.weights

    def training_step(self, examples: int) -> float:
        return self.gradient(examples) + PER_CALL * (_LOOP_CALLS + examples / 2)

    def evaluation(self, examples: int) -> float:
        """Forward passes over many examples, in batches of ``fast_batch``."""
        return examples / self.fast_batch * self.forward(self.fast_batch)

    @property
    def largest_batch(self) -> int:
        return max(1, int(self.memory / self.activation_bytes))

    @property
    def fast_batch(self) -> int:
        return min(self.largest_batch, max(PROBE_SIZE, min(4096, int(_FAST_BYTES / self.activation_bytes))))


def measure_cost(replica: ModelReplica, examples: Examples) -> Cost:
    batch, count = next(examples[:8].counted_batches())
    weights = [p for p in replica.model.parameters() if p.requires_grad]
    stored = {p.untyped_storage().data_ptr() for p in replica.model.parameters()}
    saved: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in stored:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(record, lambda t: t):
        outputs = replica(batch)[0]
    total = sum(p.numel() for p in replica.model.parameters())
    trained = sum(p.numel() for p in weights)
    flops = counter.get_total_flops() / count or 2.0 * total  # fused recurrent kernels are not counted
    # Frozen layers save nothing for the backward pass, and still need room.
    activations = max(sum(saved.values()) / count, size_in_bytes(batch) / count, flops / 256, 4.0)
    calls = max(sum(1 for _ in graph_nodes(outputs)), sum(1 for _ in replica.model.modules()))
    return Cost(flops, 2 * flops * trained / max(total, 1), activations, calls, trained)


def within_memory(cost: Cost, attempt: Callable[[Cost], T]) -> T:
    """Runs ``attempt``, again with smaller passes each time that it runs out of memory."""
    while True:
        try:
            return attempt(cost)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or cost.largest_batch == 1:
                raise
        cost = replace(cost, memory=cost.memory // 4)
        torch.cuda.empty_cache()
