"""Memory order: the dims of a tensor from outermost to innermost."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Order = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def order_of(strides: tuple[int, ...]) -> Order:
    """The memory order that these strides describe. Broadcast dims keep their place."""
    stored = iter(sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim]))
    return tuple(next(stored) if stride else dim for dim, stride in enumerate(strides))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    return _dense_strides(tuple(shape), tuple(order or ()))


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: tuple[int, ...], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def empty(shape: Sequence[int], order: Sequence[int] | None, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_strided(shape, dense_strides(shape, order), dtype=dtype or like.dtype, device=like.device)


def in_order(tensor: Tensor, order: Order) -> Tensor:
    """The tensor itself if it is dense in this order, or else a copy that is."""
    if tensor.stride() == dense_strides(tensor.shape, order):
        return tensor
    return tensor if tensor.permute(order).is_contiguous() else empty(tensor.shape, order, tensor).copy_(tensor)


def canonical(tensor: Tensor, order: Order) -> Tensor:
    """A view of the same memory. If it is dense, even dims of length one get their usual strides."""
    dense = dense_strides(tensor.shape, order)
    if tensor.stride() == dense or not tensor.permute(order).is_contiguous():
        return tensor
    return tensor.as_strided(tensor.shape, dense).detach()


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of old and of new dims that hold the same elements. Dims of length one are left out."""
    olds, news = ([dim for dim, length in enumerate(shape) if length != 1] for shape in (old, new))
    while olds:
        group: tuple[list[int], list[int]] = [olds.pop(0)], [news.pop(0)]
        while (excess := math.prod(old[d] for d in group[0]) - math.prod(new[d] for d in group[1])) != 0:
            group[excess > 0].append((news if excess > 0 else olds).pop(0))
        yield group
