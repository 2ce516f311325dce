"""Gradients of signed sums of losses, and the path from the start to the current weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rademacher_torch.access.examples import Examples
from rademacher_torch.access.reader import Reader
from rademacher_torch.access.weights import Weights, named_tensors, trainable
from rademacher_torch.losses import Loss, ZeroOne, per_example


def check_differentiable(reader: Reader, loss: Loss, examples: Examples) -> None:
    values = per_example(loss, *reader(next(examples[:2].batches())))
    if isinstance(loss, ZeroOne) or (trainable(reader.model) and not values.requires_grad):
        raise ValueError(
            "The linearized class needs the gradient of the loss, and this loss (or the model's output) has none. "
            "Use SoftError(), or follow the fitted class alone: classes={'fitted': ModelClass.around}."
        )


def signed_gradient(reader: Reader, loss: Loss, examples: Examples, signs: Tensor, chunk: int) -> dict[str, Tensor]:
    """The gradient of ``sum_i s_i l_i`` by each trainable weight that the loss depends on."""
    weights = trainable(reader.model)
    reader.model.zero_grad()
    done = 0
    for batch, count in examples.counted_batches(chunk) if weights else ():
        values = per_example(loss, *reader(batch))
        values.backward(signs[done : done + count].to(values))
        done += count
    return {name: p.grad for name, p in weights.items() if p.grad is not None}


def distance_moved(weight: Tensor, start: Tensor) -> Tensor:
    return (weight.detach() - start.to(weight)).abs_()


class Path:
    """Puts a private model anywhere on the line from its start to its weights. Buffers move along."""

    def __init__(self, reader: Reader, start: Weights) -> None:
        tensors = {
            name: t for name, t in named_tensors(reader.model).items() if name in start and t.is_floating_point()
        }
        self._moved = [
            (t, start[name], t.detach().clone()) for name, t in tensors.items() if not t.equal(start[name].to(t))
        ]

    @torch.no_grad()
    def go(self, share: float) -> None:
        for tensor, start, end in self._moved:
            tensor.copy_(end if share == 1 else start.to(end).lerp(end, share))


@contextmanager
def path_of(reader: Reader, start: Weights) -> Iterator[Path]:
    path = Path(reader, start)
    try:
        yield path
    finally:
        path.go(1)
        reader.model.zero_grad()
