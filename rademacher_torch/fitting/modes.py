"""Chooses the fastest way to run a model that gives the plain results."""

from dataclasses import replace

import torch
from torch import nn

from rademacher_torch.data.batches import Batch, tensors
from rademacher_torch.data.examples import Examples
from rademacher_torch.fitting.stacking import Mode, StackedModel
from rademacher_torch.runtime.cost import Cost

FEW_EXAMPLES = 8  # enough to try a model on
# bfloat16 pays for its conversions only where matrix products are most of a pass, and the pass is not tiny.
_HEAVY_FLOPS_PER_BYTE = 20
_HEAVY_FLOPS = 2e7


class Modes:
    """Tries each faster mode once, and writes the verdict into ``verdicts``, which outlives the sample.

    Attributes:
        exact: How values are taken.
    """

    def __init__(self, model: StackedModel, examples: Examples, verdicts: dict[Mode, bool]) -> None:
        self._model = model
        self._examples = examples
        self._verdicts = verdicts
        self.exact = Mode(keeps_inputs=self._keeps_inputs())
        if any(isinstance(module, nn.Conv2d) for module in model.replica.model.modules()):
            channels_last = replace(self.exact, channels_last=True)
            if self._allows(channels_last):
                self.exact = channels_last

    def for_steps(self, draws: int, cost: Cost, examples: int) -> Mode:
        stacked = replace(self.exact, channels_last=False, vmap=True)
        if draws > 1 and self._allows(stacked):
            return stacked
        rough = replace(self.exact, bfloat16=True)
        if self._gains_from_bfloat16(cost, examples) and self._allows(rough):
            return rough
        return self.exact

    def _gains_from_bfloat16(self, cost: Cost, examples: int) -> bool:
        replica = self._model.replica
        if replica.device.type != "cpu" or replica.dtype != torch.float32 or not _cpu_has_bfloat16():
            return False
        is_dense = cost.forward_flops > _HEAVY_FLOPS_PER_BYTE * cost.activation_bytes
        return is_dense and cost.forward_flops * examples > _HEAVY_FLOPS

    def _allows(self, mode: Mode) -> bool:
        if not self._model.own:
            return False
        if mode not in self._verdicts:
            self._verdicts[mode] = self._model.agrees(mode, self._few_examples())
        return self._verdicts[mode]

    def _keeps_inputs(self) -> bool:
        """Whether the model leaves a batch as it is, so that passes need no copy of it."""
        mode = Mode(keeps_inputs=True)
        if mode not in self._verdicts:
            batch = self._few_examples()
            before = _write_counts(batch)
            self._model.one(self._model.own, batch, mode)
            self._verdicts[mode] = None not in before and _write_counts(batch) == before
        return self._verdicts[mode]

    def _few_examples(self) -> Batch:
        return self._model.replica.place(next(self._examples[:FEW_EXAMPLES].batches()), copy=True)


def _write_counts(batch: Batch) -> list[int | None]:
    """Torch has no public name for these. Without them, every batch is copied."""
    return [getattr(tensor, "_version", None) for tensor in tensors(batch)]


def _cpu_has_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))
    in_older_torch = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return in_older_torch is not None and bool(in_older_torch())
