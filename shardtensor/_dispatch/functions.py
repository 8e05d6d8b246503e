"""The function level, above autograd: calls that must be seen before torch decomposes them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import map_tensors, tensors_in
from shardtensor._dispatch.call import is_strided
from shardtensor._dispatch.registry import (
    BACKWARD_ENTRIES,
    function_handlers,
    has_own_backward,
    sparse_handlers,
    takes_dtensors,
)
from shardtensor._dispatch.scalars import across_meshes
from shardtensor._tensor import conversion as _conversion
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.local import rebind, whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import compiling
from shardtensor._torch.tracing import concrete, is_tracing


def _has_dtensor(values: Any) -> bool:
    for value in values:
        if (kind := type(value)) is not ShardTensor and (
            issubclass(kind, DTensor) or ((kind is list or kind is tuple) and _has_dtensor(value))
        ):
            return True
    return False


def dispatch(func: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_tracing() and func not in BACKWARD_ENTRIES:
        args, kwargs = concrete(args), {name: concrete(value) for name, value in kwargs.items()}
    if (_has_dtensor(args) or (kwargs and _has_dtensor(kwargs.values()))) and func not in takes_dtensors:
        return _with_dtensors(func, args, kwargs)
    if func in sparse_handlers and (result := sparse_handlers[func](func, *args, **kwargs)) is not NotImplemented:
        return result
    if handler := function_handlers.get(func):
        tensors = tensors_in([*args, *kwargs.values()])
        with _torch.no_function_handlers():
            for tensor in tensors:
                watch(tensor)
            is_declined = func in has_own_backward and _torch.is_transformed(tensors)
        if func in BACKWARD_ENTRIES or (all(map(is_strided, tensors)) and not is_declined):
            result = handler(func, types, args, kwargs)
            if result is not NotImplemented:
                return result
    try:
        with _torch.no_subclass_function_handlers():
            return func(*args, **kwargs)
    except RuntimeError as error:
        if "data is not allocated" not in str(error):
            raise
    return _with_plain_integers(func, args, kwargs)


def _with_plain_integers(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A few functions read lengths or positions straight from a tensor's memory, which a wrapper does not have."""

    def gather(tensor: Tensor) -> Tensor:
        is_listed = isinstance(tensor, ShardTensor) and tensor.ndim <= 1 and not tensor.is_floating_point()
        return tensor.full_tensor() if is_listed else tensor  # type: ignore[attr-defined]

    rest, named = map_tensors(gather, args[1:]), {key: map_tensors(gather, value) for key, value in kwargs.items()}
    try:
        with _torch.no_subclass_function_handlers():
            return func(*args[:1], *rest, **named)
    except RuntimeError as error:
        if "data is not allocated" not in str(error):
            raise
        raise ShardingError(
            f"{getattr(func, '__name__', func)} reads a tensor's memory directly, and no rank has all of a sharded "
            "tensor's. Pass .to_local() or .full_tensor(), or wrap the call in shardtensor.local_map."
        ) from None


def _with_dtensors(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """DTensor's own rules assume its cuts, so they never see a ShardTensor: its tensors become ours."""
    name = getattr(func, "__name__", "")
    writes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED
    target = kwargs.get("out", args[0] if writes_first else None)
    if fit := across_meshes(tensors_in([*args, *kwargs.values()]), target):
        return func(*map_tensors(fit, args), **{key: map_tensors(fit, value) for key, value in kwargs.items()})

    def convert(tensor: Tensor) -> Tensor:
        return _conversion.from_dtensor(tensor) if isinstance(tensor, DTensor) else tensor

    if isinstance(target, DTensor):
        is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in([*args, *kwargs.values()]))
        if is_tracked or convert(target).placements != target.placements:  # type: ignore[attr-defined]
            raise ShardingError(
                f"{name} cannot write a ShardTensor into this DTensor. Call .to_dtensor() on the value."
            )
    result = func(*map_tensors(convert, args), **{key: map_tensors(convert, value) for key, value in kwargs.items()})
    return target if isinstance(target, DTensor) and result is not None else result


_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")}


def _handles(*funcs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        function_handlers.update(dict.fromkeys(funcs, handler))
        return handler

    return register


_handles(F.multi_head_attention_forward)(_torch.call_with_handlers)


@_handles(F.interpolate)
def _interpolate(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The compiler would turn this into indexing, whose traffic depends on values."""
    with compiling.no_python_rewrites(), _torch.no_subclass_function_handlers():
        return func(*args, **kwargs)


@_handles(Tensor.tolist)
def _to_python(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    with _context.local_work():
        return func(args[0].full_tensor(), *args[1:], **kwargs)


@_handles(Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__, Tensor.__bool__)
def _to_number(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """``torch.tensor([x, y])`` asks for these with Python dispatch turned off."""
    with _context.local_work(), _torch.no_function_handlers():
        return func(whole(args[0])) if args[0].numel() == 1 else NotImplemented


@_handles(Tensor.__format__)
def _format(func: Any, types: Any, args: Any, kwargs: Any) -> str:
    tensor, style = args
    return format(tensor.item(), style) if tensor.ndim == 0 else format(repr(tensor), style)


@_handles(Tensor.__deepcopy__)
def _deepcopy(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    tensor, memo = args
    if not tensor.is_leaf:
        raise RuntimeError(
            "Only tensors that are leaves of the autograd graph can be deep-copied. Call .detach() first."
        )
    result = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    result.grad = copy.deepcopy(tensor.grad, memo)
    attributes = {name: value for name, value in vars(tensor).items() if name != "_shards"}
    vars(result).update(copy.deepcopy(attributes, memo))
    return result


@_handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(func: Any, types: Any, args: Any, kwargs: Any) -> None:
    tensor, data = args
    if not isinstance(tensor, ShardTensor):
        raise ShardingError("A plain tensor's .data cannot be sharded. Replace the tensor, or assign .full_tensor().")
    if not isinstance(data, ShardTensor):
        spec = tensor.spec.summed
        data = _conversion.reshard(
            data.detach(), spec if data.shape == spec.shape else spec.whole(spec.grid, data.shape)
        )
    with _torch.no_subclass_function_handlers():
        func(tensor, data)
        rebind(tensor, data)


@_handles(Tensor.__reduce_ex__, Tensor.__dlpack__)
def _refuse_export(func: Any, types: Any, args: Any, kwargs: Any) -> None:
    raise ShardingError(
        "A ShardTensor cannot be pickled, saved or exported: this rank holds only part of it. "
        "Use shardtensor.materialize() for the whole, or .to_local() for the part."
    )
