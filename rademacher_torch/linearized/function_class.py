"""The linearized class on one sample."""

import torch
from torch import Tensor, nn

from rademacher_torch.classes.protocol import Restriction, Sample
from rademacher_torch.linearized.gradients import check_differentiable, exact_supremum, placed_start
from rademacher_torch.runtime.cost import measure_cost
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_task
from rademacher_torch.runtime.weights import Weights, match_start


class LinearizedClass:
    """``{l + <grad l, D> : |D_j| <= |theta_j - start_j|}``: every weight may move as far again as training moved it.

    The supremum is exact, in one backward pass: ``(1/m) sum_j r_j |sum_i s_i g_ij|``. Measure it on held-out examples.
    The class depends on the training data, so it gives estimates and never a certificate. The report and the callback
    use ``linearized_complexity``, which linearizes along the whole path from the start, on all training examples.

    Args:
        model: With its trained weights.
        start: The state dict from before training.
    """

    def __init__(self, model: nn.Module, start: Weights) -> None:
        match_start(model, start)
        self.model, self.start = model, start

    def restrict(self, sample: Sample) -> Restriction:
        if not sample.supervised:
            raise ValueError("LinearizedClass linearizes the loss, so it needs targets. Pass y.")
        replica = ModelReplica(self.model, sample.predict).in_full_precision()
        loss = check_task(replica, sample.examples, sample.loss, self.model).loss
        check_differentiable(replica, loss, sample.examples)
        start = placed_start(replica, match_start(replica.model, self.start))
        chunk = measure_cost(replica, sample.examples).fast_batch

        def suprema(signs: Tensor) -> Tensor:
            values = [exact_supremum(replica, loss, start, sample.examples, row, chunk) for row in signs]
            return torch.tensor(values, dtype=torch.float64)

        return Restriction(
            suprema,
            method="linearized",
            subject="loss",
            symmetric=True,
            draws=16,
            enumerate_up_to=4,
        )
