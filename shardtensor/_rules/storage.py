"""Ways to a tensor's memory. A ShardTensor has none of its own, so each is made to work or refused."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
import wrapt
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError, user_line
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.fallback import report_gather
from shardtensor._dispatch.registry import handler
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import storages
from shardtensor._torch.callers import called_from

aten = torch.ops.aten


def _refuse_memory(*_: Any, **__: Any) -> NoReturn:
    raise ShardingError(
        f"A ShardTensor has no memory to point to, share or save: each rank holds only part of it\n  at {user_line()}\n"
        "For a kernel, pass .to_local() or wrap the call in shardtensor.local_map. To save, as with safetensors, "
        "call shardtensor.materialize() on every rank first, or use shardtensor.checkpoint."
    )


class _NoMemory(torch.UntypedStorage):
    """A ShardTensor's storage. The compiler asks for it, and needs only its size and identity."""

    data_ptr = __getitem__ = __setitem__ = copy_ = fill_ = clone = resize_ = byteswap = _refuse_memory
    share_memory_ = _share_fd_cpu_ = _share_filename_cpu_ = _share_cuda_ = _write_file = __reduce__ = _refuse_memory

    def __repr__(self) -> str:
        return f"<the storage of a ShardTensor, which would take {self.nbytes()} bytes if it were whole>"

    __str__ = __repr__


def _untyped_storage(func: Any, types: Any, args: Any, kwargs: Any) -> torch.UntypedStorage:
    with _torch.no_subclass_function_handlers():
        storage = func(*args)
    storage.__class__ = _NoMemory
    return storage


def _data_ptr(*_: Any) -> int:
    """``dcp.async_save`` takes a null pointer as the sign of a tensor with no storage, and never follows it."""
    return 0 if called_from("torch.distributed.checkpoint", depth=10) else _refuse_memory()


def _no_cuda_array(*_: Any) -> NoReturn:
    """Callers probe for this attribute, so it must be missing rather than refused."""
    raise AttributeError("A ShardTensor has no __cuda_array_interface__. Pass .to_local() or .full_tensor().")


def _reported_whole(tensor: ShardTensor) -> Tensor:
    """A plain copy for a caller that may not know that it gathers."""
    spec = ShardTensorSpec.whole(tensor.spec.grid, tensor.shape)
    report_gather(Call(aten._to_copy.default, (tensor,), {}), tensor, spec, is_routine=True)
    return tensor.full_tensor()


def _to_numpy(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Torch's array shares the tensor's memory. This one cannot, so a write to it must fail rather than be lost."""
    tensor, *rest = args
    with local_work():
        whole = tensor.full_tensor() if func is Tensor.numpy else _reported_whole(tensor)
        array = func(whole, *rest, **kwargs)
    array.flags.writeable = array.flags.owndata  # A conversion to another dtype is a copy for torch too.
    return array


def _apply_(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """The function may have state, so every rank calls it on all the elements, in order."""
    tensor, *rest = args
    with local_work():
        values = tensor.spec.grid.agree(functools.partial(func, _reported_whole(tensor), *rest, **kwargs))
    return tensor.copy_(values)


def _refuse_sharded_data(tensor: Tensor, data: Tensor) -> None:
    if isinstance(data, ShardTensor) and not isinstance(tensor, ShardTensor):
        raise ShardingError(
            f"A plain tensor's .data cannot be a ShardTensor\n  at {user_line()}\n"
            "Assign .full_tensor() of the value, write it with .copy_(), or replace the tensor itself."
        )


def _can_assign_data(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return NotImplemented if isinstance(args[0], ShardTensor) else False


@handler(aten.record_stream.default, always=True, dynamic=True)
def record_stream(tensor: ShardTensor, stream: Any) -> None:
    for memory in tensor._shards.memory:
        aten.record_stream(memory, stream)


def _use_torch_backend(dispatch: Any) -> None:
    """opt_einsum picks a backend by the package that an operand's class is from, and NumPy if it knows none."""
    dispatch._aliases[ShardTensor.__module__.partition(".")[0]] = dispatch._aliases["torch"]


for _name in ("const_data_ptr", "storage", "share_memory_"):
    if hasattr(Tensor, _name):
        ShardTensor.register_function_handler(getattr(Tensor, _name), _refuse_memory)
ShardTensor.register_function_handler(Tensor.data_ptr, _data_ptr)
ShardTensor.register_function_handler(Tensor.untyped_storage, _untyped_storage)
ShardTensor.register_function_handler(Tensor.__cuda_array_interface__.__get__, _no_cuda_array)
ShardTensor.register_function_handler(Tensor.numpy, _to_numpy)
ShardTensor.register_function_handler(Tensor.__array__, _to_numpy)
ShardTensor.register_function_handler(Tensor.apply_, _apply_)
ShardTensor.register_function_handler(storages.can_assign_data, _can_assign_data)
storages.before_data_assignment(_refuse_sharded_data)
wrapt.register_post_import_hook(_use_torch_backend, "opt_einsum.backends.dispatch")
