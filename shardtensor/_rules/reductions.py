"""Sums and what is built on them. Each rank reduces its shard, and the ranks combine the results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._communication.exchange import Combine, accumulation_dtype
from shardtensor._communication.movement import move
from shardtensor._dispatch.equations import term
from shardtensor._dispatch.registry import handler, overloads, rule
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy.nodes import Term
from shardtensor._tensor import lazy
from shardtensor._tensor.gradients import note_layout
from shardtensor._tensor.local import assemble, assemble_sum, fetch
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten
Dims = int | Sequence[int] | None


def reduced_dims(x: Tensor, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(d % x.ndim for d in dims) if x.ndim else []


def reduced_spec(spec: ShardTensorSpec, dims: Sequence[int], keepdim: bool = True) -> ShardTensorSpec:
    """The layout of the ranks' own results, which are yet to be combined along the axes of ``dims``."""
    kept = ((1, None) if dim in dims else each for dim, each in enumerate(spec.dims) if keepdim or dim not in dims)
    return spec.with_dims(kept).with_partial(spec.axes_of(dims))


def own_shard(x: Tensor) -> tuple[Tensor, ShardTensorSpec]:
    assert isinstance(x, ShardTensor)
    spec = x._shards.spec.summed
    return fetch(x, spec), spec


def combined(x: Tensor, dim: Dims, keepdim: bool, reduce: Callable[..., Tensor], combine: Combine) -> Tensor:
    (local, spec), dims = own_shard(x), reduced_dims(x, dim)
    spec = reduced_spec(spec, dims, keepdim)
    return assemble(move(reduce(local, dims).reshape(spec.local_shape), spec, spec.summed, None, combine), spec.summed)


def register_reduction(*ops: Any) -> None:
    """Register the rule that reducing unsharded dims is local, whatever the reduction."""
    for op in overloads(*ops):
        names = [argument.name for argument in _torch.schema(op).arguments]
        if not _torch.composite_kernel(op) and not op.name().endswith("other"):
            rule(op, additive=op.overloadpacket is aten.sum)(functools.partial(_reduction, names))


def _reduction(names: list[str], *args: Any, **kwargs: Any) -> str:
    given = dict(zip(names, args, strict=False)) | kwargs
    x = args[0]
    dims = reduced_dims(x, given.get("dim"))
    return f"{term(x.ndim, dims)}->{term(x.ndim, dims, () if given.get('keepdim') else dims)}"


_SUMS = (aten.sum.default, aten.sum.dim_IntList)
_MEANS = (aten.mean.default, aten.mean.dim)
_PRODUCTS = (aten.prod.default, aten.prod.dim_int)
_SPREADS = (aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
register_reduction(*_SUMS, *_MEANS, *_PRODUCTS, *_SPREADS, aten.nansum.default, aten.logsumexp.default)
register_reduction(aten.linalg_vector_norm.default, aten.count_nonzero.dim_IntList)
register_reduction(aten.any.default, aten.any.dim, aten.all.default, aten.all.dim)


def _widened(x: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x.dtype))


@handler(*_SUMS)
def sum_(x: ShardTensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    spec, dims = x._shards.spec.summed, reduced_dims(x, dim)
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    wide = accumulation_dtype(dtype)
    note_layout(x)
    terms = reduced_spec(spec, dims, keepdim)

    def add_up(local: Tensor) -> Tensor:
        return (local if wide == dtype else local.to(dtype)).sum(dims, keepdim, dtype=wide)

    if not lazy.is_lazy(x):
        return assemble_sum(add_up(fetch(x, spec)), terms, dtype)
    kept = tuple(None if d in dims else d for d in range(x.ndim) if keepdim or d not in dims)
    term = Term(add_up, [lazy.node_of(x, spec)], [tuple(range(x.ndim))], spec, wide)
    return lazy.summed(term, kept, terms, dtype)


@handler(aten.nansum.default)
def nansum(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(reduced_dims(x, dim), keepdim, dtype=dtype)


@handler(aten.count_nonzero.dim_IntList, aten.count_nonzero.default)
def count_nonzero(x: Tensor, dim: Dims = None) -> Tensor:
    return (x != 0).sum(reduced_dims(x, dim))


@handler(*_MEANS)
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    dims = reduced_dims(x, dim)
    return x.sum(dims, keepdim, dtype=accumulation_dtype(dtype or x.dtype)) / math.prod(x.shape[d] for d in dims)


@handler(*_PRODUCTS)
def prod(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    def multiply(local: Tensor, dims: list[int]) -> Tensor:
        return functools.reduce(lambda partial, d: partial.prod(d, True, dtype=dtype), dims, local)

    return combined(x, dim, keepdim, multiply, Tensor.mul_)


@handler(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x != 0 if dim == [] else combined(x, dim, keepdim, Tensor.any, Tensor.logical_or_)


@handler(aten.all.default, aten.all.dim, aten.all.dims)
def all_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x != 0 if dim == [] else combined(x, dim, keepdim, Tensor.all, Tensor.logical_and_)


@handler(aten.var_mean.correction)
def var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The variance and mean in two passes, since the one-pass formula loses all precision far from zero."""
    dims, x = reduced_dims(x, dim), _widened(x)
    centre = x.mean(dims, keepdim=True)
    deviations = x - centre
    squares = deviations.abs().square_() if x.is_complex() else deviations.square_()
    freedom = max(0, math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction))
    return squares.sum(dims, keepdim) / freedom, centre if keepdim else centre.squeeze(dims)


@handler(aten.std_mean.correction)
def std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(*args, **kwargs)
    return variance.sqrt(), centre


handler(aten.var.correction)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
handler(aten.std.correction)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@handler(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, aten.norm.Scalar)
def norm(
    x: Tensor, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    dims, power = reduced_dims(x, dim), 2 if ord is None else ord
    sizes = _widened(x.to(dtype or x.dtype)).abs()
    if math.isinf(power):
        return sizes.amax(dims, keepdim) if power > 0 else sizes.amin(dims, keepdim)
    return (sizes != 0).sum(dims, keepdim) if power == 0 else sizes.pow_(power).sum(dims, keepdim).pow(1 / power)


@handler(aten.logsumexp.default)
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    dims = reduced_dims(x, dim)
    x = _widened(x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype()))
    peak = (x.real if x.is_complex() else x).amax(dims, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    result = (x - peak).exp_().sum(dims, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dims)
