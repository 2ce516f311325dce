"""Watches one real validation step, to catch a module whose ``forward`` is not what it validates."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rademacher_torch.data.batches import Batch, as_tensors, map_tensors
from rademacher_torch.losses import Loss, SoftError
from rademacher_torch.runtime.adapters import adapter_help
from rademacher_torch.runtime.copying import is_out_of_memory
from rademacher_torch.runtime.replica import ModelReplica

_KEPT_VALUES = 512
_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.mse_loss, F.l1_loss, F.smooth_l1_loss)


class _Recorder(TorchFunctionMode):
    """Keeps the first values of whatever is computed directly from the model's weights, and the losses' targets."""

    def __init__(self, model: nn.Module, targets: Any = None) -> None:
        super().__init__()
        self._names, self._targets = {id(weight): name for name, weight in model.named_parameters()}, targets
        self.results: list[tuple[str, Tensor]] = []
        self.losses: list[tuple[Tensor, int | None]] = []
        self.used_targets = self.made_scalar = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = [*args, *kwargs.values()]
        given = [item for value in given for item in (value if isinstance(value, (list, tuple)) else [value])]
        self.used_targets |= any(item is self._targets for item in given)
        if func in _LOSSES:
            self.losses.append((args[1].detach().flatten().cpu().clone(), kwargs.get("ignore_index")))
        first = result[0] if isinstance(result, tuple) and result else result
        is_ready = isinstance(first, Tensor) and not nn.parameter.is_lazy(first)
        if is_ready and first.is_floating_point() and first.layout == torch.strided and not first.is_nested:
            self.made_scalar |= first.dim() == 0
            if first.dim() and (name := next((self._names[id(i)] for i in given if id(i) in self._names), None)):
                self.results.append((name, first.detach().flatten()[:_KEPT_VALUES].to("cpu", torch.float64, copy=True)))
        return result

    def computed(self, name: str, values: Tensor) -> bool:
        candidates = (seen for source, seen in self.results if source == name and seen.shape == values.shape)
        return any(torch.dist(seen, values) <= 0.02 * values.norm() for seen in candidates)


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

    def check(self, replica: ModelReplica, loss: Loss | None) -> None:
        """Compares the step with the default adapter, on a copy with the same weights."""
        batch, step, ours = as_tensors(self._batch), self._step, _Recorder(replica.model)
        try:
            with torch.no_grad(), ours:
                _, targets = replica(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return  # a combined batch, or one that the first-batch check refuses in better words
        if not ours.results or not (step.results or step.losses) or not ours.results[-1][1].isfinite().all():
            return
        if not (step.computed(*ours.results[0]) and step.computed(*ours.results[-1])):
            raise ValueError(
                "validation_step does not compute what forward computes on the same batch: it preprocesses the "
                f"inputs, evaluates other weights or is random. {adapter_help(batch)}"
            )
        if not isinstance(targets, Tensor):
            return
        if step.made_scalar and not step.used_targets:
            raise ValueError(
                "validation_step computes its loss without the batch's labels, so they are not the targets. For an "
                f"autoencoder, also pass loss=ClippedSquaredError(max_error). {adapter_help(batch, targets='x')}"
            )
        _check_targets(step.losses, targets.flatten().cpu().double(), loss, batch)


def _check_targets(losses: list[tuple[Tensor, int | None]], targets: Tensor, loss: Loss | None, batch: Batch) -> None:
    losses = [(seen.double(), ignored) for seen, ignored in losses if len(seen) == len(targets)]
    same = [
        ignored
        for seen, ignored in losses
        if any(torch.allclose(seen, form, 1e-2, 1e-3) for form in (targets, targets.clamp_min(0), targets.nan_to_num()))
    ]
    if losses and not same:
        raise ValueError(f"validation_step changes the targets before its loss. {adapter_help(batch)}")
    ours = getattr(loss or SoftError(), "ignore_index", None)
    if same and ours is not None and all(ignored not in (None, ours, -100) for ignored in same):
        raise ValueError(
            f"validation_step skips the label {same[0]}, which would be counted here. "
            f"Pass loss=SoftError(ignore_index={same[0]})."
        )
