"""A second torch device for a machine without a GPU. It computes on the CPU, under CUDA's rules.

- An operation refuses a mix of its tensors and the CPU's, but for scalars, indices and copies.
- NumPy cannot read its tensors.
- `torch.autocast` casts as it does on CUDA.
- It can be made to run out of memory.

torch has one slot for such a device, and cannot empty it again. So call `install` only in a process of its own.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

NAME = "second"
aten = torch.ops.aten

_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These have no tensor among their arguments, so no tensor of ours would see them.
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.linspace.default,
)
# The part of CUDA's autocast lists that the policies meet.
_AUTOCAST_LOWERS = (
    aten.linear.default,
    aten.matmul.default,
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.baddbmm.default,
    aten.einsum.default,
    aten.conv2d.default,
    aten.scaled_dot_product_attention.default,
)
_AUTOCAST_WIDENS = (
    aten.layer_norm.default,
    aten.group_norm.default,
    aten.softmax.int,
    aten.log_softmax.int,
    aten.exp.default,
    aten.log.default,
    aten.pow.Tensor_Scalar,
    aten.rsqrt.default,
    aten.mse_loss.default,
)


@dataclass
class Memory:
    """The device runs out of memory when an operation's result is larger than `limit`. Sizes are in bytes."""

    limit: float = math.inf
    largest: int = 0

    def claim(self, size: int) -> None:
        """Take note of a new result, or refuse it."""
        if size > self.limit:
            raise torch.OutOfMemoryError(f"The {NAME} device is out of memory. Tried to allocate {size} bytes.")
        self.largest = max(self.largest, size)


memory = Memory()


class DeviceTensor(Tensor):
    """Tells torch that it is on the second device, and keeps its numbers in the CPU tensor `host`."""

    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor) -> "DeviceTensor":
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls,
                host.shape,
                strides=host.stride(),
                storage_offset=host.storage_offset(),
                dtype=host.dtype,
                device=torch.device(NAME, 0),
            )
        tensor.host = host
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.host} on the {NAME} device"

    def tolist(self) -> Any:
        """Return the numbers, as a CUDA tensor does."""
        return self.host.tolist()

    @property
    def data(self) -> Tensor:
        """The same numbers, outside autograd. Setting it must replace `host` too."""
        return DeviceTensor(self.host)

    @data.setter
    def data(self, other: Tensor) -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.host = _host(other)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return _run(op, *args, **(kwargs or {}))


@functools.cache
def install() -> torch.device:
    """Register the device with torch, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)  # autograd has no worker thread for it
    for op in _FACTORIES:
        _library().impl(op, functools.partial(_run, op), "PrivateUse1")
    _library().impl("_copy_from", _copy, "PrivateUse1")
    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in _AUTOCAST_LOWERS:
        _library().impl(op, functools.partial(_autocast, op, None), "AutocastPrivateUse1")
    for op in _AUTOCAST_WIDENS:
        _library().impl(op, functools.partial(_autocast, op, torch.float32), "AutocastPrivateUse1")
    return torch.device(NAME, 0)


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def device(self, index: Any) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()


@functools.cache  # a library's kernels last only as long as it does
def _library(namespace: str = "aten") -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run one operation on the CPU tensors behind its arguments."""
    if op.overloadpacket is aten.to:  # in inference mode it arrives whole
        return op.decompose(*args, **kwargs)
    if op.overloadpacket in _TAKE_HOST_INDICES:
        _map(functools.partial(_refuse_host, op), (args[0], args[2:]))
    elif op is not aten.copy_.default:
        _map(functools.partial(_refuse_host, op), (args, list(kwargs.values())))

    target = kwargs.get("device")
    leaves = target is not None and torch.device(target).type != NAME
    if target is not None and not leaves:
        kwargs["device"] = "cpu"
    given: dict[int, Tensor] = {}

    def unwrap(tensor: Tensor) -> Tensor:
        given[id(_host(tensor))] = tensor
        return _host(tensor)

    def wrap(host: Tensor) -> Tensor:
        argument = given.get(id(host))
        if op._schema.is_mutable and argument is not None and argument.shape == host.shape:
            return argument
        if not op.is_view:
            memory.claim(host.nbytes)
        return DeviceTensor(host)

    result = op(*_map(unwrap, args), **{name: _map(unwrap, value) for name, value in kwargs.items()})
    return result if leaves else _map(wrap, result)


def _autocast(op: Any, dtype: torch.dtype | None, *args: Any, **kwargs: Any) -> Any:
    """Run an operation with its floating-point arguments in `dtype`, or else in autocast's own."""

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.device.type == NAME
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else tensor

    key = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return op(*_map(cast, args), **{name: _map(cast, value) for name, value in kwargs.items()})


def _refuse_host(op: Any, tensor: Tensor) -> None:
    if tensor.ndim > 0 and not isinstance(tensor, DeviceTensor):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and {tensor.device}.")


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    _host(target).copy_(_host(source))
    return target


def _host(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [_map(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map(function, item) for item in value)
    return value
