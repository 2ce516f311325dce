"""Keeps the library's work and the user's random state apart."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 64  # longer containers hold data, not generators


def derive_seed(seed: int, *stream: int) -> int:
    """Independent seeds for different streams. 32 bits, since the CPU generator ignores the rest."""
    return int(np.random.SeedSequence(int(seed) % 2**64, spawn_key=stream).generate_state(1)[0])


def seeded(seed: int, *stream: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *stream))


def find_generators(owner: Any, depth: int = _SEARCH_DEPTH) -> list[Any]:
    """The random generators that a dataset, a transform or a data module keeps as attributes."""
    if isinstance(owner, (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)):
        return [] if isinstance(owner, random.SystemRandom) else [owner]
    if depth == 0 or isinstance(owner, (torch.Tensor, type, type(torch))):
        return []
    if isinstance(owner, (dict, list, tuple)):
        if len(owner) > _SEARCH_WIDTH:
            return []
        children = list(owner.values() if isinstance(owner, dict) else owner)
    else:
        children = [value for name, value in getattr(owner, "__dict__", {}).items() if not name.endswith("trainer")]
        children += [getattr(owner, "__self__", None)] if callable(owner) else []
    return [found for child in children for found in find_generators(child, depth - 1)]


def _reseed(generator: Any, seed: int) -> Callable[[], object]:
    """Seeds a generator of any library, and returns what restores it."""
    if isinstance(generator, torch.Generator):
        restore = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
        return restore
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        state, bits.state = bits.state, type(bits)(seed).state
        return partial(setattr, bits, "state", state)
    numpy_like = hasattr(generator, "get_state")
    saved = generator.get_state() if numpy_like else generator.getstate()
    generator.seed(seed)
    return partial(generator.set_state if numpy_like else generator.setstate, saved)


@contextmanager
def isolated(seed: int = 0, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Runs with autograd on, autocast off and every random generator seeded; restores all of it, even on Ctrl-C."""
    on_devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        for generator in (torch.default_generator, *on_devices, np.random, random, *generators):
            stack.callback(_reseed(generator, seed % 2**32))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda") if on_devices else ("cpu",):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
