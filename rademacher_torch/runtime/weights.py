"""Weights by name, and the checks on a ``start``."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rademacher_torch.runtime.copying import unwrap

Weights = Mapping[str, Tensor]


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """Tied parameters appear once."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad and p.numel()}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that a state dict holds. Tied ones appear once."""
    stored = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in named_tensors(unwrap(model)).items()}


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
    model, matched = unwrap(model), {}
    for name, tensor in named_tensors(model).items():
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
    return matched


def unfreeze_moved(model: nn.Module, start: Weights) -> None:
    """In a private copy: weights that were trained, or averaged, belong to the class even if they are frozen now."""
    matched = match_start(model, start)
    for name, weight in model.named_parameters():
        if name in matched and weight.is_floating_point() and not weight.requires_grad:
            weight.requires_grad_(not torch.equal(weight, matched[name].to(weight)))


def has_diverged(model: nn.Module) -> bool:
    return not all(weight.detach().sum(dtype=torch.float32).isfinite() for weight in model.parameters())


def check_finite_weights(model: nn.Module) -> None:
    if broken := [name for name, weight in model.named_parameters() if not weight.isfinite().all()]:
        raise ValueError(f"Training diverged: NaN or infinity in {listed(broken)}. Use an earlier checkpoint.")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
