"""The record of the rows that a set of weights has seen, over all ranks, fits and resumes."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import TensorDataset

from rademacher_torch.data.examples import Indices
from rademacher_torch.data.fingerprints import Fingerprints, hash_rows
from rademacher_torch.data.loaders import origins
from rademacher_torch.runtime.distributed import DistributedContext

Flags = npt.NDArray[np.bool_]

MOST_FINGERPRINTS = 2**23
_FULL = f"The record of rows is full at {MOST_FINGERPRINTS:,}. No held-out example is among the later ones."


class RowRecord:
    """A fingerprint of each row, and its index in its dataset, which augmentation does not change.

    Attributes:
        blind_spots: What the record cannot see, worded as assumptions.
        violations: Why no row can be taken for unseen.
    """

    def __init__(self) -> None:
        self.blind_spots: list[str] = []
        self.violations: list[str] = []
        self._fingerprints = np.empty(0, np.uint64)  # sorted
        self._indices: dict[str, Flags] = {}
        self._unshared: list[Fingerprints] = []
        self._unshared_count = 0
        self._datasets: list[Any] = []

    def __len__(self) -> int:
        return len(self._fingerprints)

    def add(self, fingerprints: Fingerprints) -> None:
        """They count from the next ``synchronize``."""
        self._unshared.append(fingerprints)
        self._unshared_count += len(fingerprints)
        if self._unshared_count > 2 * MOST_FINGERPRINTS:
            distinct = np.unique(np.concatenate(self._unshared))[: MOST_FINGERPRINTS + 1]
            self._unshared = [distinct]
            self._unshared_count = len(distinct)

    def add_indices(self, dataset: Any, rows: Indices) -> None:
        found = origins(dataset, rows)
        self._datasets = [origin.dataset for origin in found]  # the latest, to know them again as objects
        for origin in found:
            flags = np.zeros(len(origin.dataset), bool)
            flags[origin.indices] = True
            self._merge_indices({_name(origin.dataset): flags})

    def assume(self, blind_spot: str) -> None:
        if blind_spot not in self.blind_spots:
            self.blind_spots.append(blind_spot)

    def refuse(self, violation: str) -> None:
        if violation not in self.violations:
            self.violations.append(violation)

    def synchronize(self, ranks: DistributedContext) -> None:
        for unshared, indices, blind_spots in ranks.gather((self._unshared, self._indices, list(self.blind_spots))):
            self._insert(*unshared)
            self._merge_indices(indices)
            for blind_spot in blind_spots:
                self.assume(blind_spot)
        self._unshared = []
        self._unshared_count = 0

    def holds(self, fingerprints: Fingerprints) -> Flags:
        if not len(self):
            return np.zeros(len(fingerprints), bool)
        places = np.searchsorted(self._fingerprints, fingerprints).clip(max=len(self) - 1)
        held: Flags = self._fingerprints[places] == fingerprints
        return held

    def holds_indices(self, dataset: Any, rows: Indices, sampled: Indices) -> Flags:
        """For ``rows`` of a loader that draws on the rows ``sampled`` of ``dataset``.

        Datasets of equal length count as one, as an augmented and a plain one are, unless both are used whole.
        """
        held = np.zeros(len(rows), bool)
        for origin, used in zip(origins(dataset, rows), origins(dataset, sampled), strict=True):
            flags = self._indices.get(_name(origin.dataset))
            if flags is None:
                continue
            are_whole = flags.all() and len(used.indices) >= len(flags)
            if not are_whole or any(origin.dataset is known for known in self._datasets):
                held[origin.positions] = flags[origin.indices]
        return held

    def state_dict(self) -> dict[str, Any]:
        self._insert(*self._unshared)
        return {
            "fingerprints": torch.from_numpy(self._fingerprints.view(np.int64)),
            "indices": {name: torch.from_numpy(np.packbits(flags)) for name, flags in self._indices.items()},
            "blind_spots": list(self.blind_spots),
            "violations": list(self.violations),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Adds to what is here: a row that was seen stays seen."""
        self._insert(state["fingerprints"].cpu().numpy().view(np.uint64))
        for name, bits in state["indices"].items():
            length = int(name.partition(":")[0])
            self._merge_indices({name: np.unpackbits(bits.cpu().numpy(), count=length).astype(bool)})
        for blind_spot in state["blind_spots"]:
            self.assume(blind_spot)
        for violation in state["violations"]:
            self.refuse(violation)

    def _insert(self, *parts: Fingerprints) -> None:
        if not parts:
            return
        new = np.sort(np.concatenate(parts))
        new = new[~self.holds(new)]
        new = np.delete(new, np.flatnonzero(new[1:] == new[:-1]))
        room = MOST_FINGERPRINTS - len(self)
        if len(new) > room:
            self.assume(_FULL)
            new = new[:room]
        if len(new):
            self._fingerprints = np.insert(self._fingerprints, np.searchsorted(self._fingerprints, new), new)

    def _merge_indices(self, indices: dict[str, Flags]) -> None:
        for name, flags in indices.items():
            self._indices[name] = flags | self._indices.get(name, False)


def _name(dataset: Any) -> str:
    """Its length and, for plain tensors, which can be looked at, a hash of the first row."""
    if type(dataset) is TensorDataset and dataset.tensors[0].layout == torch.strided:
        return f"{len(dataset)}:{hash_rows(dataset.tensors[0][:1].detach()).tolist()}"
    return f"{len(dataset)}:"
