"""Neighbour search across ranks. Points stay where they are, and a query visits only the ranks that can help it.

Each query is first answered from its own rank's points. That bounds how far its neighbours can be, so it then goes
only to the ranks whose points have a box within that bound, and they reply only with points that are within it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shard_utils._points.tree import Nearest, Tree, box_distances
from shardtensor._communication.routing import swap, swap_counts
from shardtensor._layout.spec import ShardTensorSpec

#: The level of a tree whose boxes the other ranks get to see.
_OUTLINE = 4
#: Temporaries have about as many elements as the result, within these limits.
_LEAST_SCRATCH, _MOST_SCRATCH = 2**16, {"cpu": 2**20}


def layouts(points: ShardTensorSpec, queries: ShardTensorSpec) -> tuple[ShardTensorSpec, ShardTensorSpec]:
    """Where the two sets are during the search: the same clouds on a rank, and no query on two ranks of a ring."""
    grid, row = points.grid, len(points.shape) - 2
    points, queries = points.gathered([row + 1]), queries.gathered([row + 1])
    if 4 * math.prod(points.shape) <= queries.largest_shard:  # Sending them is cheaper than visiting them.
        points = points.gathered(range(row + 1))
    for dim, cut in enumerate(queries.cuts[:row]):
        if cut and not points.cuts[dim] and set(cut.axes).isdisjoint(points.cut_axes):
            points = points.with_cuts({dim: cut})
    cut = queries.cuts[row]
    if cut and not set(cut.axes).isdisjoint(points.axes_of(range(row))):
        cut = None
    if missing := [axis for axis in points.axes_of([row]) if not cut or axis not in cut.axes]:
        cut = cut.subdivided(grid.sides(missing)) if cut else grid.cut(missing, queries.shape[row])
    return points, queries.with_cuts({**dict(enumerate(points.cuts[:row])), row: cut})


class Search:
    """This rank's ``[B, m, D]`` queries among its own ``[B, n, D]`` points, and the others' if ``spec`` cuts them."""

    def __init__(self, points: Tensor, indices: Tensor, queries: Tensor, spec: ShardTensorSpec | None = None) -> None:
        self.tree, self.queries = Tree(points, indices), queries.flatten(0, 1)
        self.shape = queries.shape
        self.clouds = torch.arange(len(queries), device=queries.device).repeat_interleave(queries.shape[1])
        self.ring: list[int] = []
        if spec and (axes := spec.axes_of([len(spec.shape) - 2])):
            self.grid = grid = spec.grid
            fixed = [(axis, at) for axis, at in enumerate(grid.coordinate) if axis not in axes]
            self.ring = [rank for rank, at in enumerate(grid.coordinates) if all(at[axis] == n for axis, n in fixed)]
            each = [int(rank in self.ring) for rank in range(grid.size)]
            outline = self.tree.outline(_OUTLINE)
            self.outlines = swap(grid, outline.expand(len(self.ring), *outline.shape), each, each)

    def run(self, k: int, bound: float) -> Nearest:
        """The ``k`` nearest points of each query whose squared distance is at most ``bound``."""
        queries = self.queries
        scratch = min(max(len(queries) * k, _LEAST_SCRATCH), _MOST_SCRATCH.get(queries.device.type, 2**25))
        bounds = queries.new_full((len(queries),), min(bound, torch.finfo(queries.dtype).max))
        is_finite = queries.isfinite().all(-1)
        queries = queries.where(is_finite[:, None], 0)
        nearest = self.tree.search(queries, self.clouds, bounds.where(is_finite, -1), k, scratch)
        # Adjacent ranks go first: in a cloud that is ordered in space, they tighten the bounds the most.
        for shift in sorted(range(1, len(self.ring)), key=lambda shift: min(shift, len(self.ring) - shift)):
            self._visit(shift, queries, nearest, scratch)
        return nearest

    def _reaching(self, outline: Tensor, queries: Tensor, bounds: Tensor) -> Tensor:
        """The rows of the queries that have one of these boxes within their bound."""
        queries, bounds = queries.view(self.shape), bounds.view(self.shape[:2])
        reaches = torch.zeros_like(bounds, dtype=torch.bool)
        for boxes in outline.split(1, 1):
            reaches |= box_distances(queries, boxes) <= bounds
        return reaches.flatten().nonzero().flatten()

    def _visit(self, shift: int, queries: Tensor, nearest: Nearest, scratch: int) -> None:
        """Ask the rank that is ``shift`` ahead, and answer the one that is as far behind."""
        grid, k, ours = self.grid, nearest.indices.shape[1], self.ring.index(self.grid.rank)
        ahead = (ours + shift) % len(self.ring)
        host, guest = self.ring[ahead], self.ring[ours - shift]
        rows = self._reaching(self.outlines[ahead], queries, nearest.bounds)
        counts = swap_counts(grid, [len(rows)] * grid.size)
        if not any(counts):
            return

        def send(values: Tensor, to: int, source: int, count: int) -> Tensor:
            sent, received = [0] * grid.size, [0] * grid.size
            sent[to], received[source] = len(values), count
            return swap(grid, values, sent, received)

        asked = torch.column_stack([queries[rows], nearest.bounds[rows], self.clouds[rows].to(queries.dtype)])
        asked = send(asked, host, guest, counts[guest])
        found = self.tree.search(asked[:, :-2], asked[:, -1].long(), asked[:, -2], k, scratch)
        is_found = found.indices >= 0
        replies = send(is_found.sum(1, dtype=torch.int32), guest, host, len(rows))
        rows = rows.repeat_interleave(replies)
        distances, indices = (send(column[is_found], guest, host, len(rows)) for column in found)
        del found, is_found
        for start in range(0, len(rows), step := scratch // 8):
            block = slice(start, start + step)
            nearest.offer(rows[block], distances[block], indices[block])
