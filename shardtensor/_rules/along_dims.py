"""Ops that work along some dims and treat the others as a batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, move_back
from shardtensor._dispatch.equations import term
from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import decompose, handler, rule
from shardtensor._layout.cuts import Cut
from shardtensor._rules.views import unfolded
from shardtensor._tensor.local import assemble, fetch
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten

decompose(aten.glu.default, aten.trace.default)


def along(x: Tensor, *dims: int) -> str:
    return f"{term(x.ndim, dims)}->{term(x.ndim, dims)}"


@rule(aten.cumprod.default, aten.cummax.default, aten.cummin.default, aten.logcumsumexp.default, reshards=True)
@rule(aten.cumsum.default)
def along_dim(x: Tensor, dim: int = -1, *_: Any, **__: Any) -> str:
    return along(x, dim)


@handler(aten.unfold_backward.default)
def unfold_backward(grad: ShardTensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    if not (shape and size):
        return NotImplemented
    dim %= len(shape)
    spec = grad._shards.spec.summed.gathered([len(shape)]).ordered([dim])
    target = resized(spec.with_dims(spec.dims[:-1]), shape)
    covered, local = unfolded(target, dim, size, step, spec.cuts[dim]), fetch(grad, spec)
    sums = aten.unfold_backward(local, covered.local_shape, dim, size, step) if local.numel() else local
    return assemble(move_back(sums.reshape(covered.local_shape), covered, target), target)


@rule(aten.glu_backward.default, reshards=True)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> str:
    return along(x, dim)


@rule(aten.linalg_cross.default, reshards=True)
def cross(first: Tensor, second: Tensor, *, dim: int = -1) -> str:
    return along(first, dim)


@rule(aten.bucketize.Tensor)
def bucketize(*_: Any, **__: Any) -> str:
    return "...,*->..."


@rule(aten._cdist_forward.default, aten._euclidean_dist.default)
def cdist(*_: Any) -> str:
    return "...i_,...j_->...ij"


@rule(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, *_: Any) -> str | None:
    return "...ij,...i_,...j_,...ij->...i_" if grad.numel() else None


@handler(aten.cumsum.default)
def cumsum(x: ShardTensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Each rank adds the totals of the ranks before it to its own running sum."""
    dim %= x.ndim
    spec = x._shards.spec.summed.ordered([dim])
    cut, local = spec.cuts[dim], fetch(x, spec).to(dtype or x.dtype)
    assert cut is not None
    wide = accumulation_dtype(local.dtype) if local.is_floating_point() or local.is_complex() else torch.int64
    totals = spec.with_cuts({dim: Cut.from_lengths(cut.extents, [1] * len(cut.parts))})
    everyone = move(local.sum(dim, True, dtype=wide), totals, totals.gathered([dim]))
    before = everyone.narrow(dim, 0, cut.slot(spec.grid.coordinate)).sum(dim, True)
    return assemble(local.cumsum(dim, dtype=wide).add_(before), spec)
