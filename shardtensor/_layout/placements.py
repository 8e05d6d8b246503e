"""Building a spec from what users give: placements, sizes or the shapes of shards."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardtensor._base.errors import ShardingError
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec

#: Each rank's length, by mesh axis: a dict keyed by index or name, one entry per axis, or one flat list.
Sizes = Mapping[Any, Sequence[int] | None] | Sequence[Sequence[int] | None] | Sequence[int] | None


def sharded_dims(grid: Grid, placements: Sequence[Placement], ndim: int) -> dict[int, dict[int, int]]:
    """For each sharded dim, the mesh axes that cut it, with their sizes."""
    if not isinstance(placements, Sequence) or len(placements) != len(grid.shape):
        raise ShardingError(f"Pass one placement for each of the mesh's {len(grid.shape)} axes, not {placements}.")
    dims: dict[int, dict[int, int]] = {}
    for axis, placement in enumerate(placements):
        if type(placement) is Shard:
            if not -ndim <= placement.dim < ndim:
                raise ShardingError(f"{placement!r} names a dim that a {ndim}-D tensor does not have.")
            dims.setdefault(placement.dim % ndim, {})[axis] = grid.shape[axis]
        elif type(placement) not in (Replicate, Partial):
            raise ShardingError(
                f"{placement!r} does not say which indices a rank holds. Use Shard, Replicate or Partial; "
                "redistribute() brings a tensor to those."
            )
    return dims


def _with_cuts(
    grid: Grid, shape: Sequence[int], placements: Sequence[Placement], cuts: dict[int, Cut]
) -> ShardTensorSpec:
    partial = (axis for axis, placement in enumerate(placements) if placement.is_partial())
    return ShardTensorSpec.whole(grid, shape).with_cuts(cuts).with_partial(partial)


def _lengths_by_axis(grid: Grid, sizes: Any, sharded: list[int]) -> dict[int, list[int]]:
    usage = "Give each rank's length for each sharded mesh axis, as in sizes={0: [5, 2]} or sizes=[[5, 2], None]."
    try:
        if isinstance(sizes, Mapping):
            given = {grid.names.index(key) if isinstance(key, str) else key: value for key, value in sizes.items()}
        elif all(entry is None or isinstance(entry, Sequence) for entry in sizes):
            given = dict(zip(range(len(grid.shape)) if len(sizes) == len(grid.shape) else sharded, sizes, strict=True))
        else:
            given = {sharded[0]: sizes}
        lengths = {axis: [operator.index(n) for n in value] for axis, value in given.items() if value is not None}
    except (TypeError, ValueError, IndexError):
        raise ShardingError(f"sizes={sizes!r} does not fit a mesh with axes {grid.names}. {usage}") from None
    if unsharded := [axis for axis in lengths if axis not in sharded]:
        raise ShardingError(f"sizes={sizes!r} cuts mesh axis {unsharded[0]!r}, which has no Shard placement. {usage}")
    return lengths


def spec_from_sizes(grid: Grid, shape: Sequence[int], placements: Sequence[Placement], sizes: Sizes) -> ShardTensorSpec:
    dims = sharded_dims(grid, placements, len(shape))
    sharded = sorted(axis for sides in dims.values() for axis in sides)
    given = {} if sizes is None else _lengths_by_axis(grid, sizes, sharded)
    cuts = {}
    for dim, sides in dims.items():
        ranks = math.prod(sides.values())
        for lengths in (given[axis] for axis in sides if axis in given):
            if len(lengths) != ranks or min(lengths) < 0 or sum(lengths) != shape[dim]:
                raise ShardingError(
                    f"sizes {lengths} do not cut dim {dim} of a tensor of shape {tuple(shape)}: give {ranks} lengths, "
                    f"none negative, that add up to {shape[dim]}."
                )
            cuts[dim] = Cut.from_lengths(sides, lengths)
        cuts.setdefault(dim, Cut.balanced(sides, shape[dim]))
    return _with_cuts(grid, shape, placements, cuts)


def chunked_spec(grid: Grid, shape: Sequence[int], placements: Sequence[Placement]) -> ShardTensorSpec:
    """DTensor's cuts: ``torch.chunk`` along each mesh axis in turn."""
    cuts = {}
    for dim, sides in sharded_dims(grid, placements, len(shape)).items():
        lengths = [shape[dim]]
        for side in sides.values():
            steps = [(n, -(-n // side)) for n in lengths]
            lengths = [max(0, min(step, n - step * rank)) for n, step in steps for rank in range(side)]
        cuts[dim] = Cut.from_lengths(sides, lengths)
    return _with_cuts(grid, shape, placements, cuts)


def spec_from_pieces(grid: Grid, shapes: Sequence[Sequence[int]], placements: Sequence[Placement]) -> ShardTensorSpec:
    """The spec that every rank's shape implies."""
    if len({len(shape) for shape in shapes}) > 1:
        raise ShardingError(f"The ranks' pieces differ in their number of dims: their shapes are {list(shapes)}.")
    cuts = {}
    for dim, sides in sharded_dims(grid, placements, len(shapes[0])).items():
        lengths = {
            tuple(at[axis] for axis in sides): shape[dim] for at, shape in zip(grid.coordinates, shapes, strict=True)
        }
        cuts[dim] = Cut.from_lengths(sides, list(lengths.values()))
    spec = _with_cuts(grid, shapes[0], placements, cuts)
    for at, shape in zip(grid.coordinates, shapes, strict=True):
        for dim, (expected, length) in enumerate(zip(spec.shape_at(at), shape, strict=True)):
            if expected != length:
                raise ShardingError(
                    f"The ranks' pieces disagree in dim {dim}: their shapes are {list(shapes)}. "
                    f"Under {tuple(placements)}, pieces may differ only in a sharded dim, along the axis that cuts it."
                )
    return spec
