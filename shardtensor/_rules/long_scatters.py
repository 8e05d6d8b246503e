"""Scatters along a long, cut dim, as in the gradient of a sort or the forces of a list of pairs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardtensor._dispatch.registry import handler
from shardtensor._layout.grid import LARGE
from shardtensor._rules.gather_scatter import _scatter, require_in_range, scatter_into_whole_dim
from shardtensor._rules.trading import in_slices
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten


@handler(aten.scatter.src)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    is_exact = x.nbytes >= LARGE and index.numel() and scatter_into_whole_dim(x, dim, index, source)
    if not (is_exact and isinstance(x, ShardTensor) and x.spec.cuts[dim]):
        return _scatter(aten.scatter.src, x, dim, index, source)
    require_in_range(index, x.shape[dim], RuntimeError)
    if x.numel() == x.shape[dim]:  # There is no other dim to cut.
        return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1)).view(x.shape)
    return in_slices(lambda x, *others: x.scatter(dim, *others), [dim], x, index, source)


@handler(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any) -> Tensor:
    if reduce == "sum" and options.get("include_self", True):
        return x.scatter_add(dim, index, source)
    return _scatter(aten.scatter_reduce.two, x, dim, index, source, reduce, **options)
