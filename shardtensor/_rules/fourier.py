"""Fourier transforms. A dim is made whole for its transform by cutting another one instead."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardtensor._dispatch.registry import handler, rule
from shardtensor._rules.along_dims import along
from shardtensor._rules.trading import in_slices
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten

#: How much larger than an even share the largest piece of a batch dim may be, before a transform is split up.
_MOST_IMBALANCE = 1.25


@rule(aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default, reshards=True)
def transform(x: Tensor, dims: list[int], *_: Any) -> str:
    return along(x, *dims)


def _goes_dim_by_dim(x: ShardTensor, dims: list[int]) -> bool:
    """Whether no batch dim can take over the cuts, so that the transformed dims must take turns."""
    spec = x._shards.spec

    def imbalance(dim: int) -> float:
        ranks = math.prod(spec.grid.sides(spec.axes_of([dim, *dims])).values())
        return math.ceil(x.shape[dim] / ranks) * ranks / x.shape[dim]

    return len(dims) > 1 and all(imbalance(dim) > _MOST_IMBALANCE for dim in range(x.ndim) if dim not in dims)


# Each of torch's normalisations divides by a power of the number of points, so it splits over the dims too.


@handler(aten._fft_c2c.default)
def complex_to_complex(x: ShardTensor, dims: list[int], normalisation: int, forward: bool) -> Tensor:
    if not _goes_dim_by_dim(x, dims):
        return in_slices(lambda part: aten._fft_c2c(part, dims, normalisation, forward), dims, x)
    return aten._fft_c2c(aten._fft_c2c(x, dims[-1:], normalisation, forward), dims[:-1], normalisation, forward)


@handler(aten._fft_r2c.default)
def real_to_complex(x: ShardTensor, dims: list[int], normalisation: int, onesided: bool) -> Tensor:
    if not _goes_dim_by_dim(x, dims):
        return in_slices(lambda part: aten._fft_r2c(part, dims, normalisation, onesided), dims, x)
    return aten._fft_c2c(aten._fft_r2c(x, dims[-1:], normalisation, onesided), dims[:-1], normalisation, True)


@handler(aten._fft_c2r.default)
def complex_to_real(x: ShardTensor, dims: list[int], normalisation: int, length: int) -> Tensor:
    if not _goes_dim_by_dim(x, dims):
        return in_slices(lambda part: aten._fft_c2r(part, dims, normalisation, length), dims, x)
    return aten._fft_c2r(aten._fft_c2c(x, dims[:-1], normalisation, False), dims[-1:], normalisation, length)
