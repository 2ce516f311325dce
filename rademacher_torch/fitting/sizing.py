"""How many examples and draws one step of the search takes, and what it costs."""

import math
from dataclasses import dataclass

from torch import Tensor

from rademacher_torch.runtime.cost import PER_BYTE, PER_CALL, Cost
from rademacher_torch.runtime.weights import Weights

_SMALLEST_MINIBATCH = 128
_USUAL_MINIBATCH = 512
_LARGEST_MINIBATCH = 4096
_MOST_MINIBATCHES = 12  # unless they would be too large
_FEWEST_MINIBATCHES = 3  # unless they would be too small
_DOMINANCE = 8  # a step's passes should cost this many times its fixed costs
_LEAST_DOMINANCE = 2
_LARGEST_STACK = 256

_STATE_BYTES_PER_WEIGHT = 32  # for each draw: eight copies in float32
_TRAFFIC_BYTES_PER_WEIGHT = 20  # read and written by one update
_UPDATE_FLOPS_PER_RANK = 12  # for each weight of a matrix, to whiten and orthogonalise its step
_LARGEST_CHARGED_RANK = 128
_CALLS_PER_TENSOR = 12
_SURROGATE_CALLS = 40


@dataclass(frozen=True)
class StepSize:
    """
    Attributes:
        examples: In one minibatch.
        stack: How many draws are fitted together.
        overhead: The work of a step that does not grow with the draws.
        work_per_draw: The rest of it.
        evaluation: The work of taking one draw's values on the whole sample.
    """

    examples: int
    stack: int
    overhead: float
    work_per_draw: float
    evaluation: float

    def work(self, draws: int) -> float:
        return self.overhead + draws * self.work_per_draw


def size_steps(cost: Cost, weights: Weights, sample_size: int, pass_size: int) -> StepSize:
    """``cost`` is that of a pass as the steps run it, on at most ``pass_size`` examples."""
    per_example = cost.gradient(1) - cost.gradient(0)
    if pass_size < cost.fast_batch:  # passes that are too small to hide their calls
        per_example += cost.gradient(0) / pass_size
    update = sum(_update_flops(weight) for weight in weights.values())
    overhead = PER_CALL * (2 * cost.calls + _CALLS_PER_TENSOR * len(weights) + _SURROGATE_CALLS)

    examples = _minibatch_size(sample_size, break_even=(update + overhead) / per_example)
    work_per_draw = examples * per_example + update + _TRAFFIC_BYTES_PER_WEIGHT * PER_BYTE * cost.weights
    bytes_per_draw = examples * cost.activation_bytes + _STATE_BYTES_PER_WEIGHT * cost.weights
    # Stacking draws shares the overhead, so it gains nothing once that is a small part.
    stack = min(cost.memory / bytes_per_draw, _DOMINANCE * overhead / work_per_draw, _LARGEST_STACK)
    evaluation = sample_size / pass_size * cost.forward(pass_size)
    return StepSize(examples, max(1, int(stack)), overhead, work_per_draw, evaluation)


def _minibatch_size(sample_size: int, break_even: float) -> int:
    """``break_even`` examples cost as much as the rest of a step."""
    # Just large enough that the update is a small part of a step.
    size = max(_DOMINANCE * break_even, sample_size / _MOST_MINIBATCHES, _USUAL_MINIBATCH)
    # But a third of the sample gives nearly as good a gradient as all of it.
    sufficient = max(sample_size / _FEWEST_MINIBATCHES, _LEAST_DOMINANCE * break_even, _SMALLEST_MINIBATCH)
    size = min(size, sufficient, _LARGEST_MINIBATCH)
    minibatches = max(1, round(sample_size / size))
    return math.ceil(sample_size / minibatches)


def _update_flops(weight: Tensor) -> int:
    if weight.dim() < 2:
        return 0
    rank = min(len(weight), weight[0].numel(), _LARGEST_CHARGED_RANK)
    return _UPDATE_FLOPS_PER_RANK * rank * weight.numel()
