"""A copy of the user's model that shares no weights, hooks or compiled code with it."""

import copy
import dis
import inspect
import itertools
import re
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_SHARED = (Dataset, DataLoader, type(threading.Lock()), type(threading.RLock()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_RECORDING_CALLS = {"append", "extend", "update", "setdefault", "__setitem__", "setattr", "print"}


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


def private_copy(model: nn.Module) -> nn.Module:
    """An evaluation-mode copy. Call it under ``isolated``: a copy made in inference mode cannot be differentiated."""
    model = unwrap(model)
    check_not_sharded(model)
    if is_lazy(model):
        raise ValueError("The model has lazy layers without weights. Run one forward pass first.")
    memo: dict[int, Any] = {}
    modules = {id(module) for module in model.modules()}
    for module in model.modules():
        for value in _attributes(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
            elif isinstance(value, _SHARED) or hasattr(value, "train_dataloader"):
                memo.update({} if id(value) in modules else {id(value): value})
        for hook in (hook for kind in _HOOKS for hook in getattr(module, kind).values()):
            if id(getattr(hook, "__self__", None)) not in modules and _only_observes(hook):
                memo[id(hook)] = None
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
    private.eval()
    for original, module in zip(model.modules(), private.modules(), strict=True):
        _detach_from_original(module)
        if (trainer := vars(original).get("_trainer")) is not None:  # forward may read the epoch, and must not log
            vars(module).update(_trainer=trainer, log=_ignore, log_dict=_ignore)
    return private


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def is_out_of_memory(error: BaseException) -> bool:
    """Also by name, since an error from another rank arrives as text."""
    return any(sign in f"{type(error).__name__} {error}" for sign in ("MemoryError", "can't allocate memory"))


def _attributes(container: Any, depth: int = 3) -> Iterator[Any]:
    for value in container.values() if isinstance(container, dict) else container:
        if not isinstance(value, (dict, list, tuple)):
            yield value
        elif value and depth:
            yield from _attributes(value, depth - 1)


def _only_observes(hook: Any) -> bool:
    """Whether a hook records and replaces nothing. Its code tells, since calling it would reach the user's records."""
    if not (inspect.isfunction(hook) or inspect.ismethod(hook)):
        inner = getattr(hook, "func", None)  # callable objects, such as pruning's, are copied with their state
        return inner is not None and _only_observes(inner)
    code = hook.__code__
    if code.co_name == "<lambda>" and _RECORDING_CALLS & set(code.co_names):
        return True
    if _writes_to_arguments(code):
        return False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        returned = step if step.opname == "RETURN_CONST" else before
        if step.opname.startswith("RETURN_") and not (returned.opname.endswith("CONST") and returned.argval is None):
            return False
    return True


def _writes_to_arguments(code: CodeType) -> bool:
    """Finds ``output.mul_(mask)``, ``output *= mask`` and ``output[mask] = 0``."""
    arguments = code.co_varnames[: code.co_argcount]
    steps = [step for step in dis.get_instructions(code) if step.argval != "data"]
    for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        loads_argument = second.opname.startswith("LOAD_FAST") and second.argval in arguments
        if loads_argument and third.opname in ("LOAD_ATTR", "LOAD_METHOD") and re.fullmatch("[a-z].*_", third.argval):
            return bool(third.argval != "requires_grad_")
        if (first.argrepr.endswith("=") or first.opname.startswith("INPLACE")) and second.opname == "STORE_FAST":
            return second.argval in arguments
        if first.opname.endswith(("CONST", "SMALL_INT")) and loads_argument:
            return any(step.opname == "STORE_SUBSCR" for step in steps)
    return False


def _detach_from_original(module: nn.Module) -> None:
    state = vars(module)
    for hooks in (state[kind] for kind in _HOOKS):
        for key in [key for key, hook in hooks.items() if hook is None]:
            del hooks[key]
    state.pop("_compiled_call_impl", None)
    if "_orig_mod" in module._modules:
        state["forward"] = module.get_submodule("_orig_mod").__call__
    elif hasattr(state.get("forward"), "_torchdynamo_orig_callable"):
        del state["forward"]
    if isinstance(module, nn.RNNBase):  # cuDNN differentiates recurrent layers in training mode only
        module.training, module.dropout = True, 0.0
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        module.sparse = False
