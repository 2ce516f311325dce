"""A prefix code for sparse integer tensors. Only the shapes, known before training, are free."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

STEPS_PER_OCTAVE = 16
_STEP_BITS = 11
_STEP_OFFSET = 2 ** (_STEP_BITS - 1)

Mask = npt.NDArray[np.bool_]
Integers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class RoundedChange:
    """The tensor ``levels * 2 ** (exponent / STEPS_PER_OCTAVE)``."""

    levels: Tensor
    exponent: int

    @classmethod
    def nearest(cls, in_steps: Tensor, log_step: float) -> "RoundedChange":
        """Round ``in_steps`` to integers, and the step (given by its natural logarithm) to one the code can write."""
        exponent = round(log_step / math.log(2) * STEPS_PER_OCTAVE)
        exponent = min(max(exponent, -_STEP_OFFSET), _STEP_OFFSET - 1)
        return cls(in_steps.cpu().round().long(), exponent)

    def values(self) -> Tensor:
        return self.levels.double() * math.exp(self.exponent / STEPS_PER_OCTAVE * math.log(2))


def encode(changes: Mapping[str, RoundedChange], shapes: Mapping[str, torch.Size]) -> str:
    """Write changes to some of the tensors in ``shapes`` as a string of ``0`` and ``1``."""
    used = [name in changes and bool(changes[name].levels.any()) for name in shapes]
    parts = [_write_subset(np.array(used, dtype=bool))]
    for name in compress(shapes, used):
        change = changes[name]
        parts.append(_write_number(change.exponent + _STEP_OFFSET, _STEP_BITS))
        parts.append(_write_matrix(change.levels.numpy().reshape(_matrix_shape(shapes[name]))))
    return "".join(parts)


def decode(bits: Iterator[str], shapes: Mapping[str, torch.Size]) -> dict[str, RoundedChange]:
    """The changes that are not zero. It finds the end of the message by itself, which makes this a prefix code."""
    changes = {}
    for name in compress(shapes, _read_subset(bits, len(shapes))):
        exponent = _read_number(bits, _STEP_BITS) - _STEP_OFFSET
        levels = _read_matrix(bits, *_matrix_shape(shapes[name]))
        changes[name] = RoundedChange(torch.from_numpy(levels).reshape(shapes[name]), exponent)
    return changes


def _matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _write_matrix(matrix: Integers) -> str:
    """Name the rows and columns in use where that saves bits, then write their entries."""
    is_used = matrix != 0
    row_choices = _worth_keeping(np.asarray(is_used.any(axis=1)))
    column_choices = _worth_keeping(np.asarray(is_used.any(axis=0)))
    messages = (
        _write_kept(rows) + _write_kept(columns) + _write_integers(matrix[rows][:, columns])
        for rows in row_choices
        for columns in column_choices
    )
    return min(messages, key=len)


def _worth_keeping(used: Mask) -> list[Mask]:
    return [used] if used.all() else [np.ones_like(used), used]


def _read_matrix(bits: Iterator[str], height: int, width: int) -> Integers:
    kept = np.outer(_read_kept(bits, height), _read_kept(bits, width))
    matrix = np.zeros((height, width), dtype=np.int64)
    matrix[kept] = _read_integers(bits, int(kept.sum()))
    return matrix


def _write_kept(kept: Mask) -> str:
    return "0" if kept.all() else "1" + _write_subset(kept)


def _read_kept(bits: Iterator[str], size: int) -> Mask:
    return _read_subset(bits, size) if _read_number(bits, 1) else np.ones(size, dtype=bool)


def _write_integers(integers: Integers) -> str:
    """Say which magnitudes reach 1, which of those reach 2, 4, ...; then each sign and the remaining digits."""
    parts = []
    magnitudes = np.abs(integers).ravel()
    while len(magnitudes):
        parts.append(_write_subset(magnitudes > 0))
        magnitudes = magnitudes[magnitudes > 0] >> 1
    for value in integers[integers != 0].tolist():
        sign = "1" if value < 0 else "0"
        digits = f"{abs(value):b}"
        parts.append(sign + digits[1:])  # the leading digit is always 1
    return "".join(parts)


def _read_integers(bits: Iterator[str], size: int) -> Integers:
    digits = np.zeros(size, dtype=np.int64)
    growing = np.arange(size)
    while len(growing):
        growing = growing[_read_subset(bits, len(growing))]
        digits[growing] += 1
    integers = np.zeros(size, dtype=np.int64)
    for position in np.flatnonzero(digits):
        sign = -1 if _read_number(bits, 1) else 1
        width = int(digits[position]) - 1
        integers[position] = sign * (2**width + _read_number(bits, width))
    return integers


def _write_subset(members: Mask) -> str:
    """The number of members, then the gaps between the members, or between the others if those are fewer."""
    size = len(members)
    count = int(members.sum())
    positions = np.flatnonzero(members if 2 * count <= size else ~members)
    gaps = np.diff(positions, prepend=-1) - 1
    divisor = _golomb_divisor(size, len(positions))
    return _write_number(count, size.bit_length()) + "".join(_write_golomb(gap, divisor) for gap in gaps.tolist())


def _read_subset(bits: Iterator[str], size: int) -> Mask:
    count = _read_number(bits, size.bit_length())
    listed_count = min(count, size - count)
    divisor = _golomb_divisor(size, listed_count)
    listed = np.zeros(size, dtype=bool)
    position = -1
    for _ in range(listed_count):
        position += _read_golomb(bits, divisor) + 1
        listed[position] = True
    return listed if 2 * count <= size else ~listed


def _golomb_divisor(size: int, count: int) -> int:
    """About ln 2 times the mean gap, which suits geometric gaps; in integers, so that both ends agree exactly."""
    return max(1, (7 * size - 3 * count) // (10 * max(count, 1)))


def _write_golomb(number: int, divisor: int) -> str:
    quotient, remainder = divmod(number, divisor)
    width = divisor.bit_length() - 1
    short_words = 2 ** (width + 1) - divisor
    if remainder >= short_words:
        remainder += short_words
        width += 1
    return "1" * quotient + "0" + _write_number(remainder, width)


def _read_golomb(bits: Iterator[str], divisor: int) -> int:
    quotient = 0
    while _read_number(bits, 1):
        quotient += 1
    width = divisor.bit_length() - 1
    short_words = 2 ** (width + 1) - divisor
    remainder = _read_number(bits, width)
    if remainder >= short_words:
        remainder = 2 * remainder + _read_number(bits, 1) - short_words
    return quotient * divisor + remainder


def _write_number(number: int, width: int) -> str:
    return f"{number:0{width}b}" if width else ""


def _read_number(bits: Iterator[str], width: int) -> int:
    digits = "".join(islice(bits, width))
    if len(digits) < width:
        raise ValueError("The message ends in the middle of a number: pass all that `encode` wrote.")
    return int(digits or "0", 2)
