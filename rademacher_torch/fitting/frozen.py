"""Runs the frozen modules of a model once for each batch, and reuses their outputs.

Until a forward pass first reads a trainable weight, it does the same on the same batch whatever those weights are.
So the calls up to there are recorded, and played back in order. All later calls run as usual.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rademacher_torch.runtime.memory import is_out_of_memory
from rademacher_torch.runtime.operations import intercepting, operands

MEMORY_BYTES = 2**30


@dataclass(frozen=True)
class Part:
    """The module called ``name``, or only the first ``layers`` of it if it is an ``nn.Sequential``."""

    name: str
    layers: int | None = None


class FrozenOutputs:
    """Keeps the outputs of ``parts``, in at most ``memory`` bytes. Batches that do not fit run in full every time.

    A part that is played back has no side effects, such as hooks that store its features. ``trunk.find_trunk`` chooses
    the parts for which that changes nothing. Frozen weights and buffers must keep their values while this is in use.

    >>> model = nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 1)).eval()
    >>> frozen, x = FrozenOutputs(model, [Part("0")]), torch.ones(2, 3)
    >>> for _ in range(2):
    ...     with frozen.reusing("first batch"):
    ...         outputs = model(x)
    >>> outputs.equal(model(x)), frozen.nbytes
    (True, 40)
    """

    def __init__(self, model: nn.Module, parts: Sequence[Part], memory: int = MEMORY_BYTES) -> None:
        self.nbytes = 0
        self._memory = memory
        self._model = model
        self._modules = {part: model.get_submodule(part.name) for part in parts if is_frozen(model, part)}
        self._training = [(module, module.training) for module in model.modules()] if self._modules else []
        self._calls: dict[Hashable, list[_Call]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._calls

    def parts_used(self, key: Hashable) -> list[Part]:
        """The parts that are played back for ``key``."""
        return list(dict.fromkeys(call.part for call in self._calls[key]))

    @contextmanager
    def reusing(self, key: Hashable) -> Iterator[None]:
        """For one forward pass. Equal keys must stand for the same batch, in the same precision."""
        if not self._modules or any(module.training != was for module, was in self._training):
            yield
        elif key in self._calls:
            with self._replacing_forward(_Playback(self._calls[key])):
                yield
        else:
            recording = _Recording(self._model, self._memory - self.nbytes)
            with self._replacing_forward(recording), intercepting(recording.watch):
                yield
            self._calls[key] = recording.calls
            self.nbytes += recording.nbytes

    @contextmanager
    def _replacing_forward(self, call: "_Recording | _Playback") -> Iterator[None]:
        with ExitStack() as undo:
            for part, module in self._modules.items():
                attributes = vars(module)
                if "forward" in attributes:
                    undo.callback(attributes.update, forward=attributes["forward"])
                else:
                    undo.callback(attributes.pop, "forward")
                attributes["forward"] = _forward_through(call, part, module)
            yield


def layers_of(model: nn.Module, part: Part) -> list[nn.Module]:
    module = model.get_submodule(part.name)
    if part.layers is not None and isinstance(module, nn.Sequential):
        return list(module)[: part.layers]
    return [module]


def is_frozen(model: nn.Module, part: Part) -> bool:
    return all(map(is_frozen_module, layers_of(model, part)))


def is_frozen_module(module: nn.Module) -> bool:
    """Nothing in it is trainable or in training mode."""
    if any(inner.training for inner in module.modules()):
        return False
    return not any(weight.requires_grad for weight in module.parameters())


def _forward_through(call: "_Recording | _Playback", part: Part, module: nn.Module) -> Callable[..., Any]:
    if part.layers is None or not isinstance(module, nn.Sequential):
        own_forward = module.forward
        return lambda *args, **kwargs: call(part, partial(own_forward, *args, **kwargs))
    layers = list(module)

    def forward(input: Any) -> Any:
        features = call(part, partial(_in_turn, layers[: part.layers], input))
        return _in_turn(layers[part.layers :], features)

    return forward


def _in_turn(layers: list[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


@dataclass(frozen=True)
class _Call:
    """A private copy of what a part returned, which may be any object, and the tensors inside it."""

    part: Part
    output: Any
    tensors: list[Tensor]

    @classmethod
    def of(cls, part: Part, output: Any) -> "_Call":
        copies: dict[int, Any] = {}
        output = copy.deepcopy(output, copies)
        return cls(part, output, [value for value in copies.values() if isinstance(value, Tensor)])

    @property
    def nbytes(self) -> int:
        sizes = {_address(tensor): tensor.untyped_storage().nbytes() for tensor in self.tensors}
        return sum(sizes.values())

    def fresh_output(self) -> Any:
        """Copied, because the model may change it in place."""
        return copy.deepcopy(self.output, {id(tensor): tensor.clone() for tensor in self.tensors})


class _Recording:
    """Keeps the outermost calls, until a trainable weight is read or an output cannot be kept."""

    def __init__(self, model: nn.Module, room: int) -> None:
        self.calls: list[_Call] = []
        self.nbytes = 0
        self._room = room
        self._trainable = {_address(weight) for weight in model.parameters() if weight.requires_grad and weight.numel()}
        self._is_inside = False
        self._has_ended = False

    def watch(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for tensor in operands([*args, *kwargs.values()]):
            if tensor.layout == torch.strided and _address(tensor) in self._trainable:
                self._has_ended = True
        return operation(*args, **kwargs)

    def __call__(self, part: Part, run: Callable[[], Any]) -> Any:
        if self._is_inside or self._has_ended:
            return run()
        self._is_inside = True
        try:
            output = run()
        finally:
            self._is_inside = False
        if not self._has_ended and not self._keep(part, output):
            self._has_ended = True
        return output

    def _keep(self, part: Part, output: Any) -> bool:
        try:
            call = _Call.of(part, output)
            nbytes = call.nbytes
        except Exception as error:  # any object may refuse to be copied
            if is_out_of_memory(error):
                raise
            return False
        if self.nbytes + nbytes > self._room or any(tensor.requires_grad for tensor in call.tensors):
            return False
        self.calls.append(call)
        self.nbytes += nbytes
        return True


class _Playback:
    def __init__(self, calls: list[_Call]) -> None:
        self._calls = iter(calls)

    def __call__(self, part: Part, run: Callable[[], Any]) -> Any:
        call = next(self._calls, None)
        if call is not None and call.part == part:
            return call.fresh_output()
        self._calls = iter(())
        return run()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
