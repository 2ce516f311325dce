"""Gradients of signed sums of losses, and the path from the start to the current weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rademacher_torch.data.examples import Examples
from rademacher_torch.losses import Loss, ZeroOne, per_example
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import Weights, named_tensors, trainable


def check_differentiable(replica: ModelReplica, loss: Loss, examples: Examples) -> None:
    values = per_example(loss, *replica(next(examples[:2].batches())))
    if isinstance(loss, ZeroOne) or (trainable(replica.model) and not values.requires_grad):
        raise ValueError(
            "The linearized class needs the gradient of the loss, and this loss (or the model's output) has none. "
            "Use SoftError(), or follow the fitted class alone: classes={'fitted': ModelClass.around}."
        )


def signed_gradient(
    replica: ModelReplica,
    loss: Loss,
    examples: Examples,
    signs: Tensor,
    chunk: int,
    *,
    watch: Callable[[Tensor], None] | None = None,
    accumulate: bool = False,
) -> dict[str, Tensor]:
    """The gradient of ``sum_i s_i l_i`` by each trainable weight that the loss depends on.

    ``watch`` is shown the gradient by the outputs. With ``accumulate`` the result includes that of the last call.
    """
    weights = trainable(replica.model)
    if not weights:
        return {}
    if not accumulate:
        replica.model.zero_grad()
    signs = signs.to(replica.device, replica.dtype)
    done = 0
    for batch, count in examples.counted_batches(chunk):
        outputs, targets = replica(batch)
        if watch is not None:
            outputs.register_hook(watch)
        values = per_example(loss, outputs, targets)
        # Reentrant checkpointing refuses torch.autograd.grad.
        values.backward(signs[done : done + count].to(values))
        done += count
    for weight in weights.values():
        if weight.grad is not None and weight.grad.is_sparse:  # from F.embedding(..., sparse=True)
            weight.grad = weight.grad.to_dense()
    return {name: p.grad for name, p in weights.items() if p.grad is not None}


def exact_supremum(
    replica: ModelReplica, loss: Loss, start: Weights, examples: Examples, signs: Tensor, chunk: int
) -> float:
    """``(1/m) sum_j |theta_j - start_j| |sum_i s_i g_ij|`` at the current weights."""
    weights = trainable(replica.model)
    parts = []
    for name, gradient in signed_gradient(replica, loss, examples, signs, chunk).items():
        parts.append(movement(weights[name], start[name]).mul_(as_matrix(gradient)).abs_().sum())
    return float(on_host(parts).sum()) / len(examples)


def on_host(numbers: list[Tensor]) -> Tensor:
    """Scalars of one device as a float64 vector on the host, in one transfer."""
    if not numbers:
        return torch.zeros(0, dtype=torch.float64)
    return torch.stack(numbers).cpu().double()


def as_matrix(tensor: Tensor) -> Tensor:
    """Real numbers, with a row for each output unit or token. A vector is one column."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    rows = len(tensor) if tensor.dim() else 1
    return tensor.reshape(rows, -1)


def movement(weight: Tensor, start: Tensor) -> Tensor:
    return as_matrix(weight.detach() - start.to(weight))


def placed_start(replica: ModelReplica, start: Weights) -> dict[str, Tensor]:
    """The start of the tensors that are trainable or have moved, on their device, so that it is sent there once."""
    placed = {}
    for name, tensor in named_tensors(replica.model).items():
        if name in start and (tensor.is_floating_point() or tensor.is_complex()):
            value = start[name].to(tensor)
            if tensor.requires_grad or not tensor.equal(value):
                placed[name] = value
    return placed


class Path:
    """Puts a private model anywhere on the line from its start to its weights. Buffers move along.

    A tensor that equals its start is never written to: a frozen one may share its memory with the user's model.
    """

    def __init__(self, replica: ModelReplica, start: Weights) -> None:
        tensors = named_tensors(replica.model)
        self._moved = []
        for name, first in placed_start(replica, start).items():
            tensor = tensors[name]
            if not tensor.equal(first):
                self._moved.append((tensor, first, tensor.detach().clone()))

    @torch.no_grad()
    def go(self, share: float) -> None:
        for tensor, start, end in self._moved:
            if share == 1:
                tensor.copy_(end)
            else:
                torch.lerp(start, end, share, out=tensor)


@contextmanager
def path_of(replica: ModelReplica, start: Weights) -> Iterator[Path]:
    path = Path(replica, start)
    try:
        yield path
    finally:
        path.go(1)
        replica.model.zero_grad()
