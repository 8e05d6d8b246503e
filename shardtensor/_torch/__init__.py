"""The private torch APIs behind the tensor and its dispatch."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import is_non_overlapping_and_dense_or_false as _is_dense
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode"]

no_function_handlers = torch._C.DisableTorchFunction
no_subclass_function_handlers = torch._C.DisableTorchFunctionSubclass
no_autocast = torch._C._DisableAutocast
no_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad = torch._C._any_requires_grad
is_autocasting = torch._C._is_any_autocast_enabled
softmax_backward = torch.ops.aten._softmax_backward_data
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass


def copy_geometry(wrapper: Tensor, source: Tensor) -> None:
    """Give one storage-less wrapper the shape and strides of another."""
    with torch._C._DisableTorchDispatch(), no_autograd(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        wrapper.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def all_to_all(buffer: Tensor, received: Sequence[int], sent: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Start the collective. Its result must go through ``wait``."""
    return torch.ops._c10d_functional.all_to_all_single(buffer, received, sent, group.group_name)


def all_gather(row: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's row. On an accelerator the stream waits for them, and the host does not."""
    # The variant without `out` takes a path of gloo's that reads a CUDA tensor's memory from the host.
    gather = torch.ops._c10d_functional.all_gather_into_tensor_out
    return wait(gather(row[None], group.size(), group.group_name, out=row.new_empty(group.size(), *row.shape)))


class unobserved:
    """A scope for work on plain tensors that no mode, transform, autocast or autograd sees."""

    __slots__ = ("_handlers", "_keys")

    def __enter__(self) -> None:
        self._handlers, self._keys = no_function_handlers(), torch._C._ExcludeDispatchKeyGuard(_OBSERVERS)
        self._handlers.__enter__()
        self._keys.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._keys.__exit__(*error)
        self._handlers.__exit__(*error)


_OBSERVERS = functools.reduce(
    torch._C.DispatchKeySet.add,
    (
        *(DispatchKey.PythonTLSSnapshot, DispatchKey.PythonDispatcher, DispatchKey.AutogradFunctionality),
        *(DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA, DispatchKey.AutocastXPU),
        *(DispatchKey.FuncTorchDynamicLayerFrontMode, DispatchKey.FuncTorchDynamicLayerBackMode),
    ),
    torch._C.DispatchKeySet(DispatchKey.Python),
)


def allows_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a ``torch.func`` transform is running, or one of the tensors has a forward-mode tangent."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def wait(incoming: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(incoming)


@contextmanager
def lazy_conjugation() -> Iterator[None]:
    """A scope in which kernels honour ``conj()`` again. Python dispatch turns that off, and some rely on it."""
    guard = torch._C._SetExcludeDispatchKeyGuard
    with guard(DispatchKey.Conjugate, False), guard(DispatchKey.Negative, False):
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """The number that the next autograd node will get. Nodes are numbered in the order in which they are made."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def checkpoint_region() -> object:
    """An object that identifies the running activation checkpoint, or None outside any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def pop_mode(mode_type: type) -> TorchDispatchMode | None:
    """Take the innermost dispatch mode off the stack, if it has this type."""
    depth = torch._C._len_torch_dispatch_stack()
    if depth and isinstance(torch._C._get_dispatch_stack_at(depth - 1), mode_type):
        return torch._C._pop_torch_dispatch_stack(None)
    return None


def has_mode(mode_type: type) -> bool:
    depth = torch._C._len_torch_dispatch_stack()
    return any(isinstance(torch._C._get_dispatch_stack_at(place), mode_type) for place in range(depth))


def runs_plainly(allowed_mode: type) -> bool:
    """Whether no transform, forward-mode gradient or dispatch mode of another type would want to see an op."""
    depth = torch._C._len_torch_dispatch_stack()
    if depth > 1 or (depth and not isinstance(torch._C._get_dispatch_stack_at(0), allowed_mode)):
        return False
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def push_mode(mode: TorchDispatchMode) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def call_with_handlers(function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    """Run a Python-level torch function, past its own override check, with handlers on for the calls inside."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    # Older torch has no such call: run the same code with a check that never fires.
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = types.FunctionType(function.__code__, function.__globals__ | checks, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy(*args, **kwargs)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own definition of an op in terms of others, which autograd would have applied."""
    key, has_kernel = DispatchKey.CompositeImplicitAutograd, torch._C._dispatch_has_kernel_for_dispatch_key
    # Some, such as silu_backward, have a real kernel too, which takes a fraction of the memory.
    if (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), key)
        and not has_kernel(op.name(), DispatchKey.CPU)
    ):
        return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return decomposition_table.get(op)


def all_aten_ops() -> list[OpOverload]:
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    parts = (name.partition(".") for name in sorted(names))
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts]


def is_dense(tensor: Tensor) -> bool:
    return bool(_is_dense(tensor))


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def gradient_hooks(tensor: Tensor) -> Any:
    """The tensor's ordered dict of hooks, or None."""
    return tensor._backward_hooks


def memory_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_only_user_of_memory(tensor: Tensor) -> bool:
    """Whether no other tensor shares its storage. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2


@contextmanager
def outside_selective_checkpoints() -> Iterator[None]:
    """Take off the stack the modes with which selective checkpointing replays ops by their order."""
    stack = [torch._C._get_dispatch_stack_at(depth) for depth in range(torch._C._len_torch_dispatch_stack())]
    places = [depth for depth, mode in enumerate(stack) if type(mode).__module__ == "torch.utils.checkpoint"]
    above = stack[places[0] :] if places else []
    others = [mode for mode in above if type(mode).__module__ != "torch.utils.checkpoint"]
    _replace_modes(len(above), others)
    try:
        yield
    finally:
        _replace_modes(len(others), above)


def _replace_modes(count: int, modes: Sequence[TorchDispatchMode]) -> None:
    for _ in range(count):
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        push_mode(mode)
