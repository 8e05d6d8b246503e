"""Sorting along a cut dim. Another dim is cut instead; if there are too few rows for that, the ranks share each."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.movement import exchange, move
from shardtensor._communication.routing import swap
from shardtensor._dispatch.registry import handler, rule
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.along_dims import along
from shardtensor._rules.trading import in_slices
from shardtensor._tensor.local import assemble, fetch
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.tracing import is_tracing

aten = torch.ops.aten

#: With this many samples from each rank for each rank, none gets over 1 + 1/8 of an even share of a row.
_OVERSAMPLING = 8


@rule(aten.sort.default, aten.sort.stable, reshards=True)
def sort_of_whole_dim(x: Tensor, dim: int = -1, *_: Any, **__: Any) -> str:
    return along(x, dim)


@rule(aten.searchsorted.Tensor, reshards=True)
def searchsorted(boundaries: Tensor, values: Tensor, **_: Any) -> str:
    return "*,...,*->..." if boundaries.ndim == 1 else "..._,...v,..._->...v"


def has_few_long_rows(x: ShardTensor, dim: int) -> bool:
    """Whether giving each rank whole rows would leave some ranks with none, and others with much."""
    spec, length = x._shards.spec, x.shape[dim]
    ranks = math.prod(spec.grid.sides(spec.cut_axes).values())
    return x.numel() // length < ranks and length * x.itemsize >= LARGE


def row_by_row(function: Callable[[Any], tuple[Tensor, Tensor]], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The two results of a function of 1-D tensors, for each row along ``dim``."""
    x = x.movedim(dim, -1)
    results = [function(x[index]) for index in itertools.product(*map(range, x.shape[:-1]))]
    joined = (torch.stack(each) if len(each) > 1 else each[0] for each in zip(*results, strict=True))
    values, indices = (each.view(*x.shape[:-1], -1).movedim(-1, dim) for each in joined)
    return values, indices


@handler(aten.sort.default, aten.sort.stable)
def sort(x: ShardTensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    if is_tracing() or not has_few_long_rows(x, dim):  # What a sample sort sends depends on values.
        return in_slices(lambda part: part.sort(dim=dim, descending=descending, stable=bool(stable)), [dim], x)
    return row_by_row(functools.partial(_sample_sort, x._shards.spec.cut_axes, descending), x, dim)


def _from_each_rank(local: Tensor, cut: Cut, spec: ShardTensorSpec) -> Tensor:
    """The ranks' equally long 1-D tensors, end to end."""
    each = spec.with_cuts({0: Cut.from_lengths(cut.extents, [len(local)] * len(cut.parts))})
    return move(local, each, each.gathered([0]))


def _count_before(values: Tensor, indices: Tensor, value: Tensor, index: Tensor, descending: bool) -> Tensor:
    """How many elements a stable sort puts before this one. NaN counts as the largest value."""
    low, high = (value, values) if descending else (values, value)
    is_before = (low < high) | (high.isnan() & ~low.isnan())
    is_equal = (values == value) | (values.isnan() & value.isnan())
    return (is_before | (is_equal & (indices < index))).count_nonzero()


def _sample_sort(axes: tuple[int, ...], descending: bool, row: ShardTensor) -> tuple[Tensor, Tensor]:
    """A stable sort: samples of the ranks' sorted pieces decide which range of values goes to which rank."""
    grid = row._shards.spec.grid
    cut = Cut.balanced(grid.sides(axes), len(row))
    even, ranks, slot = ShardTensorSpec(grid, (len(row),), (cut,)), len(cut.parts), cut.slot(grid.coordinate)
    values, indices = fetch(row, even).sort(stable=True, descending=descending)
    indices += sum(cut.lengths[:slot])

    per_rank = _OVERSAMPLING * ranks
    picked = torch.arange(per_rank, device=values.device) * len(values) // per_rank
    samples, sample_indices = (_from_each_rank(each[picked], cut, even) for each in (values, indices))
    splitters = samples.argsort(stable=True, descending=descending)[per_rank::per_rank]
    bounds = [_count_before(values, indices, samples[i], sample_indices[i], descending) for i in splitters]
    ours = torch.stack([picked[0], *bounds, picked[0] + len(values)]).diff()
    counts = _from_each_rank(ours, cut, even).view(ranks, ranks).tolist()

    others = [axis for axis in range(len(grid.shape)) if axis not in axes]
    is_peer = [all(at[axis] == grid.coordinate[axis] for axis in others) for at in grid.coordinates]
    sent = [counts[slot][cut.slot(at)] * peer for at, peer in zip(grid.coordinates, is_peer, strict=True)]
    received = [counts[cut.slot(at)][slot] * peer for at, peer in zip(grid.coordinates, is_peer, strict=True)]
    values = swap(grid, values, sent, received)
    indices = swap(grid, indices, sent, received)
    values, order = values.sort(stable=True, descending=descending)
    indices = indices[order]
    del order

    by_value = even.with_cuts({0: Cut.from_lengths(cut.extents, [sum(column) for column in zip(*counts, strict=True)])})
    target = row._shards.spec.summed if row._shards.spec.cut_axes == axes else even
    to_target = exchange(by_value, target)
    values = to_target(values)
    return assemble(values, target), assemble(to_target(indices), target)
