"""Follows a forward pass, operation by operation, to learn what the trained tensors compute.

Each tensor gets an `_Origin`. It is attached to the tensor's storage, so that views and in-place writes keep it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rademacher_torch.certificates.chain import ACTIVATION_POSITIONS, Chain, fills_storage
from rademacher_torch.certificates.conditions import run_batch
from rademacher_torch.data.batches import Batch
from rademacher_torch.runtime.operations import intercepting, may_write, operands
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import listed

COVERAGE = (
    "certify covers linear models, fully connected ReLU networks, and either as a head on frozen features (pass start "
    "and start_independent=True). For any other model use certify_rounded, or holdout_bound on unseen examples."
)
_EXPORTS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)  # they hand out values without being dispatched


@dataclass(frozen=True)
class _Origin:
    """With ``trained`` empty and ``varies`` set, the tensor is a feature: a fixed function of the example.

    Attributes:
        trained: The trained tensors that it depends on.
        varies: It may depend on the example.
        chain: How it follows from the features, or where that left the covered operations.
        stored: It is a parameter or buffer as the model holds it, and no result of an operation.
    """

    trained: frozenset[str] = frozenset()
    varies: bool = True
    chain: Chain | str | None = None
    stored: bool = False


@dataclass(frozen=True)
class Trace:
    outputs: Tensor
    targets: Any
    chain: Chain
    trained: frozenset[str]


class Tracer:
    """Runs batches through a replica, and refuses a model whose outputs are no `Chain`.

    Args:
        trained: The parameters and buffers that may depend on the examples.
    """

    def __init__(self, replica: ModelReplica, trained: Collection[str]) -> None:
        self._replica = replica
        self._origins: WeakKeyDictionary[torch.UntypedStorage, _Origin] = WeakKeyDictionary()
        self._layers = [("the predict adapter", True)]
        self._branch: str | None = None
        tensors = dict(replica.model.named_parameters()) | dict(replica.model.named_buffers())
        for name, tensor in tensors.items():
            names = self._origin(tensor).trained  # several tensors may share a storage
            if name in trained:
                names |= {name}
            self._origins[_storage(tensor)] = _Origin(names, varies=False, stored=True)
        trained_ids = {id(tensors[name]) for name in trained}
        self._modules: dict[nn.Module, tuple[str, bool]] = {}
        for name, module in replica.model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                continue
            is_trained = any(id(tensor) in trained_ids for tensor in (*module.parameters(), *module.buffers()))
            place = f"layer {name!r}" if name else "the forward of the model"
            self._modules[module] = (f"{place} ({type(module).__name__})", is_trained)

    def __call__(self, batch: Batch, count: int) -> Trace:
        with torch.no_grad(), self._following_layers(), _Exports(self._read_values), intercepting(self._run):
            outputs, targets = run_batch(self._replica, batch, count)
        origin = self._origin(outputs)
        if isinstance(origin.chain, str):
            raise ValueError(f"No norm bound covers {origin.chain}. {COVERAGE}")
        if self._branch is not None:
            raise ValueError(
                f"A tensor's values are read into Python in {self._branch}, so other examples may take another path "
                f"through the model. Move that code into the dataset or a frozen submodule. {COVERAGE}"
            )
        if origin.chain is None:
            raise ValueError(
                f"The outputs are not computed from both the inputs and trained weights of the model. {COVERAGE}"
            )
        if not fills_storage(outputs) or len(outputs) != count or len(origin.chain.features) != count:
            raise ValueError(
                f"The outputs {tuple(outputs.shape)} are not the whole result of trained layers that take one vector "
                f"for each example: they are sliced, transposed or computed for each position. {COVERAGE}"
            )
        return Trace(outputs, targets, origin.chain, origin.trained)

    def depends_on(self, tensor: Tensor) -> frozenset[str]:
        """The trained tensors that a tensor of the last trace was computed from."""
        return self._origin(tensor).trained

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether it is a parameter or buffer, whole and at most reshaped or transposed."""
        is_whole = fills_storage(tensor) or (tensor.dim() == 2 and fills_storage(tensor.T))
        return is_whole and self._origin(tensor).stored

    @contextmanager
    def _following_layers(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(self._enter_layer, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave_layer))
            yield

    def _enter_layer(self, module: nn.Module, inputs: Any) -> None:
        self._layers.append(self._modules[module])

    def _leave_layer(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self._layers.pop()

    def _origin(self, tensor: Tensor) -> _Origin:
        return self._origins.get(_storage(tensor), _Origin())

    def _read_values(self, tensors: Sequence[Tensor]) -> None:
        """Python can branch on such values unseen. That is harmless only where nothing trained is within reach."""
        label, is_trained = self._layers[-1]
        if any(origin.trained or (origin.varies and is_trained) for origin in map(self._origin, tensors)):
            self._branch = label

    def _run(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        inputs = operands([*args, *kwargs.values()])
        if torch.Tag.data_dependent_output in operation.tags:
            self._read_values(inputs)
        origins = [self._origin(tensor) for tensor in inputs]
        trained = frozenset[str]().union(*(origin.trained for origin in origins))
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        varies = is_random or not inputs or any(origin.varies for origin in origins)
        chain: Chain | str | None = None
        if trained and varies:
            result, chain = self._run_trained(operation, args, kwargs, trained)
        else:
            result = operation(*args, **kwargs)
        input_storages = [_storage(tensor) for tensor in inputs]
        for tensor in operands([result]):
            if may_write(operation) or _storage(tensor) not in input_storages:
                self._origins[_storage(tensor)] = _Origin(trained, varies, chain)
        return result

    def _run_trained(
        self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], trained: frozenset[str]
    ) -> tuple[Any, Chain | str]:
        name = operation.overloadpacket.__name__.removesuffix("_")
        varying = [tensor for tensor in operands([*args, *kwargs.values()]) if self._origin(tensor).varies]
        position = _activation_position(name, args, varying)
        # Taken before the operation, which may overwrite the features.
        before = None if position is None else self._chain_of(args[position])
        result = operation(*args, **kwargs)
        if position is not None and before is not None:
            after = before.extended(name, args, kwargs, position, result)
            if after is not None:
                return result, after
        return result, self._why_not_covered(name, varying, trained)

    def _chain_of(self, activation: Tensor) -> Chain | None:
        chain = self._origin(activation).chain
        if chain is None:
            return Chain.starting_at(activation)
        if isinstance(chain, Chain) and fills_storage(activation):
            return chain
        return None

    def _why_not_covered(self, name: str, varying: list[Tensor], trained: frozenset[str]) -> str:
        """Names the first operation on the way here that no bound covers."""
        for tensor in varying:
            earlier = self._origin(tensor).chain
            if isinstance(earlier, str):
                return earlier
        what = repr(name.strip("_"))
        if len(varying) > 1:
            what += " of two values that depend on the example"
        layer, _ = self._layers[-1]
        return f"{what} in {layer}, which depends on {listed(trained)}"


def _activation_position(name: str, args: Sequence[Any], varying: list[Tensor]) -> int | None:
    """Which argument is the one that depends on the example, if the operation is covered with it there."""
    if len(varying) == 1:
        for position in ACTIVATION_POSITIONS.get(name, ()):
            if args[position] is varying[0]:
                return position
    return None


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    if tensor.layout != torch.strided:
        raise ValueError(f"The model uses a sparse or jagged tensor, which cannot be traced. Make it dense. {COVERAGE}")
    return tensor.untyped_storage()


class _Exports(TorchFunctionMode):
    def __init__(self, report: Callable[[Sequence[Tensor]], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            self._report(args[:1])
        return func(*args, **(kwargs or {}))
