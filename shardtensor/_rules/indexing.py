"""Indexing by integer tensors. Along a sharded dim, only the rows that are asked for travel, once each."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._dispatch.call import Call
from shardtensor._dispatch.equations import term
from shardtensor._dispatch.fallback import report_gather
from shardtensor._dispatch.layouts import Operand, choose_cuts
from shardtensor._dispatch.registry import handler, rule
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules import masks
from shardtensor._rules.gather_scatter import SMALL_TABLE, require_in_range
from shardtensor._rules.joining import sharded_copy
from shardtensor._rules.rows import Rows
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.gradients import note_layout
from shardtensor._tensor.local import assemble_sum, fetch, grid_of, spec_of, whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.compiling import is_recording

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _only_mask(indices: Indices) -> tuple[Tensor, int] | None:
    given = [(index, dim) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and _is_mask(given[0][0]) and given[0][0].ndim else None


class Picks:
    """An indexing expression as a list of points in the indexed dims of ``x``."""

    def __init__(self, op: Any, x: Tensor, indices: Indices, values: Tensor | None = None) -> None:
        self.op, self.x, self.grid = op, x, grid_of(op, (x, *indices, values))
        self.indices: dict[int, Tensor] = {}
        dim = 0
        for index in indices:
            if index is not None and _is_mask(index):
                if index.shape != x.shape[dim : dim + index.ndim]:
                    raise IndexError(
                        f"A mask of shape {tuple(index.shape)} does not match {tuple(x.shape)} from dim {dim}"
                    )
                self.indices.update(enumerate(index.nonzero().unbind(1), dim))
                dim += index.ndim
            else:
                self.indices.update({} if index is None else {dim: index})
                dim += 1
        self.dims = list(self.indices)
        #: The result on meta tensors, which also checks the indices' types and shapes.
        stand_ins = [self.indices.get(d) for d in range(dim)]
        self.result = Call(aten.index.Tensor, (x, stand_ins), {}, self.grid).on_meta()
        self.shape = tuple(torch.broadcast_shapes(*(index.shape for index in self.indices.values())))
        start = self.dims[0] if self.dims[-1] - self.dims[0] == len(self.dims) - 1 else 0
        #: Where the points' dims stand in the result.
        self.place = tuple(range(start, start + len(self.shape)))
        self.spec = spec_of(x, self.grid).summed
        self.other_dims = [each for d, each in enumerate(self.spec.dims) if d not in self.indices]

    def points_first(self, values: Tensor) -> Tensor:
        values = (
            values[(0,) * (values.ndim - self.result.ndim)]
            if values.shape[: -self.result.ndim or None].numel() == 1
            else values
        )
        return values.expand(self.result.shape).movedim(self.place, tuple(range(len(self.place))))

    def points(self, *others: ShardTensorSpec) -> ShardTensorSpec:
        """The points, cut as the indices or ``others`` are, on the axes that the rest of ``x`` leaves free."""
        labels = [str(dim) for dim in range(len(self.shape))]
        lengths = dict(zip(labels, self.shape, strict=True))
        operands = []
        for spec in (*others, *(spec_of(index, self.grid) for index in self.indices.values())):
            named = zip(labels[len(labels) - len(spec.shape) :], spec.shape, strict=True)
            operands.append(Operand(spec, tuple(label if n == lengths[label] else None for label, n in named)))
        cuts = choose_cuts(self.grid, operands, tuple(labels), lengths) if any(op.cuts for op in operands) else {}
        taken = {axis for _, cut in self.other_dims if cut for axis in cut.axes}
        usable = {int(label): cut for label, cut in cuts.items() if taken.isdisjoint(cut.axes)}
        return ShardTensorSpec.whole(self.grid, self.shape).with_cuts(usable)

    def spread(self, points: ShardTensorSpec) -> ShardTensorSpec:
        """``points``, cut along the axes of the indexed dims too, so that no rank reads more than its share."""
        axes = [axis for axis in self.spec.axes_of(self.dims) if axis not in points.cut_axes]
        if not axes or math.prod(self.shape) <= 1:
            return points
        dim = self.shape.index(max(self.shape))
        cut = points.cuts[dim]
        finer = cut.subdivided(self.grid.sides(axes)) if cut else self.grid.cut(axes, self.shape[dim])
        return points.with_cuts({dim: finer})


@rule(aten.index.Tensor, aten._unsafe_index.Tensor, may_fail=True)
def index_of_whole_dims(x: Tensor, indices: Indices) -> str | None:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if any(map(_is_mask, indices)):
        return None
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    others = term(x.ndim, dropped=dims)
    return f"{term(x.ndim, dims)},...->{others[:start]}...{others[start:]}"


@handler(aten.index.Tensor, aten._unsafe_index.Tensor, dynamic=True)
def index(x: Tensor, indices: Indices) -> Tensor:
    if mask := _only_mask(indices):
        return masks.select(x, *mask)
    picks = Picks(aten.index.Tensor, x, indices)
    if any(map(_is_mask, indices)):
        return aten.index.Tensor(x, [picks.indices.get(dim) for dim in range(picks.dims[-1] + 1)])
    points = picks.points()
    if points.cut_axes and x.nbytes <= SMALL_TABLE and x.numel() < picks.result.numel():
        return NotImplemented  # The table goes to the indices.
    note_layout(x)
    rows, start = Rows(picks.spec, picks.dims, picks.spread(points)), picks.place[0] if picks.place else 0
    return as_one_op(functools.partial(rows.read, start), x, *picks.indices.values())[0]


@handler(aten.index_put_.default, aten._index_put_impl_.default, dynamic=True)
def index_put_(x: ShardTensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    if values.dtype != x.dtype:
        raise RuntimeError(f"index_put needs the source and destination dtypes to match: {values.dtype} and {x.dtype}")
    if mask := _only_mask(indices):
        return masks.assign(x, *mask, values, accumulate)
    picks = Picks(aten.index_put_.default, x, indices, values)
    values = picks.points_first(values)
    source = spec_of(values, picks.grid).summed
    count = len(picks.shape)
    axes = source.axes_of(range(count))
    is_few = x.nbytes <= SMALL_TABLE and x.numel() * math.prod(picks.grid.sides(axes).values()) <= values.numel()
    if accumulate and axes and (is_few or not picks.spec.axes_of(picks.dims)):
        return x.add_(_pooled(picks, values, source))
    points = picks.points(source.with_dims(source.dims[:count]))
    if not (accumulate or picks.spec.axes_of(picks.dims)):
        everywhere = points.with_dims([*((n, None) for n in picks.shape), *picks.other_dims])
        if len(everywhere.cut_axes) < len(source.cut_axes):
            report_gather(Call(picks.op, (values,), {}, picks.grid), values, everywhere, is_routine=True)
    rows, tensors = Rows(picks.spec, picks.dims, points), (values, *picks.indices.values())
    if is_recording():
        return x.copy_(as_one_op(functools.partial(rows.written, accumulate), x, *tensors)[0])
    return rows.write(accumulate, x, *tensors)


def _pooled(picks: Picks, values: Tensor, source: ShardTensorSpec) -> Tensor:
    """Add many values into few places. Each rank adds up its own, so only the sums travel."""
    count = len(picks.shape)
    points = source.with_dims(source.dims[:count])
    ours, indices = (
        fetch(values, source),
        tuple(fetch(each.expand(picks.shape), points) for each in picks.indices.values()),
    )
    pools = source.with_dims([*((picks.x.shape[dim], None) for dim in picks.dims), *source.dims[count:]])
    local = picks.grid.agree(lambda: ours.new_zeros(pools.local_shape).index_put_(indices, ours, accumulate=True))
    return assemble_sum(local, pools.with_partial(points.cut_axes)).movedim(list(range(len(picks.dims))), picks.dims)


@handler(aten.index_put.default, aten._unsafe_index_put.default, dynamic=True)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    return aten.index_put_(sharded_copy(x, values, *indices), indices, values, accumulate)


def _along(x: Tensor, dim: int, index: Tensor) -> Indices:
    require_in_range(index, x.shape[dim], IndexError)
    return [None] * (dim % x.ndim) + [index.reshape(-1)]


@handler(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index.Tensor(x, _along(x, dim, index)) if x.ndim else NotImplemented


@handler(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    if not x.ndim or x.ndim != source.ndim:
        return NotImplemented
    return index_put(x, _along(x, dim, index), source if alpha == 1 else (source * alpha).to(x.dtype), accumulate=True)


@handler(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_put(x, _along(x, dim, index), source) if x.ndim and x.ndim == source.ndim else NotImplemented


@handler(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if not x.ndim:
        return NotImplemented
    fill = whole(value).to(x.dtype) if isinstance(value, Tensor) else torch.full((), value, dtype=x.dtype)
    return index_put(x, [None] * (dim % x.ndim) + [index.reshape(-1)], fill)
