"""Reading and writing the rows of a sharded table that the points of an index name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardtensor._communication.routing import Route
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import dense_strides
from shardtensor._tensor.local import assemble, fetch, global_indices
from shardtensor._tensor.tensor import ShardTensor


def _flat_positions(spec: ShardTensorSpec, device: torch.device) -> Tensor:
    terms = (global_indices(spec, dim, device) * step for dim, step in enumerate(dense_strides(spec.shape)))
    return sum(terms, torch.zeros((), dtype=torch.int64, device=device))


class Rows(NamedTuple):
    """Reads and writes the rows that an index names. It holds only layouts, so a compiled graph can keep it."""

    table: ShardTensorSpec
    #: The indexed dims of the table.
    dims: list[int]
    points: ShardTensorSpec

    def _route(self, indices: Sequence[Tensor], axes: Sequence[int], device: torch.device) -> Route:
        points, ours = self.points, {}
        for dim, index in zip(self.dims, indices, strict=True):
            dims = zip(index.shape, points.dims[len(points.shape) - index.ndim :], strict=True)
            spec = points.with_dims((n, cut if n == length else None) for n, (length, cut) in dims)
            ours[dim] = fetch(index, spec).to(device)
        return Route(self.table, ours, axes)

    def _in_front(self, local: Tensor) -> Tensor:
        return local.movedim(self.dims, list(range(len(self.dims))))

    def _spec(self, start: int) -> ShardTensorSpec:
        """The layout of all the points' rows, with the points' dims from ``start`` on."""
        others = [each for dim, each in enumerate(self.table.dims) if dim not in self.dims]
        return self.points.with_dims([*others[:start], *self.points.dims, *others[start:]])

    def read(self, start: int, x: Tensor, *indices: Tensor) -> list[Tensor]:
        route = self._route(indices, self.table.axes_of(self.dims), x.device)
        return [assemble(route.read(self._in_front(fetch(x, self.table)), start), self._spec(start))]

    def write(self, accumulate: bool, x: ShardTensor, values: Tensor, *indices: Tensor) -> ShardTensor:
        """Write or add ``values``, which has the points' dims first, into the rows."""
        route, ours = self._route(indices, self.points.cut_axes, x.device), fetch(values, self._spec(0)).to(x.device)
        places, rows = (
            route.sums(ours) if accumulate else route.last_writes(ours, _flat_positions(self.points, x.device))
        )
        with x._shards.writing(self.table) as local:
            self._in_front(local).index_put_(places, rows, accumulate)
        return x

    def written(self, accumulate: bool, x: Tensor, *others: Tensor) -> list[Tensor]:
        return [self.write(accumulate, assemble(fetch(x, self.table).clone(), self.table), *others)]
