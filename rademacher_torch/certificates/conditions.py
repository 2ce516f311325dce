"""The conditions that both certificates put on the data, the outputs and the start."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, describe
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.fingerprints import Fingerprints, padding_ids
from rademacher_torch.data.freshness import first_occurrences, row_fingerprints
from rademacher_torch.data.reading import Data, read_examples
from rademacher_torch.data.record import Flags
from rademacher_torch.data.training import BLIND
from rademacher_torch.results import RECUR_BY_NATURE
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.advice import advice
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_finite, check_logits, find_inputs, first_batch, probe
from rademacher_torch.runtime.weights import Weights, listed, match_start, named_tensors
from rademacher_torch.targets import find_class_dim

INDEPENDENT_START = "The start was chosen without these examples."
NO_LABELS = "Every label is -100, which marks an example without one. Pass examples with labels."
COMPLETE_STATE = "The architecture was chosen without these examples, and training changed only its tensors."


@dataclass(frozen=True)
class Options:
    """``seen`` are examples on which the start was trained, and ``seen_inputs`` the fingerprints of any others."""

    predict: Predict | None
    rows_recur: bool
    seen: Data = None
    seen_inputs: tuple[Fingerprints, ...] = ()


@dataclass(frozen=True)
class CheckedSample:
    """The examples in a random order, and what the first-batch checks found.

    Attributes:
        class_dim: The dimension of the outputs that runs over classes.
        is_first: For each row, that no earlier one is the same. A bound must hold with and without the others.
        is_seen: For each row, that the start was trained on it.
    """

    examples: Examples
    class_dim: int | None
    is_first: Flags
    is_seen: Flags
    assumptions: tuple[str, ...]

    @classmethod
    def read(cls, replica: ModelReplica, live: nn.Module, data: Data, options: Options, cache: bool) -> "CheckedSample":
        examples = read_examples(data, shuffle=seeded(0), cache=cache)
        if examples.violations:
            raise ValueError(
                f"No certificate. {' '.join(examples.violations)} Pass a loader that yields each example once, or its "
                "dataset."
            )
        outputs, targets = probe(replica, examples, live)
        batch, count = first_batch(examples)
        if not isinstance(targets, Tensor):
            found = f"An error rate needs labels as a tensor, and got {describe(targets)}."
            raise ValueError(f"{found} {advice(replica, batch, count)}")
        class_dim = find_class_dim(outputs, targets)
        check_logits(replica, batch, outputs, "Remove the last sigmoid or softmax")

        is_first = np.ones(len(examples), bool)
        if options.rows_recur:
            return cls(examples, class_dim, is_first, ~is_first, (RECUR_BY_NATURE,))
        fingerprints_of = partial(
            row_fingerprints, inputs=find_inputs(replica, batch, outputs), padding=padding_ids(replica.model)
        )
        rows = fingerprints_of(examples)
        seen = np.empty(0, np.uint64) if options.seen is None else fingerprints_of(read_examples(options.seen))
        if rows is None or seen is None:
            return cls(examples, class_dim, is_first, ~is_first, (BLIND,))
        return cls(
            examples,
            class_dim,
            first_occurrences(rows),
            np.isin(rows, np.concatenate([seen, *options.seen_inputs])),
            (),
        )


def run_batch(replica: ModelReplica, batch: Batch, count: int) -> tuple[Tensor, Any]:
    """Outputs with their batch dimension, which a model that squeezes loses on a last batch of one, and targets."""
    outputs, targets = replica(batch)
    if isinstance(targets, Tensor):
        targets = torch.atleast_1d(targets.to(outputs.device))
    if count == 1 and outputs.shape[:1] != (1,):
        outputs = outputs[None]
    return outputs, targets


def check_data_if_not_finite(outputs: Tensor, batch: Batch) -> None:
    """Bad data is refused. A model's own overflow only counts as an error."""
    if not outputs.isfinite().all():
        check_finite(batch)


def checked_start(model: nn.Module, start: Weights, start_independent: bool) -> tuple[dict[str, Tensor], set[str]]:
    """The start under the model's own names, and the names of the tensors that have left it."""
    matched = match_start(model, start)
    if start_independent is not True:
        raise ValueError(
            "No certificate: a start that was trained on these examples would make any model look simple. If it is a "
            "random initialisation or was trained on other data, pass start_independent=True. Otherwise use "
            "holdout_bound or train_and_certify, or certify without start."
        )
    model = unwrap(model)
    tensors = named_tensors(model)
    if missing := [name for name in tensors if name not in matched]:
        raise ValueError(
            f"start has no {listed(missing)}, so a change there would go unseen. "
            "Pass the whole state dict, with frozen weights and buffers, copied before training."
        )
    changed = {name for name, tensor in tensors.items() if not torch.equal(tensor, matched[name].to(tensor))}
    if drifted := changed & frozen_names(model):
        raise ValueError(
            f"No certificate: frozen tensors differ from the start ({listed(drifted)}), so they depend on the "
            "examples. BatchNorm updates its statistics in training mode even with requires_grad=False. Train again "
            "with the frozen part in eval() mode, or use holdout_bound."
        )
    return matched, changed


def frozen_names(model: nn.Module) -> set[str]:
    """Frozen parameters and the buffers beside them. A model frozen as a whole, after training, has none."""
    if not any(weight.requires_grad for weight in model.parameters()):
        return set()
    names = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    for prefix, module in model.named_modules():
        flags = [weight.requires_grad for weight in module.parameters()]
        if flags and not any(flags):
            names.update(name for name, _ in module.named_buffers(prefix))
    return names


@torch.no_grad()
def overwrite(tensors: Mapping[str, Tensor], values: Weights) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(values[name])
