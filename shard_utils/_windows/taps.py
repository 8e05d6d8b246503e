"""Sparse linear maps along one dim. Padding, average pooling and interpolation are one such map per dim."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._windows.blocks import in_blocks
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, move_back, traffic
from shardtensor._dispatch.layouts import resized
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import empty as empty_in_order
from shardtensor._layout.strides import order_of
from shardtensor._tensor.local import assemble, fetch
from shardtensor._torch.tracing import cache_outside_tracing

#: Unneeded places between two needed ones travel too, if there are fewer than this.
_GAP = 32


@dataclass(frozen=True, eq=False)
class Taps:
    """``output[rows[i]] += weights[i] * input[columns[i]]``, sorted by row. Without weights, a row is one copy."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray | None
    inputs: int
    outputs: int

    @staticmethod
    def picking(columns: np.ndarray, inputs: int) -> Taps:
        return Taps(np.arange(len(columns)), columns, None, inputs, len(columns))

    @functools.cached_property
    def transposed(self) -> Taps:
        order = np.argsort(self.columns, kind="stable")
        weights = np.ones(len(order)) if self.weights is None else self.weights[order]
        return Taps(self.columns[order], self.rows[order], weights, self.outputs, self.inputs)

    @functools.cached_property
    def is_identity(self) -> bool:
        is_diagonal = self.inputs == self.outputs == len(self.rows) and (self.rows == self.columns).all()
        return bool(is_diagonal and (self.weights is None or (self.weights == 1).all()))

    def needs(self, cut: Cut) -> Cut:
        """For each part of the outputs, the inputs that it reads."""

        def read_by(start: int, stop: int) -> tuple[tuple[int, int], ...]:
            columns = np.unique(self.columns[slice(*np.searchsorted(self.rows, (start, stop)))])
            runs = np.split(columns, np.flatnonzero(np.diff(columns) > _GAP) + 1)
            return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))

        return Cut(cut.axes, cut.sides, tuple(read_by(*part[0]) if part else () for part in cut.parts))


class _Route(NamedTuple):
    """The ranks either fetch the inputs of their outputs, or work on their inputs and add up the outputs."""

    inputs: ShardTensorSpec
    outputs: ShardTensorSpec
    fetches: bool


@functools.lru_cache(maxsize=256)
def _route(taps: Taps, dim: int, source: ShardTensorSpec, target: ShardTensorSpec) -> _Route:
    ours, theirs = source.cuts[dim], target.cuts[dim]
    if ours is None or theirs is None:
        return _Route(source, target, True)
    halos = source.with_parts({dim: taps.needs(theirs)})
    if taps.weights is not None:
        terms = target.with_parts({dim: taps.transposed.needs(ours)})
        if (traffic(target, terms), taps.outputs) < (traffic(source, halos), taps.inputs):
            return _Route(source, terms, False)
    return _Route(halos, target, True)


@cache_outside_tracing
def _local_taps(
    taps: Taps, dim: int, route: _Route, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The columns, each row's first entry and the weights, between this rank's inputs and outputs."""
    inputs, outputs = (
        np.concatenate([np.arange(*run) for run in spec.box()[dim]]) for spec in (route.inputs, route.outputs)
    )
    ours = np.isin(taps.rows, outputs) & np.isin(taps.columns, inputs)
    columns = torch.as_tensor(np.searchsorted(inputs, taps.columns[ours])).to(device)
    if taps.weights is None:
        return columns, None, None
    starts = torch.as_tensor(np.searchsorted(taps.rows[ours], outputs)).to(device)
    return columns, starts, torch.as_tensor(taps.weights[ours]).to(device, dtype)


def _apply(taps: Taps, dim: int, route: _Route, local: Tensor, order: tuple[int, ...]) -> Tensor:
    result = empty_in_order(route.outputs.local_shape, order, local)
    if not (result.numel() and local.numel()):
        return result.zero_()
    wide = accumulation_dtype(local.dtype.to_real())
    columns, starts, weights = _local_taps(taps, dim, route, wide, local.device)

    def combine(block: Tensor) -> Tensor:
        if weights is None:
            return block.index_select(dim, columns)
        if block.is_complex():
            return torch.complex(combine(block.real), combine(block.imag))
        table = block.movedim(dim, 0).to(wide, memory_format=torch.contiguous_format)
        sums = F.embedding_bag(columns, table.reshape(len(table), -1), starts, mode="sum", per_sample_weights=weights)
        return sums.view(-1, *table.shape[1:]).movedim(0, dim)

    return in_blocks(combine, [other for other in order if other != dim], result, local)


def resample(
    x: Tensor, source: ShardTensorSpec, maps: Mapping[int, Taps], like: ShardTensorSpec | None = None
) -> Tensor:
    """Apply a map along each of some dims, below autograd. ``source`` and ``like`` have ordered cuts there."""
    shape = [maps[dim].outputs if dim in maps else length for dim, length in enumerate(x.shape)]
    final, order = like or resized(source, shape), order_of(x.stride())
    local = fetch(x, source)
    for dim in sorted(maps, key=lambda dim: (maps[dim].outputs / maps[dim].inputs, -dim)):
        target = source.with_dims(final.dims[d] if d == dim else each for d, each in enumerate(source.dims))
        if maps[dim].is_identity:
            local = move(local, source, target, order)
        elif (route := _route(maps[dim], dim, source, target)).fetches:
            local = _apply(maps[dim], dim, route, move(local, source, route.inputs, order), order)
        else:
            local = move_back(_apply(maps[dim], dim, route, local, order), route.outputs, target, order)
        source = target
    return assemble(local, source, order)
