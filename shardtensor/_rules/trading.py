"""Making dims whole for an op by cutting other dims instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._base.trees import tensors_in
from shardtensor._dispatch.call import to_meta
from shardtensor._dispatch.layouts import resized
from shardtensor._layout import strides
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.factories import empty_shards
from shardtensor._tensor.local import assemble, fetch

#: A trade holds about four copies of what it moves, so in this many slices it takes about one shard of memory.
_SLICES = 4


def traded(spec: ShardTensorSpec, whole: Sequence[int]) -> ShardTensorSpec:
    """A layout with these dims whole and no empty shards. An axis that no other dim is long enough for cuts none."""
    freed = [dim for dim, cut in enumerate(spec.cuts) if cut and (dim in whole or min(cut.lengths) == 0)]
    result = spec.summed.gathered(freed)
    for axis, side in spec.grid.sides(spec.axes_of(freed)).items():
        room = {dim: min(cut.lengths) if cut else n for dim, (n, cut) in enumerate(result.dims) if dim not in whole}
        if room and room[dim := max(room, key=room.__getitem__)] >= side:
            cut = result.cuts[dim] or Cut.balanced({}, result.shape[dim])
            result = result.with_cuts({dim: cut.subdivided({axis: side})})
    return result


def in_slices(function: Callable[..., Any], dims: Sequence[int], x: Any, *others: Tensor) -> Any:
    """``function(x, *others)`` along ``dims``, trading a slice at a time; or NotImplemented if that gains nothing.

    The function gets plain tensors and keeps the number of dims. All tensors agree in their other dims' lengths.
    """
    home, dims = x._shards.spec.summed, [dim % x.ndim for dim in dims]
    batch = max((dim for dim in range(x.ndim) if dim not in dims), key=lambda dim: x.shape[dim], default=None)
    if batch is None or x.nbytes < LARGE:
        return NotImplemented
    count = min(_SLICES, x.shape[batch] // math.prod(home.grid.sides(home.axes_of([*dims, batch])).values()))
    # Slices with a step are spread over the ranks as the whole is.
    slices = [(*[slice(None)] * batch, slice(start, None, count)) for start in range(count)]
    layouts = [traded(home.sliced(batch, start, x.shape[batch], count), dims) for start in range(count)]
    if count < 2 or any(spec.cut_axes != home.cut_axes for spec in layouts):
        return NotImplemented
    metas = tensors_in([function(*map(to_meta, (x, *others)))])
    outputs = [_empty_output(home, meta, dims, x.device) for meta in metas]
    for index, spec in zip(slices, layouts, strict=True):
        results = tensors_in([function(*(fetch(each[index], _like(spec, each.shape, dims)) for each in (x, *others)))])
        for output, meta in zip(outputs, metas, strict=True):
            output[index].copy_(
                assemble(results.pop(0), _like(spec, meta.shape, dims), strides.order_of(meta.stride()))
            )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _like(spec: ShardTensorSpec, shape: Sequence[int], dims: Sequence[int]) -> ShardTensorSpec:
    return spec.with_dims((shape[dim], None) if dim in dims else each for dim, each in enumerate(spec.dims))


def _empty_output(home: ShardTensorSpec, meta: Tensor, dims: Sequence[int], device: torch.device) -> Tensor:
    """Room for a result. It is cut as the input is, unless the op leaves one element of a dim."""
    is_reduced = any(meta.shape[dim] == 1 for dim in dims if home.cuts[dim])
    spec = resized(traded(home, dims) if is_reduced else home, meta.shape)
    return empty_shards(spec, meta.dtype, device, strides.order_of(meta.stride()))
