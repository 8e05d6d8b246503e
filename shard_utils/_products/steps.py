"""Which torch calls can become a step of a recipe."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._products.recipes import Masked, Scaled, Step, unchanged


def _named(*names: str) -> list[Any]:
    return [getattr(owner, name) for name in names for owner in (Tensor, torch) if callable(getattr(owner, name, None))]


PERMUTATIONS = {*_named("permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims"), Tensor.mT.__get__}  # type: ignore[attr-defined]
RESHAPES = set(_named("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"))

_ARITHMETIC: dict[Any, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(_named("add", "add_", "__add__", "__radd__", "__iadd__"), operator.add),
    **dict.fromkeys(_named("sub", "sub_", "__sub__", "__isub__"), operator.sub),
    **dict.fromkeys(_named("mul", "mul_", "__mul__", "__rmul__", "__imul__"), operator.mul),
    **dict.fromkeys(_named("div", "div_", "true_divide", "__truediv__", "__itruediv__"), operator.truediv),
}
_MASKED_FILLS = set(_named("masked_fill", "masked_fill_"))
_IN_PLACE = set(
    _named("add_", "sub_", "mul_", "div_", "masked_fill_", "__iadd__", "__isub__", "__imul__", "__itruediv__")
)
_SOFTMAXES = {*_named("softmax"), F.softmax}
_CASTS = set(_named("to", "type_as", "float", "double", "half", "bfloat16"))
_TANHS = set(_named("tanh"))


class StepCall(NamedTuple):
    step: Step
    operand: Tensor | None = None
    softmax_dim: int | None = None
    in_place: bool = False


def _broadcasts_to(operand: Tensor, value: Tensor) -> bool:
    dims = zip(reversed(operand.shape), reversed(value.shape), strict=False)
    return (
        operand.layout == torch.strided
        and operand.ndim <= value.ndim
        and all(ours in (1, theirs) for ours, theirs in dims)
    )


def recognise(value: Tensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StepCall | None:
    """A call on a deferred ``value`` as a step, or None. Calls that torch would refuse are left to torch."""
    is_first, in_place = value is args[0], func in _IN_PLACE
    if func in _ARITHMETIC and len(args) == 2 and not kwargs and (is_first or not in_place):
        return _arithmetic(value, _ARITHMETIC[func], args[is_first], is_first, in_place)
    if not is_first:
        return None
    if func in _MASKED_FILLS and len(args) == 3 and isinstance(args[2], int | float):
        _, mask, fill = args
        if mask.dtype == torch.bool and _broadcasts_to(mask, value):
            torch.empty(1, dtype=value.dtype).fill_(fill)  # If it overflows the dtype, the error belongs to this call.
            return StepCall(Step(Masked(fill), value.dtype), mask, in_place=in_place)
    if func in _TANHS and len(args) == 1 and not kwargs:
        return StepCall(Step(torch.tanh, value.dtype))
    if func in _SOFTMAXES:
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if isinstance(dim, int) and -value.ndim <= dim < value.ndim and "out" not in kwargs:
            # Trying it on nothing gives the dtype, autocast included.
            dtype = func(_stand_in(value), *args[1:], **kwargs).dtype
            return StepCall(Step(torch.softmax, dtype), softmax_dim=dim)
    if func in _CASTS and not kwargs.keys() - {"dtype", "device"}:
        cast = func(
            _stand_in(value), *(_stand_in(arg) if isinstance(arg, Tensor) else arg for arg in args[1:]), **kwargs
        )
        if cast.dtype != value.dtype and cast.is_floating_point() and cast.device == value.device:
            return StepCall(Step(unchanged, cast.dtype))
    return None


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty([0] * tensor.ndim, dtype=tensor.dtype, device=tensor.device)


def _arithmetic(
    value: Tensor, op: Callable[[Any, Any], Any], other: Any, is_first: bool, in_place: bool
) -> StepCall | None:
    apply = op if is_first or op in (operator.add, operator.mul) else lambda x, other: op(other, x)
    if isinstance(other, int | float):
        if other and apply in (operator.mul, operator.truediv):
            return StepCall(Step(Scaled(other, apply is operator.truediv), value.dtype), in_place=in_place)
        return StepCall(Step(lambda x: apply(x, other), value.dtype), in_place=in_place)
    if not isinstance(other, Tensor) or other is value or other.is_complex() or not _broadcasts_to(other, value):
        return None
    if other.dtype == torch.bool and op is operator.sub:
        return None
    dtype = value.dtype if in_place or not other.ndim else torch.promote_types(value.dtype, other.dtype)
    return StepCall(Step(apply, dtype), other, in_place=in_place)
