"""State that training could have changed without any parameter or stored buffer showing it."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.data.batches import Batch, named_leaves
from rademacher_torch.runtime.interception import StepTrace
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import listed, plain_name

_LENGTH_BITS = 64  # announce each tensor's compressed length, so that the code stays a prefix code


def check_extra_state(model: nn.Module, start: Mapping[str, Any] | None) -> None:
    """Refuses entries of the state dict that are no tensors of the model, such as packed weights, if they changed."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    before = {plain_name(name): value for name, value in (start or {}).items()}
    changed = []
    for name, value in model.state_dict().items():
        if name in tensors:
            continue
        if plain_name(name) in before:
            is_fixed = _are_equal(value, before[plain_name(name)])
        else:
            is_fixed = not any(isinstance(leaf, Tensor) for leaf in named_leaves(value).values())
        if not is_fixed:
            changed.append(name)
    if changed:
        raise ValueError(
            f"No certificate: {listed(changed)} is state outside the parameters and buffers, and is not the same in "
            "start, so it could hold anything about the examples. Certify the model before it is quantised, keep "
            "trained values in parameters, or use holdout_bound."
        )


def unverified_tensors(replica: ModelReplica, batch: Batch, start: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """The tensors that the model reads and neither stores nor has in ``start``. Each becomes a buffer of the replica.

    Positions, constants and triangular masks belong to the architecture.
    """
    model = replica.model
    stored = model.state_dict().keys()
    candidates = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    for prefix, module in model.named_modules():
        attributes = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        candidates |= {f"{prefix}.{name}".removeprefix("."): value for name, value in attributes.items()}
    if not candidates:
        return {}
    before = {plain_name(name): value for name, value in (start or {}).items()}
    trace = StepTrace(lambda _, placed: replica.run(placed[0]), model, (replica.place(batch, copy=True), candidates))
    found = {}
    for name, tensor in candidates.items():
        if trace.has_used(tensor) and not _is_regular(tensor) and not _are_equal(tensor, before.get(plain_name(name))):
            found[name] = tensor.as_subclass(Tensor).clone()
            owner, _, attribute = name.rpartition(".")
            delattr(model.get_submodule(owner), attribute)
            model.get_submodule(owner).register_buffer(attribute, found[name], persistent=False)
    return found


def bits_of(tensors: Mapping[str, Tensor]) -> int:
    """Of a lossless code."""
    contents = (tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() for tensor in tensors.values())
    return sum(_LENGTH_BITS + 8 * len(zlib.compress(content.tobytes(), 9)) for content in contents)


def _is_regular(tensor: Tensor) -> bool:
    values = tensor.detach().squeeze().float()
    ones = torch.ones_like(values)
    patterns = [0 * ones, ones, torch.arange(values.numel()).to(values).view_as(values)]
    if values.dim() == 2:
        patterns += [ones.tril(), ones.triu(1)]
    return any(torch.equal(values, pattern) for pattern in patterns)


def _are_equal(first: Any, second: Any) -> bool:
    first_leaves = named_leaves(first)
    second_leaves = named_leaves(second)
    if first_leaves.keys() != second_leaves.keys():
        return False
    return all(_are_equal_leaves(leaf, second_leaves[name]) for name, leaf in first_leaves.items())


def _are_equal_leaves(first: Any, second: Any) -> bool:
    if not hasattr(first, "__array__"):
        return bool(first == second)
    if not hasattr(second, "__array__"):
        return False
    tensors = [torch.as_tensor(each).cpu() for each in (first, second)]
    return torch.equal(
        *(tensor.dequantize().double() if tensor.is_quantized else tensor.double() for tensor in tensors)
    )
