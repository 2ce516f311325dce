"""Watches one real validation step, to catch a module whose ``forward`` is not what it validates."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rademacher_torch.access.batches import Batch, as_tensors, map_tensors, tensors
from rademacher_torch.access.copying import is_out_of_memory
from rademacher_torch.access.predict import adapter_help
from rademacher_torch.access.reader import Reader

_KEPT_VALUES = 512


class _Recorder(TorchFunctionMode):
    """Keeps the first values of whatever is computed directly from the model's weights."""

    def __init__(self, model: nn.Module, targets: Any = None) -> None:
        super().__init__()
        self._weights, self._targets = {id(weight) for weight in model.parameters()}, targets
        self.results: list[Tensor] = []
        self.used_targets = self.made_scalar = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        given = [item for value in given for item in (value if isinstance(value, (list, tuple)) else [value])]
        self.used_targets |= any(item is self._targets for item in given)
        first = result[0] if isinstance(result, tuple) and result else result
        is_ready = isinstance(first, Tensor) and not nn.parameter.is_lazy(first)
        if is_ready and first.is_floating_point() and first.layout == torch.strided:
            self.made_scalar |= first.dim() == 0
            if first.dim() and not first.is_nested and any(id(item) in self._weights for item in given):
                self.results.append(first.detach().flatten()[:_KEPT_VALUES].to("cpu", torch.float64, copy=True))
        return result


class Observation:
    """Wraps the module's next ``validation_step``, and no later one."""

    def __init__(self, module: Any, batch: Batch) -> None:
        self._batch = map_tensors(Tensor.clone, batch)
        self._targets = batch.get("labels") if isinstance(batch, Mapping) else None
        if isinstance(batch, (list, tuple)) and len(batch) == 2:
            self._targets = batch[1]
        self._step = _Recorder(module, self._targets)
        step: Callable[..., Any] = module.validation_step
        own = vars(module).get("validation_step")

        @functools.wraps(step)
        def observed(*args: Any, **kwargs: Any) -> Any:
            vars(module).pop("validation_step", None)
            vars(module).update({} if own is None else {"validation_step": own})
            with torch.compiler.set_stance("force_eager"), self._step:
                return step(*args, **kwargs)

        vars(module)["validation_step"] = observed

    def check(self, reader: Reader) -> None:
        """Compares the step with the default adapter, on a copy with the same weights."""
        batch, ours = as_tensors(self._batch), _Recorder(reader.model)
        try:
            with torch.no_grad(), ours:
                reader(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return  # a combined batch, or one that the first-batch check refuses in better words
        if not (ours.results and self._step.results and ours.results[-1].isfinite().all()):
            return
        last = ours.results[-1]
        if not any(
            seen.shape == last.shape and torch.dist(seen, last) <= 0.02 * last.norm() for seen in self._step.results
        ):
            raise ValueError(
                "validation_step does not compute what forward computes on the same batch: it preprocesses the "
                f"inputs, evaluates other weights or is random. {adapter_help(batch)}"
            )
        if tensors([self._targets]) and self._step.made_scalar and not self._step.used_targets:
            raise ValueError(
                "validation_step computes its loss without the batch's labels, so they are not the targets. For an "
                f"autoencoder, also pass loss=ClippedSquaredError(max_error). {adapter_help(batch, targets='x')}"
            )
