"""Tracks what is computed from a rank's piece with its rim, since a weight that meets it gets a part of its gradient.

That part is refused, not summed: a plain tensor here may as well be this rank's own, and then a sum would be wrong.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardtensor import _torch
from shardtensor._base import context
from shardtensor._base.errors import ShardingError, user_line
from shardtensor._base.trees import map_tensors
from shardtensor._dispatch.registry import BACKWARD_ENTRIES
from shardtensor._torch import wrappers
from shardtensor._torch.subclasses import admit_to_compiled_code

#: The nodes of conversions from a ShardTensor, which know how their gradients lie on the mesh.
_CONVERSIONS = ("_ToLocalBackward", "_ToRegionsBackward")
_LISTS = (list, tuple)
_WRITES = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "imod")}


class Rim(Tensor):
    """A plain tensor that holds this rank's part of the domain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            given = [each for arg in (*args, *kwargs.values()) for each in (arg if type(arg) in _LISTS else [arg])]
            if not any(isinstance(each, Tensor) and not isinstance(each, Rim) and each.requires_grad for each in given):
                return super().__torch_function__(func, types, args, kwargs)
        return _call(func, types, args, kwargs)


def as_rim(piece: Tensor) -> Tensor:
    admit_to_compiled_code(Rim)
    return piece.as_subclass(Rim)


@wrappers.not_compiled
def _call(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not all(issubclass(Rim, kind) for kind in types):
        return NotImplemented
    if context.thread.working_locally:
        with _torch.no_subclass_function_handlers():
            return func(*args, **kwargs)
    if func is Tensor.__format__:  # Torch formats a number only for its own class.
        return format(args[0].as_subclass(Tensor), args[1])
    if func in BACKWARD_ENTRIES:  # Hooks on the way may use ShardTensors, whose handlers must stay on.
        return _torch.call_with_handlers(func, types, args, kwargs)
    if torch.is_grad_enabled():
        name = getattr(func, "__name__", "")
        targets = int(name in _WRITES or (name.endswith("_") and not name.endswith("__")))
        if targets and args and isinstance(args[0], Tensor) and _is_weight(args[0]) and not args[0].is_leaf:
            args[0].register_hook(functools.partial(_refuse, user_line()))
        args = (*args[:targets], *map_tensors(_guarded, args[targets:]))
        kwargs = {key: map_tensors(_guarded, value) for key, value in kwargs.items()}
    return super(Rim, Rim).__torch_function__(func, types, args, kwargs)


class _Refuse(Function):
    """The identity. Its backward runs only if the weight's gradient is wanted."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.line = user_line()
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _refuse(ctx.line)


def _refuse(line: str, *_: object) -> None:
    raise ShardingError(
        f"A weight is used on the result of halo_exchange, so each rank has only a part of its gradient\n  at {line}\n"
        "Write the stencil as a convolution, or pass the weight through ShardTensor.from_local with Replicate(), and "
        "then .to_local(grad_placements=...) with Partial() for each mesh axis that cuts the tensor."
    )


def _guarded(tensor: Tensor) -> Tensor:
    return _Refuse.apply(tensor) if _is_weight(tensor) else tensor


def _is_weight(tensor: Tensor) -> bool:
    """Whether its gradient reaches a plain leaf with no conversion on the way."""
    if isinstance(tensor, Rim) or not tensor.requires_grad:
        return False
    pending: list[Any] = [tensor.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen or node.name() in _CONVERSIONS:
            continue
        if hasattr(node, "variable"):
            return True
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
    return tensor.is_leaf
