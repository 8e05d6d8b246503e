"""Ops that lay tensors out anew: joining, padding, reversing, repeating, and the gradients of slices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.movement import move
from shardtensor._dispatch.layouts import free_axes, resized, tiled
from shardtensor._dispatch.registry import handler, rule
from shardtensor._layout import runs
from shardtensor._layout.block import domain_for
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy import policy, views
from shardtensor._rules.along_dims import along
from shardtensor._rules.reductions import own_shard
from shardtensor._tensor import lazy
from shardtensor._tensor.gradients import input_layout
from shardtensor._tensor.local import allocate, assemble, fetch, global_indices, grid_of, owned, spec_of
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten


def _grown(spec: ShardTensorSpec, shape: Sequence[int], dim: int) -> ShardTensorSpec:
    """As ``resized``, and a dim that grows to a domain length is sharded if an axis is free."""
    domain = domain_for([input_layout(spec.grid, shape) or spec])
    spec = resized(spec, shape)
    return tiled(spec.summed, [dim]) if not spec.cuts[dim] and shape[dim] in domain else spec


def _streams(spec: ShardTensorSpec, *pieces: Tensor) -> bool:
    is_large = policy.is_worth_streaming(spec.largest_shard * pieces[0].dtype.itemsize // 2)
    return bool(spec.largest_shard) and (is_large or any(map(lazy.is_lazy, pieces)))


def sharded_copy(x: Tensor, *others: Tensor | None) -> ShardTensor:
    """A copy of ``x`` that sharded values can be written into."""
    model = next(tensor for tensor in (x, *others) if isinstance(tensor, ShardTensor))
    return x.clone() if model is x else model.new_empty(x.shape, dtype=x.dtype).copy_(x)  # type: ignore[return-value]


@rule(aten.cat.default, additive=True)
def cat_of_whole_dim(tensors: Sequence[Tensor], dim: int = 0) -> str | None:
    return along(tensors[0], dim) if len({tensor.ndim for tensor in tensors}) == 1 else None


@handler(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Pieces that were sliced from one tensor, in order, are joined where they lie."""
    grid, ndim = grid_of(aten.cat, tensors), max(tensor.ndim for tensor in tensors)
    tensors = [tensor for tensor in tensors if tensor.ndim == ndim]  # cat skips empty 1-D tensors
    specs, dim = [spec_of(tensor, grid) for tensor in tensors], dim % ndim
    bounds = list(itertools.accumulate((tensor.shape[dim] for tensor in tensors), initial=0))
    lead = max(specs, key=lambda spec: (len(spec.cut_axes), spec.shape[dim]))
    shape = [bounds[-1] if d == dim else length for d, length in enumerate(lead.shape)]
    joined = resized(lead if len({spec.partial for spec in specs}) == 1 else lead.summed, shape)
    cuts = [spec.cuts[dim] for spec in specs]
    if (first := cuts[0]) and all(cut and cut.axes == first.axes for cut in cuts):
        placed = [(cut, start) for cut, start in zip(cuts, bounds, strict=False) if cut]
        union = Cut.build(
            first.extents, lambda at: runs.join(r for cut, by in placed for r in runs.shift(cut.part(at), by))
        )
        joined = joined.with_cuts({dim: union}) if union.is_ordered and lead.axes_of([dim]) == first.axes else joined
    elif (
        not joined.cuts[dim] and (any(cuts) or len(domain_for(specs).dims(shape)) > 1) and free_axes(grid, joined.cuts)
    ):
        if any(cuts):
            joined = tiled(joined.summed, [dim])
        elif dim < ndim - 1 or not lead.cut_axes:  # A whole last dim of a sharded tensor holds channels.
            joined = _grown(lead.summed, shape, dim)
    pieces = zip(tensors, itertools.pairwise(bounds), strict=True)
    if _streams(joined, *tensors) and len({tensor.dtype for tensor in tensors}) == 1:
        nodes = [lazy.node_of(tensor, joined.sliced(dim, *span)) for tensor, span in pieces]
        return lazy.settled(views.joined(nodes, dim, joined))
    return assemble(torch.cat([fetch(tensor, joined.sliced(dim, *span)) for tensor, span in pieces], dim), joined)


@handler(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@handler(aten.slice_backward.default, always=True)
def slice_backward(grad: ShardTensor, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor:
    spec = grad._shards.spec
    may_grow = grad.shape[dim] == 1 or shape.count(shape[dim]) > 1
    spec = _grown(spec, shape, dim) if may_grow else resized(spec, shape)
    if step == 1 and grad.numel() and _streams(spec, grad):
        dim, start = dim % len(shape), slice(start, end).indices(shape[dim])[0]
        piece = lazy.node_of(grad, spec.sliced(dim, start, start + grad.shape[dim]))
        return lazy.settled(views.padded([(piece, start)], dim, spec))
    result = allocate(spec, torch.zeros, grad)
    aten.slice.Tensor(result, dim, start, end, step).copy_(grad)
    return result


@handler(aten.select_backward.default, always=True)
def select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    dim %= len(shape)
    return aten.slice_backward(grad.unsqueeze(dim), shape, dim, index % shape[dim], index % shape[dim] + 1, 1)


@handler(aten.diagonal_backward.default, always=True)
def diagonal_backward(grad: Tensor, shape: Sequence[int], *place: int) -> Tensor:
    result = grad.new_zeros(shape)
    result.diagonal(*place).copy_(grad)
    return result


@handler(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    shape = list(x.shape[:-1])
    for dim in sorted((dim1 % (x.ndim + 1), dim2 % (x.ndim + 1))):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return diagonal_backward(x, shape, offset, dim1, dim2)


def _scatter_through(view: Any) -> Any:
    def scatter(x: Tensor, source: Tensor, *place: Any) -> Tensor:
        result = sharded_copy(x, source)
        view(result, *place).copy_(source)
        return result

    return scatter


handler(aten.slice_scatter.default)(_scatter_through(aten.slice.Tensor))
handler(aten.select_scatter.default)(_scatter_through(aten.select.int))
handler(aten.diagonal_scatter.default)(_scatter_through(aten.diagonal.default))


def _padding(x: Tensor, pad: Sequence[int]) -> dict[int, tuple[int, int]]:
    sides = zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False)
    return {dim: (before, after) for dim, before, after in sides if before or after}


@rule(aten.constant_pad_nd.default)
def pad_of_whole_dims(x: Tensor, pad: Sequence[int], value: float = 0) -> str:
    return along(x, *_padding(x, pad))


@handler(aten.constant_pad_nd.default)
def pad(x: ShardTensor, pad: Sequence[int], value: float = 0) -> Tensor:
    padding = _padding(x, pad)
    shape = [length + sum(padding.get(dim, ())) for dim, length in enumerate(x.shape)]
    result = allocate(resized(x._shards.spec.summed, shape), torch.empty, x).fill_(value)
    source: Tensor = x
    target = result
    for dim, (before, after) in padding.items():
        kept = x.shape[dim] + min(before, 0) + min(after, 0)
        if kept <= 0:
            return result
        source, target = source.narrow(dim, max(-before, 0), kept), target.narrow(dim, max(before, 0), kept)
    target.copy_(source)
    return result


@rule(aten.flip.default)
def flip_of_whole_dims(x: Tensor, dims: Sequence[int]) -> str:
    return along(x, *dims)


@handler(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    local, spec = own_shard(x)

    def mirrored(length: int, cut: Cut) -> Cut:
        return Cut.build(cut.extents, lambda at: tuple((length - b, length - a) for a, b in reversed(cut.part(at))))

    flipped = spec.with_cuts({dim % x.ndim: mirrored(x.shape[dim], cut) for dim in dims if (cut := spec.cuts[dim])})
    return assemble(move(local.flip(list(dims)), flipped, spec), spec)


@rule(aten.roll.default)
def roll_of_whole_dims(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> str:
    return along(x, *(dims or range(x.ndim)))


@handler(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length, rolled = x.shape[dim], torch.empty_like(x)
        shift %= length
        rolled.narrow(dim, shift, length - shift).copy_(x.narrow(dim, 0, length - shift))
        rolled.narrow(dim, 0, shift).copy_(x.narrow(dim, length - shift, shift))
        x = rolled
    return x


@handler(aten.repeat.default, always=True)
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    if 0 in repeats:
        return NotImplemented
    source = x
    x = x[(None,) * (len(repeats) - x.ndim)]
    for dim, count in enumerate(repeats):
        if count > 1 and x.shape[dim] > 1:
            x = torch.cat([x] * count, dim)
    x = x.expand(
        [count if length == 1 else length for length, count in zip(x.shape, repeats, strict=True)]
    ).contiguous()
    local, spec = own_shard(x)
    return assemble(owned(local, source), spec)


@rule(aten.triu.default, aten.tril.default)
def triangle_of_whole_matrices(*_: Any) -> str:
    return "...__->...__"


def _triangle(compare: Any) -> Any:
    def keep(x: Tensor, diagonal: int = 0) -> Tensor:
        local, spec = own_shard(x)
        rows, columns = (global_indices(spec, dim, local.device) for dim in (-2, -1))
        return assemble(local.masked_fill(compare(columns, rows + diagonal), 0), spec)

    return keep


handler(aten.triu.default)(_triangle(torch.lt))
handler(aten.tril.default)(_triangle(torch.gt))
