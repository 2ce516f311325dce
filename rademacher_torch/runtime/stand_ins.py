"""What a replica holds in place of the things that it must not change: the Trainer, and large tensors."""

from typing import Any

from torch import Tensor, nn

from rademacher_torch.data.batches import map_tensors


class _Nothing:
    """Takes any call, and does nothing."""

    def __getattr__(self, name: str) -> "_Nothing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Nothing":
        return self


class SilentTrainer:
    """A step may read the epoch or the data module. It must not log, save, or reach the optimizers."""

    logger = print = save_checkpoint = _Nothing()
    loggers = optimizers = lr_scheduler_configs = ()

    def __init__(self, trainer: Any, validating: bool = False) -> None:
        self._real = trainer
        if validating:
            self.training = False
            self.validating = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_real":
            raise AttributeError(name)
        return getattr(self._real, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SilentTrainer":
        return self


def _gather_alone(data: Any, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(lambda tensor: tensor[None], data)


def silence_lightning(module: nn.Module, original: nn.Module) -> None:
    trainer = vars(original).get("_trainer")
    if trainer is None:
        return
    state = vars(module)
    state["_trainer"] = SilentTrainer(trainer)
    state |= dict.fromkeys(("log", "log_dict", "print", "optimizers", "lr_schedulers"), _Nothing())
    if trainer.world_size > 1:  # the ranks do not run their replicas in step
        state["all_gather"] = _gather_alone


class CopyOnWrite(Tensor):
    """Shares another tensor's memory until it, or a view of it, is written to."""

    @classmethod
    def of(cls, tensor: Tensor) -> "CopyOnWrite":
        return tensor.detach().as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CopyOnWrite":
        return self.of(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if is_in_place or name.startswith("__i") or kwargs.get("inplace") else kwargs.get("out")
        if isinstance(written, cls):
            written.data = written.clone()
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, cls) and result is not written and not _shares_memory(result, args[0]):
            return result.as_subclass(Tensor)
        return result


def _shares_memory(first: Tensor, second: Any) -> bool:
    return isinstance(second, CopyOnWrite) and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
