"""A copy of the user's model that computes the same function, and whose work never reaches the original."""

import copy
import io
import itertools
import threading
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.stand_ins import CopyOnWrite, silence_lightning

IN_REPLICA = id(object)  # a key of deepcopy's memo, by which a metric can tell why it is being copied

LARGE_BYTES = 2**20
_SHARED_TYPES = (Dataset, DataLoader, io.IOBase, type(threading.Lock()), type(threading.RLock()))
_SHARED_METHODS = ("train_dataloader", "add_scalar", "log_metrics")  # of data modules and trainers, writers, loggers
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SEARCH_DEPTH = 4
LONGEST_SEARCHED = 4096


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module, inside the wrappers of Fabric and of data parallelism."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    while type(model).__name__ in ("_FabricModule", "DistributedDataParallel", "DataParallel"):
        model = model.module  # type: ignore[assignment]
    return model


def is_lazy(model: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(t) for t in itertools.chain(model.parameters(), model.buffers()))


def check_not_sharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        wrapped = any(base.__name__ in ("FullyShardedDataParallel", "FSDPModule") for base in type(module).__mro__)
        if wrapped or any(type(p).__name__ == "DTensor" or hasattr(p, "ds_id") for p in module.parameters(False)):
            raise ValueError(
                f"{name or 'The model'} is sharded, and the estimates need a whole copy of the weights. Train with "
                "DDP, or load a consolidated checkpoint and call generalization_report on it."
            )


def private_copy(model: nn.Module, shares_frozen: bool = False) -> nn.Module:
    """An evaluation-mode copy. Call it under ``isolated``: a copy made in inference mode cannot be differentiated.

    Args:
        shares_frozen: Frozen parameters keep their memory, so they must not be written to.
    """
    model = unwrap(model)
    check_not_sharded(model)
    if is_lazy(model):
        raise ValueError("The model has lazy layers without weights. Run one forward pass first.")
    memo = shared_parts(model)
    if shares_frozen:
        memo |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in _frozen(model)}
    try:
        private = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise TypeError(
            f"The model cannot be copied: {error}. Leave that attribute out of the module's __getstate__."
        ) from error
    for weight in private.parameters():
        if not weight.is_leaf:  # TorchScript copies by a differentiable clone
            weight.detach_().requires_grad_()
    set_training(private, False)
    for original, module in zip(model.modules(), private.modules(), strict=True):
        _detach_from_original(module, memo)
        silence_lightning(module, original)
    _shadow_class_attributes(private)
    return private


def set_training(model: nn.Module, training: bool) -> None:
    model.train(training)
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not training:  # cuDNN differentiates these in training mode only
            module.training = True
            module.dropout = 0.0


def shared_parts(owner: Any) -> dict[int, Any]:
    """A memo for ``deepcopy``, with a stand-in for each part of ``owner`` that cannot or should not be copied."""
    memo: dict[int, Any] = {IN_REPLICA: object}
    holders = list(owner.modules()) if isinstance(owner, nn.Module) else [owner]
    registered = {id(each) for each in holders}
    if isinstance(owner, nn.Module):
        registered |= {id(tensor) for tensor in itertools.chain(owner.parameters(), owner.buffers())}
    for holder in holders:
        for value in _attributes(vars(holder), registered, _SEARCH_DEPTH):
            stand_in = _stand_in(value)
            if stand_in is not None:
                memo[id(value)] = stand_in
    return memo


def _frozen(model: nn.Module) -> list[nn.Parameter]:
    renormalized = {id(module.weight) for module in model.modules() if getattr(module, "max_norm", None) is not None}
    plain = (weight for weight in model.parameters() if type(weight) is nn.Parameter)
    return [
        weight for weight in plain if not (weight.requires_grad or weight.is_inference() or id(weight) in renormalized)
    ]


def _attributes(container: Any, skipped: set[int], depth: int) -> Iterator[Any]:
    """What a module holds, through containers, helper objects and the owners of its hooks."""
    if not container or len(container) > LONGEST_SEARCHED:
        return
    for value in container.values() if isinstance(container, dict) else container:
        if isinstance(value, MethodType):
            value = value.__self__
        if value is None or isinstance(value, (bool, int, float, str, type)) or id(value) in skipped:
            continue
        if isinstance(value, (dict, list, tuple)):
            parts = value
        else:
            yield value
            parts = {} if is_shared(value) or isinstance(value, Tensor) else getattr(value, "__dict__", {})
        if depth:
            yield from _attributes(parts, skipped, depth - 1)


def is_shared(value: Any) -> bool:
    if isinstance(value, _SHARED_TYPES):
        return True
    return not isinstance(value, nn.Module) and any(hasattr(type(value), name) for name in _SHARED_METHODS)


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_leaf:
        return value.detach().clone()
    if type(value) is Tensor and value.layout == torch.strided and value.nbytes >= LARGE_BYTES:
        return CopyOnWrite.of(value)
    if isinstance(value, np.ndarray) and value.nbytes >= LARGE_BYTES:
        view = value.view()
        view.flags.writeable = False
        return view
    if hasattr(type(value), "iloc"):
        return value.copy(deep=False)
    return value if is_shared(value) else None


def _detach_from_original(module: nn.Module, memo: dict[int, Any]) -> None:
    state = vars(module)
    for hooks in (state.get(kind, {}) for kind in _HOOKS):
        hooks.update({key: _rebound(hook, memo) for key, hook in hooks.items()})
    state.pop("_compiled_call_impl", None)
    for name in [name for name, value in state.items() if hasattr(value, "_torchdynamo_orig_callable")]:
        del state[name]  # a compiled method runs the original
    if "_orig_mod" in dict(module.named_children()):
        state["forward"] = module.get_submodule("_orig_mod").__call__
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        module.sparse = False


def _shadow_class_attributes(model: nn.Module) -> None:
    """A list in the body of a class is shared by its instances, and a step may append to it."""
    for kind in type(model).__mro__:
        for name, value in vars(kind).items():
            if isinstance(value, (list, dict, set)) and not name.startswith("__"):
                vars(model).setdefault(name, copy.copy(value))


def _rebound(hook: Any, memo: dict[int, Any]) -> Any:
    """A closure that refers to the copy where it referred to the original, and records into lists of its own."""
    if not isinstance(hook, FunctionType) or not hook.__closure__:
        return hook
    cells = []
    for cell in hook.__closure__:
        value = cell.cell_contents
        if isinstance(value, (list, dict, set)) and id(value) not in memo:
            memo[id(value)] = copy.copy(value)
        cells.append(CellType(memo.get(id(value), value)))
    rebound = FunctionType(hook.__code__, hook.__globals__, hook.__name__, hook.__defaults__, tuple(cells))
    rebound.__kwdefaults__ = hook.__kwdefaults__
    return rebound
