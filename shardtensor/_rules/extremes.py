"""Largest and smallest values, and their indices. NaN beats any number, and of equal values the first is taken."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.movement import move
from shardtensor._dispatch.equations import term
from shardtensor._dispatch.registry import handler, rule
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import LARGE
from shardtensor._rules.reductions import Dims, combined, own_shard, reduced_spec, register_reduction
from shardtensor._tensor.lazy import is_lazy
from shardtensor._tensor.local import assemble, fetch, global_indices
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten

#: ``topk`` computes a lazy shard in this many parts.
_PARTS = 8

register_reduction(aten.amax.default, aten.amin.default, aten.aminmax.default, aten.argmax.default, aten.argmin.default)
register_reduction(aten.max.default, aten.max.dim, aten.min.default, aten.min.dim)


def _worst(dtype: torch.dtype, largest: bool) -> float:
    if dtype.is_floating_point:
        return -torch.inf if largest else torch.inf
    if dtype == torch.bool:
        return not largest
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


def extreme(largest: bool, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    def reduce(local: Tensor, dims: list[int]) -> Tensor:
        if local.numel():
            return local.amax(dims) if largest else local.amin(dims)
        return local.new_full([n for d, n in enumerate(local.shape) if d not in dims], _worst(local.dtype, largest))

    pick = torch.maximum if largest else torch.minimum
    return combined(x, dim, keepdim, reduce, lambda best, other: pick(best, other.to(best.dtype), out=best))


def extreme_with_index(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    (local, spec), dim = own_shard(x), dim % x.ndim
    per_rank, length = reduced_spec(spec, [dim]), x.shape[dim]
    best = extreme(largest, x, dim, keepdim=True)
    index = torch.full(per_rank.local_shape, length, device=local.device)
    if local.shape[dim]:
        ours, place = local.max(dim, True) if largest else local.min(dim, True)
        is_best = (ours == fetch(best, per_rank.summed)) | ours.isnan()
        index = index.where(~is_best, global_indices(spec, dim, local.device).flatten()[place])
    first = move(index, per_rank, per_rank.summed, None, lambda a, b: torch.minimum(a, b, out=a))
    results = best, assemble(first, per_rank.summed)
    return results if keepdim else (results[0].squeeze(dim), results[1].squeeze(dim))


def index_of_extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return extreme_with_index(largest, x, dim, keepdim)[1]
    index = extreme_with_index(largest, x.reshape(-1), 0)[1]
    return index.view([1] * x.ndim) if keepdim else index


for _largest, _values, _both, _index in (
    (True, (aten.amax.default, aten.max.default), aten.max.dim, aten.argmax.default),
    (False, (aten.amin.default, aten.min.default), aten.min.dim, aten.argmin.default),
):
    handler(*_values)(functools.partial(extreme, _largest))
    handler(_both)(functools.partial(extreme_with_index, _largest))
    handler(_index)(functools.partial(index_of_extreme, _largest))


@handler(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return extreme(False, x, dim, keepdim), extreme(True, x, dim, keepdim)


@rule(aten.topk.default, reshards=True)
def topk_of_whole_dim(x: Tensor, k: int, dim: int = -1, *_: Any) -> str:
    return f"{term(x.ndim, [dim])}->{term(x.ndim, [dim])}"


@handler(aten.topk.default)
def topk(x: ShardTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Choose among each rank's own best values. Taking one more than ``k`` shows whether there are ties."""
    dim %= x.ndim
    if x.ndim > 1 and is_lazy(x) and x.nbytes >= LARGE:
        return _topk_by_rows(x, k, dim, largest, sorted)
    local, spec = own_shard(x)
    cut = spec.cuts[dim]
    assert cut is not None
    entries = spec.with_cuts({dim: Cut.from_lengths(cut.extents, [min(k + 1, length) for length in cut.lengths])})
    values, places = local.topk(entries.local_shape[dim], dim, largest)
    indices = global_indices(spec, dim, local.device).flatten()[places]
    values, indices = (move(ours, entries, entries.gathered([dim])) for ours in (values, indices))
    count = min(k + 1, x.shape[dim])
    values, places = values.topk(count, dim, largest)
    best = spec.gathered([dim]).sliced(dim, 0, count)
    values, indices = assemble(values, best), assemble(indices.gather(dim, places), best)
    # Only the kernel knows how it orders equals, so it is given whole rows unless that takes a large gather.
    if x.numel() > x.shape[dim] or x.nbytes < LARGE:
        is_tied = values.narrow(dim, 1, count - 1) == values.narrow(dim, 0, count - 1)
        if not sorted or is_tied.any() or values.isnan().any():
            return NotImplemented
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


def _topk_by_rows(x: ShardTensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    """A lazy value, such as the distances between all atoms, is never stored whole."""
    rows = max((other for other in range(x.ndim) if other != dim), key=lambda other: x.shape[other])
    cut, length = x._shards.spec.cuts[rows], x.shape[rows]
    step = math.ceil((max(cut.lengths) if cut else length) / _PARTS)
    parts = (x.narrow(rows, start, min(step, length - start)) for start in range(0, length, step))
    stored = (assemble(*own_shard(part)) for part in parts)
    values, indices = zip(*(part.topk(k, dim, largest, sorted) for part in stored), strict=True)
    return torch.cat(values, rows), torch.cat(indices, rows)
