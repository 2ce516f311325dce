"""Keeps the library's work and the user's random state apart."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_SEARCH_DEPTH = 8
_DATA_METHODS = ("__getitem__", "__iter__")
_SEARCH_WIDTH = 64  # longer containers hold data, not generators


def derive_seed(seed: int, *stream: int) -> int:
    """Independent seeds for different streams. 32 bits, since the CPU generator ignores the rest."""
    return int(np.random.SeedSequence(int(seed) % 2**64, spawn_key=stream).generate_state(1)[0])


def seeded(seed: int, *stream: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *stream))


def find_generators(owner: Any) -> list[Any]:
    """The random generators that an object holds, or that its code names: as attributes, globals or in closures."""
    found: dict[int, Any] = {}
    visited: set[int] = set()
    level = [owner]
    for _ in range(_SEARCH_DEPTH):
        level = list({id(each): each for each in level if id(each) not in visited}.values())
        visited.update(map(id, level))
        found |= {id(each): each for each in level if _is_generator(each)}
        level = [part for each in level for part in _parts(each)]
    return list(found.values())


def _is_generator(value: Any) -> bool:
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def _parts(owner: Any) -> list[Any]:
    if isinstance(owner, (torch.Tensor, np.ndarray, type, ModuleType, str, int, float)):
        return []
    if isinstance(owner, (dict, list, tuple)):
        return [] if len(owner) > _SEARCH_WIDTH else list(owner.values() if isinstance(owner, dict) else owner)
    if isinstance(owner, partial):
        return [owner.func, owner.args, owner.keywords]
    if isinstance(owner, MethodType):
        return [owner.__func__, owner.__self__]
    if isinstance(owner, FunctionType):
        named = [owner.__globals__[name] for name in owner.__code__.co_names if name in owner.__globals__]
        return [*named, owner.__defaults__, *_enclosed(owner)]
    attributes = [value for name, value in getattr(owner, "__dict__", {}).items() if not name.endswith("trainer")]
    return attributes + [getattr(type(owner), name, None) for name in _DATA_METHODS]


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not set yet
            yield cell.cell_contents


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


def _accelerator_in_use() -> str | None:
    """Asking an idle one for its random state would start it."""
    accelerator = None
    with suppress(RuntimeError):  # torch 2.6 raises where there is none
        accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "cpu":
        return None
    backend = torch.get_device_module(accelerator)
    is_in_use = getattr(backend, "is_initialized", backend.is_available)
    return accelerator.type if is_in_use() else None


def _reseed_accelerator(device_type: str, seed: int, restoring: ExitStack) -> None:
    backend = torch.get_device_module(device_type)
    if device_type != "cuda":
        restoring.callback(backend.set_rng_state, backend.get_rng_state())
        backend.manual_seed(seed)
        return
    # Seeding a CUDA generator, or setting its state, makes cuDNN draw a new dropout seed for the user's LSTM.
    for generator in backend.default_generators:
        restoring.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(seed))


@contextmanager
def isolated(seed: int = 0, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Runs with autograd on, autocast off and every random generator seeded; restores all of it, even on Ctrl-C."""
    seed %= 2**32
    with ExitStack() as stack:
        for generator in (torch.default_generator, np.random, random, *generators):
            stack.callback(_reseed(generator, seed))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if (device_type := _accelerator_in_use()) is not None:
            _reseed_accelerator(device_type, seed, stack)
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
