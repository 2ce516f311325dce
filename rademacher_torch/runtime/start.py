"""The weights from before training."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from rademacher_torch.runtime.lineage import sketch
from rademacher_torch.runtime.weights import Weights, all_tensors, match_start, plain_name, tensor_checksums


class Start:
    """It is held on the host. A checkpoint stores only the part that the model's own weights do not repeat.

    Attributes:
        gap: Its validation loss minus its training loss, once measured on the validation rows ``gap_rows``.
    """

    def __init__(self, given: Weights | None, is_independent: bool) -> None:
        self.is_given = given is not None
        self.is_independent = is_independent
        self.gap: float | None = None
        self.gap_rows: str | None = None
        self._weights: dict[str, Tensor] = {}
        self._checksums: dict[str, str] = {}
        self._is_whole = True
        self._update(given or {})

    def __bool__(self) -> bool:
        return bool(self._weights)

    def take(self, model: nn.Module) -> None:
        """Completes it from the model as it is: all of it at first, and later a new head, or what was not stored."""
        if self.is_given:
            return
        new = {}
        for name, tensor in all_tensors(model).items():
            known = self._weights.get(plain_name(name))
            if known is None or known.shape != tensor.shape:
                new[name] = tensor.detach().to("cpu", copy=True)
        self._update(new)
        self._is_whole = True

    def matched(self, model: nn.Module) -> dict[str, Tensor]:
        if not self._is_whole:
            self.take(model)
        return match_start(model, self._weights)

    def moved(self, model: nn.Module) -> set[str]:
        """The names of the tensors that have left it."""
        now = tensor_checksums(all_tensors(model))
        return {name for name, checksum in now.items() if self._checksums.get(plain_name(name), checksum) != checksum}

    def sketch(self) -> list[Tensor]:
        return sketch(self._weights.values())

    def is_at(self, model: nn.Module) -> bool:
        return bool(self) and not self.moved(model)

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        repeated = {name for name, tensor in all_tensors(model).items() if not tensor.requires_grad} if self else set()
        if repeated:
            repeated = {plain_name(name) for name in repeated - self.moved(model)}
        stored = {name: tensor for name, tensor in self._weights.items() if name not in repeated}
        return {
            "start": stored or None,
            "start_independent": self.is_independent,
            "start_gap": self.gap,
            "start_gap_rows": self.gap_rows,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Returns False, and stays as it is, if the user has given another start than the stored one."""
        stored = {plain_name(name): tensor.cpu() for name, tensor in (state["start"] or {}).items()}
        if self.is_given:
            if not stored or tensor_checksums(stored).items() - self._checksums.items():
                return False
        else:
            self._weights = {}
            self._checksums = {}
            self._update(stored)
            self._is_whole = not stored
            self.is_independent &= state["start_independent"]
        self.gap = state["start_gap"]
        self.gap_rows = state["start_gap_rows"]
        return True

    def _update(self, tensors: Weights) -> None:
        plain = {plain_name(name): tensor for name, tensor in tensors.items()}
        self._weights |= plain
        self._checksums |= tensor_checksums(plain)


def unfreeze(replica: nn.Module, names: set[str]) -> None:
    """Weights that were trained, or averaged, belong to the class even if they are frozen now."""
    for name, weight in replica.named_parameters():
        if name in names and weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.detach().clone()  # a frozen one shares its memory with the live model
            weight.requires_grad_()
