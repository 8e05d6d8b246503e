"""Repeating a call that needs no movement: run it on the shards, and wrap the results as they were last time.

Most calls of a model are such, and on small shards their cost is all Python's. Hence the flat style.
In the plan cache, a ``signature`` leads to how to wrap the results, to the plan of a view, or to None for no shortcut.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import _torch
from shardtensor._layout import strides
from shardtensor._layout.domain import current
from shardtensor._layout.plans import keep
from shardtensor._tensor.local import meet
from shardtensor._tensor.shards import Form, Shards
from shardtensor._tensor.tensor import ShardTensor

#: For each result, its form and its shard's strides.
Results = list[tuple[Form, tuple[int, ...]] | None]

_CONSTANTS = frozenset((int, bool, str, type(None), torch.dtype, torch.Size, torch.memory_format))


def signature(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...] | None, list[Tensor]]:
    """A call's key for shortcuts, or None if its arguments are too unusual; and its tensors."""
    key, tensors = [function, torch.get_default_dtype(), *kwargs], []
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is ShardTensor:
            if value._shards.domain is not current.domain:
                meet(value)
            key.append(value._shards.form)
            tensors.append(value)
        elif kind is Tensor or kind is nn.Parameter:
            if value.layout is not torch.strided or value.is_nested:
                return None, tensors
            key.append((value.shape, value.stride(), value.dtype))
            tensors.append(value)
        elif kind is float:
            key.append(float)
        elif kind in _CONSTANTS:
            key.append((kind, value))
        elif (kind is list or kind is tuple) and all(type(item) is int for item in value):
            key.append(tuple(value))
        else:
            return None, tensors
    return (current.domain, *key), tensors


def learn(key: tuple[Any, ...], result: Any) -> None:
    """Note the result of a call that was run on each rank's own shards, or None for a call that was not."""
    results = result if isinstance(result, tuple) else (result,)
    keep(key, None if result is None else [t if t is None else _expected(t._shards) for t in results])


def _expected(shards: Shards) -> tuple[Form, tuple[int, ...]]:
    return shards.form, shards.read().stride()


def take(results: Results, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        kwargs = {name: value._shards.read() if type(value) is ShardTensor else value for name, value in kwargs.items()}
    local = function(*[arg._shards.read() if type(arg) is ShardTensor else arg for arg in args], **kwargs)
    return tuple(map(_wrap, local, results)) if type(local) is tuple else _wrap(local, results[0])


def _wrap(local: Tensor, expected: tuple[Form, tuple[int, ...]] | None) -> ShardTensor | None:
    if expected is None:
        return None
    form, local_strides = expected
    if local.stride() != local_strides:
        local = strides.in_order(local, strides.order_of(form.strides))
    shards = Shards(local, form.spec, form.strides)
    if shards.dtype is form.dtype:
        shards.form = form
    tensor = _torch.make_wrapper(ShardTensor, form.spec.shape, form.strides, dtype=shards.dtype, device=shards.device)
    tensor._shards = shards
    return tensor
