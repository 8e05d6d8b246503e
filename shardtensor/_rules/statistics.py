"""Normalising over dims that are cut. Only each group's statistics travel, once in each direction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move
from shardtensor._layout import strides
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.reductions import reduced_spec
from shardtensor._tensor.local import assemble, assemble_sum, fetch, grid_of, spec_of


class Normalised(NamedTuple):
    result: Tensor
    #: These keep the normalised dims, with length one.
    mean: Tensor
    variance: Tensor
    scale: Tensor


def is_usable(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether this module handles a tensor. Other dtypes and empty tensors are left to torch's kernel."""
    dtypes = {each.dtype for each in parameters if each is not None}
    fits = dtypes <= {x.dtype} or dtypes == {accumulation_dtype(x.dtype)}
    return x.is_floating_point() and x.numel() > 0 and fits


def broadcast_shard(tensor: Tensor, spec: ShardTensorSpec) -> Tensor:
    """The part of ``tensor`` that meets this rank's shard under ``spec`` when the two broadcast."""
    dims = zip(tensor.shape, spec.dims[len(spec.shape) - tensor.ndim :], strict=True)
    return fetch(tensor, spec.with_dims((n, cut if n == length else None) for n, (length, cut) in dims))


def _pooled(mean: Tensor, squares: Tensor, spec: ShardTensorSpec, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of squares about it, from each rank's sum of squares about its own mean."""
    grid, groups = spec.grid, reduced_spec(spec, dims)
    sides = grid.sides(groups.partial)
    if not sides:
        return mean, squares
    by_rank = Cut.balanced(sides, math.prod(sides.values()))
    stacked = groups.summed.with_dims([(len(by_rank.parts), by_rank), (3, None), *groups.dims])
    count = torch.full_like(mean, math.prod(spec.local_shape[dim] for dim in dims))
    counts, means, sums = move(torch.stack([count, mean, squares])[None], stacked, stacked.gathered([0])).unbind(1)
    mean = (means * (counts / counts.sum(0))).sum(0)
    return mean, (sums + counts * (means - mean).square()).sum(0)


def normalise(
    x: Tensor, dims: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool = True
) -> Normalised:
    """Normalise ``x``, against which ``weight`` and ``bias`` broadcast.

    Squares are taken about a mean, for precision.
    """
    spec = spec_of(x, grid_of("normalisation", (x, weight, bias))).summed
    local, wide = fetch(x, spec), accumulation_dtype(x.dtype)
    groups, count = reduced_spec(spec, dims).summed, math.prod(x.shape[dim] for dim in dims)
    mean = local.new_zeros(groups.local_shape, dtype=wide)
    if centres:
        mean = local.sum(list(dims), True, dtype=wide) / max(1, math.prod(local.shape[dim] for dim in dims))
    mean, squares = _pooled(mean, (local - mean).square_().sum(list(dims), True), spec, dims)
    variance = squares / count
    scale = (variance + eps).rsqrt()
    result = (local - mean).mul_(scale)
    if weight is not None:
        result.mul_(broadcast_shard(weight, spec))
    if bias is not None:
        result.add_(broadcast_shard(bias, spec))
    summary = (assemble(each, groups) for each in (mean, variance, scale))
    return Normalised(assemble(result.to(x.dtype), spec, strides.order_of(x.stride())), *summary)


def normalise_backward(
    grad: Tensor,
    x: Tensor,
    dims: Sequence[int],
    statistics: tuple[Tensor | None, Tensor],
    weight: Tensor | None,
    shared: Sequence[int],
    wanted: Sequence[bool],
    are_fixed: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, weight and bias; the last two without the dims that they are ``shared`` along.

    ``statistics`` are the mean, if there is one, and the scale. Those that ``are_fixed`` do not depend on ``x``.
    """
    grid = grid_of("normalisation", (grad, x, weight))
    spec = max((spec_of(tensor, grid).summed for tensor in (x, grad)), key=lambda spec: bool(spec.cut_axes))
    wide, dims = accumulation_dtype(x.dtype), list(dims)
    mean, scale = (None if each is None else broadcast_shard(each, spec).to(wide) for each in statistics)
    assert scale is not None
    local_grad = fetch(grad, spec)
    standard = fetch(x, spec) * scale if mean is None else (fetch(x, spec) - mean).mul_(scale)

    def total(terms: Tensor) -> Tensor:
        summed = terms.sum(list(shared), dtype=wide) if shared else terms.clone()
        return assemble_sum(summed, reduced_spec(spec, shared, False), (x if weight is None else weight).dtype)

    products = local_grad * standard
    grad_weight, grad_bias = total(products) if wanted[1] else None, total(local_grad) if wanted[2] else None
    if not wanted[0]:
        return None, grad_weight, grad_bias
    gain = scale.new_ones(()) if weight is None else broadcast_shard(weight, spec).to(wide)
    along = products.mul_(gain).sum(dims, True)
    del products
    result = local_grad.to(wide) * gain
    if not are_fixed:
        groups = reduced_spec(spec, dims)
        stacked = groups.with_dims([(2, None), *groups.dims])
        sums = move(torch.stack([along, result.sum(dims, True)]), stacked, stacked.summed)
        along, drift = sums / math.prod(x.shape[dim] for dim in dims)
        result.addcmul_(standard, along, value=-1)
        if mean is not None:
            result.sub_(drift)
    return assemble(result.mul_(scale).to(x.dtype), spec, strides.order_of(x.stride())), grad_weight, grad_bias
