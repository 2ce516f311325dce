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
from torch.utils._python_dispatch import TorchDispatchMode

from rademacher_torch.certificates.chain import ACTIVATION_POSITIONS, Chain, fills_storage
from rademacher_torch.certificates.conditions import run_batch
from rademacher_torch.data.batches import Batch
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
            names = self._origin(tensor).trained | ({name} if name in trained else set())
            self._origins[_storage(tensor)] = _Origin(names, varies=False, stored=True)
        trained_ids = {id(tensors[name]) for name in trained}
        self._modules: dict[nn.Module, tuple[str, bool]] = {}
        for name, module in replica.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                is_trained = any(id(tensor) in trained_ids for tensor in (*module.parameters(), *module.buffers()))
                label = f"{f'layer {name!r}' if name else 'the forward of the model'} ({type(module).__name__})"
                self._modules[module] = (label, is_trained)

    def __call__(self, batch: Batch, count: int) -> Trace:
        with torch.no_grad(), self._following_layers(), _Exports(self._read_values), _Operations(self._run):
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
        return self._origin(tensor).stored and (
            fills_storage(tensor) or (tensor.dim() == 2 and fills_storage(tensor.T))
        )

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
        inputs = _tensors([*args, *kwargs.values()])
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
        for tensor in _tensors([result]):
            if operation._schema.is_mutable or _storage(tensor) not in input_storages:
                self._origins[_storage(tensor)] = _Origin(trained, varies, chain)
        return result

    def _run_trained(
        self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], trained: frozenset[str]
    ) -> tuple[Any, Chain | str]:
        name = operation.overloadpacket.__name__.removesuffix("_")
        varying = [tensor for tensor in _tensors([*args, *kwargs.values()]) if self._origin(tensor).varies]
        earlier = [self._origin(tensor).chain for tensor in varying]
        positions = [i for i in ACTIVATION_POSITIONS.get(name, ()) if len(varying) == 1 and args[i] is varying[0]]
        chain = None
        if positions and earlier[0] is None:
            chain = Chain.starting_at(varying[0])  # before the operation, which may overwrite the features
        elif positions and isinstance(earlier[0], Chain) and fills_storage(varying[0]):
            chain = earlier[0]
        result = operation(*args, **kwargs)
        if chain is not None and (chain := chain.extended(name, args, kwargs, positions[0], result)) is not None:
            return result, chain
        what = f"{name.strip('_')!r}" + " of two values that depend on the example" * (len(varying) > 1)
        here = f"{what} in {self._layers[-1][0]}, which depends on {listed(trained)}"
        return result, next((reason for reason in earlier if isinstance(reason, str)), here)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    if tensor.layout != torch.strided:
        raise ValueError(f"The model uses a sparse or jagged tensor, which cannot be traced. Make it dense. {COVERAGE}")
    return tensor.untyped_storage()


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, (list, tuple)) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


class _Operations(TorchDispatchMode):
    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


class _Exports(TorchFunctionMode):
    def __init__(self, report: Callable[[Sequence[Tensor]], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            self._report(args[:1])
        return func(*args, **(kwargs or {}))
