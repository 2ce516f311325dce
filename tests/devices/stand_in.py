"""An accelerator for torch's CPU build: tensors over host memory, under a GPU's rules on mixing devices.

Importing it patches torch for good, through private names of torch 2.13, so it needs a process of its own.
It has no fused recurrent cells, no autocast of its own, no cuDNN and no NCCL.
"""

import math
import sys
import weakref
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import _pytree, backend_registration

aten = torch.ops.aten
HOST = torch.device("cpu")
HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
GENERATOR = torch.Generator()

TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
WAIT_FOR_THE_DEVICE = {"_local_scalar_dense", "equal", "nonzero", "_unique2", "masked_select", "bincount"}
WITHOUT_A_HOST_KERNEL = {"copy_", "convolution", "convolution_backward"}


@dataclass
class Meter:
    """Memory in bytes. ``syncs`` and ``uploads`` count what the library causes, by its source line."""

    has_float64: bool = True
    limit: float = math.inf
    allocated: int = 0
    peak: int = 0
    syncs: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)

    def restart(self):
        self.peak = self.allocated
        self.syncs.clear()
        self.uploads.clear()

    def allocate(self, storage):
        if self.allocated + storage.nbytes() > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self.free, storage.nbytes())

    def free(self, size):
        self.allocated -= size


METER = Meter()


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def manual_seed(self, seed):
        GENERATOR.manual_seed(seed)

    manual_seed_all = manual_seed

    def synchronize(self, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def library_line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("rademacher_torch"):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}"


def relabelled(storage, device):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def host_view(tensor):
    if not is_on_device(tensor):
        return tensor
    storage = relabelled(tensor.untyped_storage(), HOST)
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def set_storage(tensor, storage, offset, like):
    operation = aten.set_.source_Storage_storage_offset
    return operation.redispatch(HOST_KEYS, tensor, storage, offset, like.shape, like.stride())


def adopt(tensor, host_tensor):
    """Makes ``tensor`` the owner of the host tensor's memory."""
    owner = host_tensor.untyped_storage()
    METER.allocate(owner)
    storage = relabelled(owner, DEVICE)
    storage.owner = owner
    return set_storage(tensor, storage, host_tensor.storage_offset(), host_tensor)


def onto_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not METER.has_float64 and library_line():
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    return adopt(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def check_devices(operation, name, args, tensors):
    if name in TAKE_HOST_INDICES:
        tensors = [each for each in (args[0], *args[2:3]) if isinstance(each, torch.Tensor)]
    is_mixed = any(tensor.dim() and not is_on_device(tensor) for tensor in tensors)
    needs_first = name in TAKE_HOST_INDICES or (operation._schema.is_mutable and name.endswith("_"))
    if is_mixed or (needs_first and isinstance(args[0], torch.Tensor) and not is_on_device(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def count_transfers(name, args):
    is_copy = name == "copy_"
    if name in WAIT_FOR_THE_DEVICE or (is_copy and not is_on_device(args[0])):
        counter, amount = METER.syncs, 1
    elif is_copy and not is_on_device(args[1]):
        counter, amount = METER.uploads, args[1].nbytes
    else:
        return
    if line := library_line():
        counter[line] += amount


def run_on_host(operation, name, args, kwargs):
    tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    count_transfers(name, args)
    if name != "copy_":
        check_devices(operation, name, args, tensors)
    views = {id(tensor): host_view(tensor) for tensor in tensors}
    for tensor in tensors:
        if is_on_device(tensor) and not tensor.numel():  # the kernel may resize it
            views[id(tensor)].set_(torch.empty(tensor.shape, dtype=tensor.dtype))

    def for_host(value):
        return HOST if isinstance(value, torch.device) else views.get(id(value), value)

    args, kwargs = _pytree.tree_map(for_host, (list(args), kwargs))
    for position, parameter in enumerate(operation._schema.arguments):
        if parameter.name == "generator" and parameter.kwarg_only and kwargs.get("generator") is None:
            kwargs["generator"] = GENERATOR
        is_number = position < len(args) and isinstance(args[position], (int, float))
        if is_number and str(parameter.type) == "Tensor" and not torch._C._should_allow_numbers_as_tensors(name):
            args[position] = torch.tensor(args[position])
    result = operation(*args, **kwargs)

    for tensor in tensors:
        if is_on_device(tensor) and views[id(tensor)].shape != tensor.shape:
            adopt(tensor, views[id(tensor)])
    written = {id(views[id(tensor)]): tensor for tensor in tensors} if operation._schema.is_mutable else {}
    return _pytree.tree_map(lambda value: written[id(value)] if id(value) in written else onto_device(value), result)


def kernel(operation, name, *args, **kwargs):
    with ExitStack() as stack:
        stack.enter_context(torch._C._DisableTorchDispatch())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
        stack.enter_context(torch._C._DisableAutocast())
        return run_on_host(operation, name, args, kwargs)


def resize(tensor, size, memory_format=None):
    with torch._C._DisableTorchDispatch():
        resized = torch.empty(size, dtype=tensor.dtype)
        if resized.nbytes + tensor.storage_offset() * tensor.itemsize > tensor.untyped_storage().nbytes():
            return adopt(tensor, resized)
        return set_storage(tensor, tensor.untyped_storage(), tensor.storage_offset(), resized)


def register_kernels(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or not (has_kernel(full_name, "CPU") or name in WITHOUT_A_HOST_KERNEL):
            continue
        if has_kernel(full_name, "CompositeImplicitAutograd") or has_kernel(full_name, "PrivateUse1"):
            continue
        operation = getattr(getattr(aten, name), overload or "default")
        if name == "resize_":
            library.impl(operation, resize, "PrivateUse1")
        elif operation.is_view or name in ("set_", "is_set_to"):
            library.impl(operation, partial(operation.redispatch, HOST_KEYS), "PrivateUse1")
        else:
            library.impl(operation, partial(kernel, operation, name), "PrivateUse1")


def copy_tensor(tensor, memo, original=torch.Tensor.__deepcopy__):
    if is_on_device(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return original(tensor, memo)


class AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=AnyGenerator):
    def __new__(cls, device=None):
        return torch._C.Generator()


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_settings():
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, accelerator=Accelerator())}


LIBRARY = torch.library.Library("aten", "IMPL")
register_kernels(LIBRARY)
torch.autograd.set_multithreading_enabled(False)
torch.Tensor.__deepcopy__ = copy_tensor
torch.Generator = Generator
