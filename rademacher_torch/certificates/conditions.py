"""The conditions that both certificates put on the data, the outputs and the start."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, describe
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.reading import Data, read_examples
from rademacher_torch.runtime.adapters import adapter_help
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.random_state import seeded
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.validators import check_finite, check_logits, probe
from rademacher_torch.runtime.weights import Weights, listed, match_start, named_tensors
from rademacher_torch.targets import find_class_dim

INDEPENDENT_START = "The start was chosen without these examples."
COMPLETE_STATE = "The architecture was chosen without these examples, and training changed only its state dict."


def read_sample(data: Data, *, cache: bool = False) -> Examples:
    """The examples in a random order, provided that they are a plain sample."""
    examples = read_examples(data, shuffle=seeded(0), cache=cache)
    if examples.violations:
        raise ValueError(
            f"No certificate. {' '.join(examples.violations)} "
            "Pass a loader that yields each example once, or its dataset."
        )
    return examples


def check_classifier(replica: ModelReplica, examples: Examples, live: nn.Module) -> int | None:
    """Runs the first-batch checks, and returns the dimension of the outputs that runs over classes."""
    outputs, targets = probe(replica, examples, live)
    if not isinstance(targets, Tensor):
        adapter = adapter_help(next(examples.batches()))
        raise ValueError(f"An error rate needs labels as a tensor, and got {describe(targets)}. {adapter}")
    class_dim = find_class_dim(outputs, targets)
    check_logits(outputs, class_dim, "Remove the last sigmoid or softmax")
    return class_dim


def run_batch(replica: ModelReplica, batch: Batch, count: int) -> tuple[Tensor, Any]:
    """Outputs with their batch dimension, which a model that squeezes loses on a last batch of one, and targets."""
    outputs, targets = replica(batch)
    if isinstance(targets, Tensor):
        targets = torch.atleast_1d(targets.to(outputs.device))
    return (outputs[None] if count == 1 and outputs.shape[:1] != (1,) else outputs), targets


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
            "holdout_bound, or certify without start."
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
