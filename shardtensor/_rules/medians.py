"""Medians, ``kthvalue`` and ``mode``. Where no other dim can be cut instead, the ranks search by counting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.movement import move
from shardtensor._dispatch.equations import term
from shardtensor._dispatch.registry import handler, rule
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.reductions import own_shard
from shardtensor._rules.sorting import has_few_long_rows, row_by_row
from shardtensor._rules.trading import in_slices
from shardtensor._tensor.local import whole
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten

#: For each dtype that can be searched, the integers that have its bits.
_BITS = {
    **{dtype: dtype for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)},
    **{torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64},
}
#: Given how many elements there are and how many of them are not NaN, which smallest one is wanted, from 1.
Which = Callable[[int, Tensor], Tensor]


@rule(aten.median.dim, aten.nanmedian.dim, aten.mode.default, reshards=True)
def pick_from_whole_dim(x: Tensor, dim: int = -1, keepdim: bool = False) -> str:
    return f"{term(x.ndim, [dim])}->{term(x.ndim, [dim], () if keepdim else [dim])}"


@rule(aten.kthvalue.default, reshards=True)
def kthvalue_of_whole_dim(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> str:
    return pick_from_whole_dim(x, dim, keepdim)


def _middle(length: int, numbers: Tensor) -> Tensor:
    return torch.where(numbers < length, numbers + 1, (length + 1) // 2)  # One NaN makes the median NaN.


def _middle_of_numbers(length: int, numbers: Tensor) -> Tensor:
    return ((numbers + 1) // 2).clamp(min=1)


def _count(mask: Tensor, spec: ShardTensorSpec) -> Tensor:
    """How many elements are true, on all ranks together."""
    terms = ShardTensorSpec.whole(spec.grid, ()).with_partial(spec.cut_axes)
    return move(mask.count_nonzero(), terms, terms.summed)


def _in_order(bits: Tensor) -> Tensor:
    """From the bits of floats to integers in the same order, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _search(x: Tensor, which: Which) -> tuple[Tensor, Tensor]:
    """The wanted value, found by halving its range once for each bit; and which of the equal ones it is, from 1."""
    (local, spec), bits, is_float = own_shard(x), _BITS[x.dtype], x.is_floating_point()
    numbers = _count(local == local, spec)
    k = which(x.numel(), numbers)
    if is_float:
        low, high = (_in_order(local.new_full((), end).view(bits)) for end in (-torch.inf, torch.inf))
    else:
        low, high = (local.new_full((), end) for end in (torch.iinfo(bits).min, torch.iinfo(bits).max))

    def value_at(key: Tensor) -> Tensor:
        return _in_order(key).view(x.dtype) + 0 if is_float else key  # Adding makes -0.0 into 0.0.

    for _ in range(8 * x.itemsize):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_enough = _count(local <= value_at(middle), spec) >= k
        low, high = low.where(is_enough, middle + 1), middle.where(is_enough, high)
    value = value_at(high)
    smaller = numbers.where(k > numbers, _count(local < value, spec))
    return value.masked_fill(k > numbers, torch.nan) if is_float else value, k - smaller


def _search_with_index(which: Which, row: Tensor) -> tuple[Tensor, Tensor]:
    """Of equal values, the index is that which a stable sort would put there."""
    value, turn = _search(row, which)
    is_equal = (row == value) | (row.isnan() & value.isnan())
    return value, (is_equal.cumsum(0) < turn).sum()


def _of_all(op: Any, which: Which, x: ShardTensor) -> Tensor:
    if x.nbytes < LARGE:
        return op(whole(x))
    return _search(x, which)[0] if x.dtype in _BITS else NotImplemented


def _along(op: Any, which: Which | None, x: ShardTensor, dim: int = -1, keepdim: bool = False) -> Any:
    if which and x.dtype in _BITS and has_few_long_rows(x, dim):
        results = row_by_row(functools.partial(_search_with_index, which), x, dim)
    else:
        results = in_slices(lambda part: op(part, dim=dim, keepdim=True), [dim], x)
    return results if keepdim or results is NotImplemented else tuple(each.squeeze(dim) for each in results)


@handler(aten.kthvalue.default)
def kthvalue(x: ShardTensor, k: int, *args: Any) -> Any:
    return _along(functools.partial(torch.kthvalue, k=k), lambda _, numbers: torch.full_like(numbers, k), x, *args)


handler(aten.mode.default)(functools.partial(_along, aten.mode.default, None))
for _packet, _which in ((aten.median, _middle), (aten.nanmedian, _middle_of_numbers)):
    handler(_packet.default)(functools.partial(_of_all, _packet.default, _which))
    handler(_packet.dim)(functools.partial(_along, _packet.dim, _which))
