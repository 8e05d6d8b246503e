"""Selecting by a boolean mask. The ranks share how many elements each selects, and keep those elements."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from shardtensor._base.planning import even_shares, is_planning, supplied_length
from shardtensor._communication.movement import move
from shardtensor._dispatch.registry import handler
from shardtensor._layout import runs
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.joining import sharded_copy
from shardtensor._tensor.local import assemble, fetch, global_indices, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten


class Selection:
    """The layouts under which each rank selects from whole rows of the mask.

    The mask covers the dims of ``x`` from ``start``; in the result they are one dim.
    """

    def __init__(self, x: Tensor, mask: Tensor, start: int) -> None:
        grid = grid_of(aten.index, (x, mask))
        dims = range(start, start + mask.ndim)
        if mask.shape != x.shape[start : dims.stop]:
            raise IndexError(f"A mask of shape {tuple(mask.shape)} does not match {tuple(x.shape)} from dim {start}")
        spec = spec_of(x, grid).summed
        outside = spec.gathered(dims)
        axes = spec.axes_of(dims) or [axis for axis in spec_of(mask, grid).cut_axes if axis not in outside.cut_axes]
        ranks = math.prod(grid.sides(axes).values())
        first = next((dim for dim in dims if x.shape[dim] >= max(ranks, 2)), max(dims, key=lambda dim: x.shape[dim]))
        cut = spec.cuts[first]
        if axes and not (cut and cut.axes == tuple(axes) and cut.is_ordered):
            cut = grid.cut(axes, x.shape[first])
        self.source = outside.with_cuts({first: cut})
        self.mask = fetch(mask, self.source.with_dims(self.source.dims[start : dims.stop]))
        # Under each index of the dims before the cut one, the ranks' selections follow one another.
        rows = (self.mask != 0).sum(list(range(first - start, mask.ndim))).view(-1, 1)
        if cut:
            each = Cut.from_lengths(cut.extents, [1] * ranks)
            counts = ShardTensorSpec(grid, (len(rows), ranks), (None, each))
            rows = move(rows, counts, counts.gathered([1]))
        lengths = even_shares(supplied_length(), rows.numel()) if is_planning() else rows.flatten().tolist()
        bounds = list(itertools.accumulate(lengths, initial=0))
        spans = list(itertools.pairwise(bounds))
        selected = (bounds[-1], cut and Cut.build(cut.extents, lambda at: runs.join(spans[cut.slot(at) :: ranks])))
        self.result = spec.with_dims([*spec.dims[:start], selected, *spec.dims[dims.stop :]])
        self.index = (slice(None),) * start + (self.mask.bool(),)
        if is_planning():  # Positions stand in for the mask, as their number is known.
            self.index = (*self.index[:start], *rows.new_empty(mask.ndim, self.result.local_shape[start]))


def _result(local: Tensor, spec: ShardTensorSpec, dim: int, is_list: bool) -> Tensor:
    """The selected elements. A short list is usually sorted or searched next, so every rank gets all of it."""
    is_short = is_list and math.prod(spec.shape) * local.itemsize < LARGE
    target = ShardTensorSpec.whole(spec.grid, spec.shape) if is_short else spec.ordered([dim])
    return assemble(move(local, spec, target), target)


def select(x: Tensor, mask: Tensor, start: int) -> Tensor:
    selection = Selection(x, mask, start)
    local = fetch(x, selection.source)[selection.index]
    return _result(local, selection.result, start, is_list=local.ndim == 1)


def assign(x: ShardTensor, mask: Tensor, start: int, values: Tensor, accumulate: bool) -> Tensor:
    if values.numel() == 1 and not accumulate and mask.shape == x.shape[start : start + mask.ndim]:
        return x.masked_fill_(mask.bool()[(..., *[None] * (x.ndim - start - mask.ndim))], values.reshape(()))
    selection = Selection(x, mask, start)
    ours = fetch(values.expand(selection.result.shape), selection.result).to(x.device, copy=True)
    with x._shards.writing(selection.source) as local:
        aten.index_put_(local, [None] * start + [selection.mask.bool()], ours, accumulate)
    return x


@handler(aten.nonzero.default, dynamic=True)
def nonzero(x: Tensor) -> Tensor:
    selection = Selection(x, x, 0)
    places = (
        torch.stack([each for each in selection.index if isinstance(each, Tensor)], 1)
        if is_planning()
        else selection.mask.nonzero()
    )
    columns = [global_indices(selection.source, dim, x.device).flatten()[places[:, dim]] for dim in range(x.ndim)]
    spec = selection.result.with_dims([*selection.result.dims, (x.ndim, None)])
    return _result(torch.stack(columns, 1), spec, 0, is_list=True)


@handler(aten.masked_select.default, dynamic=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select needs a boolean mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return select(x, mask, 0)


@handler(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if not x.ndim or mask.dtype != torch.bool:
        return NotImplemented
    count = supplied_length() if is_planning() else int(mask.sum())
    if count > source.numel():
        raise RuntimeError(f"masked_scatter: the mask selects {count} elements, but the source has {source.numel()}")
    return assign(sharded_copy(x, mask, source), mask, 0, source.reshape(-1)[:count], accumulate=False)
