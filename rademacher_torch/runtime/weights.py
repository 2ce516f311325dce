"""Weights by name, and the checks on a ``start``."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rademacher_torch.data.fingerprints import hash_rows
from rademacher_torch.runtime.copying import unwrap

Weights = Mapping[str, Tensor]

_CHECKSUM_DIGITS = 16
_ROW = 1024  # numbers. Hashing by rows keeps the table of factors small.
_ROWS_AT_ONCE = 128


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """Tied parameters appear once."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad and p.numel()}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that a state dict holds. Tied ones appear once."""
    stored = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def all_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def weights_checksum(model: nn.Module | Weights) -> str:
    """Sixteen hexadecimal digits that name the weights of ``model``, which may be a module or a state dict.

    They depend on the value in float32 of every parameter and stored buffer, and not on the device. Pruning counts
    by its effect, whether or not it was made permanent.
    """
    state = unwrap(model).state_dict() if isinstance(model, nn.Module) else model
    tensors = {}
    for name, value in state.items():
        is_mask = name.endswith("_mask") and f"{name.removesuffix('_mask')}_orig" in state
        if isinstance(value, Tensor) and not is_mask:
            mask = state.get(f"{name.removesuffix('_orig')}_mask") if name.endswith("_orig") else None
            tensors[name] = value if mask is None else value * mask
    return _checksum(tensors)


def parameters_checksum(model: nn.Module) -> str:
    """Of what an optimizer changes, so without buffers and pruning masks."""
    return _checksum(dict(model.named_parameters()))


@torch.no_grad()
def tensor_checksums(tensors: Weights) -> dict[str, str]:
    """Computed on each tensor's own device, with one transfer for them all."""
    hashes = []
    for tensor in tensors.values():
        values = (tensor.dequantize() if tensor.is_quantized else tensor).to_dense().flatten()
        whole = len(values) // _ROW * _ROW
        blocks = (*values[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE), values[None, whole:])
        hashes.append(torch.cat([hash_rows(block[None]) for block in blocks if block.numel() or not len(values)]))
    if not hashes:
        return {}
    together = torch.cat([each.to(hashes[0].device) for each in hashes]).cpu()
    parts = together.split([len(each) for each in hashes])
    return {name: repr(part.tolist()) for name, part in zip(tensors, parts, strict=True)}


def _checksum(tensors: Weights) -> str:
    checksums = tensor_checksums(tensors)
    text = "".join(checksums[name] for name in sorted(checksums, key=plain_name))
    return hashlib.sha256(text.encode()).hexdigest()[:_CHECKSUM_DIGITS]


def plain_name(name: str) -> str:
    """A name without what compilation and pruning add to it."""
    return name.replace("_orig_mod.", "").removesuffix("_orig")


def _check_state_dict(start: Weights) -> None:
    if not isinstance(start, Mapping):
        raise TypeError(
            f"start must be a state dict, got {type(start).__name__}. "
            "Take start = copy.deepcopy(model.state_dict()) before training."
        )


def copy_start(start: Weights) -> dict[str, Tensor]:
    _check_state_dict(start)
    arrays = {name: value for name, value in start.items() if hasattr(value, "__array__")}  # not extra state
    return {name: torch.as_tensor(value).detach().to("cpu", copy=True) for name, value in arrays.items()}


def match_start(model: nn.Module, start: Weights) -> dict[str, Tensor]:
    """The tensors of ``start`` under the model's own names. Every trainable parameter must be there."""
    _check_state_dict(start)
    given = {plain_name(name): value for name, value in start.items()}
    matched = {}
    for name, tensor in named_tensors(unwrap(model)).items():
        if plain_name(name) not in given:
            if tensor.requires_grad:
                raise ValueError(
                    f"start has no {name!r}; it has {list(start)[:5]}{' and more' * (len(start) > 5)}. "
                    "Pass the state dict of this same model, copied before training."
                )
            continue
        value = torch.as_tensor(given[plain_name(name)]).detach()
        if value.shape != tensor.shape:
            raise ValueError(
                f"start[{name!r}] has shape {tuple(value.shape)} and the model's has {tuple(tensor.shape)}. "
                "Pass the state dict of this same model, copied before training."
            )
        if tensor.requires_grad and tensor.numel() and value.data_ptr() == tensor.data_ptr():
            raise ValueError(
                f"start[{name!r}] shares its memory with the model, so it moved with training. "
                "state_dict() makes no copy: take start = copy.deepcopy(model.state_dict()) before training."
            )
        if tensor.requires_grad and not value.isfinite().all():
            raise ValueError(f"start[{name!r}] contains NaN or infinity. Pass the weights from before training.")
        matched[name] = value
    buffers = {name: buffer for name, buffer in unwrap(model).named_buffers() if name not in matched}
    for name, buffer in buffers.items():  # those that a state dict lacks, if they were added to the start
        if getattr(given.get(plain_name(name)), "shape", None) == buffer.shape:
            matched[name] = torch.as_tensor(given[plain_name(name)])
    return matched


def distance_between(weight: Tensor, centre: Tensor) -> float:
    difference = weight.detach() - centre.to(weight.device, weight.dtype)
    return float(torch.linalg.vector_norm(difference.to(torch.promote_types(difference.dtype, torch.float32))))


def has_diverged(model: nn.Module) -> bool:
    sums = [weight.detach().sum().float() for weight in trainable(model).values() if weight.is_floating_point()]
    return bool(sums) and not bool(torch.stack(sums).isfinite().all())


def check_finite_weights(model: nn.Module) -> None:
    weights = dict(model.named_parameters())
    verdicts = [torch.stack(weight.aminmax()).isfinite().all() for weight in weights.values() if weight.numel()]
    if verdicts and not torch.stack(verdicts).all():
        broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
        raise ValueError(f"Training diverged: NaN or infinity in {listed(broken)}. Use an earlier checkpoint.")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
