"""The one way that data moves: each rank holds a box and wants another, and the overlaps make one all-to-all."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from shardtensor._communication import opaque
from shardtensor._communication.exchange import Box, Combine, Exchange, Selection, intersect, share_of
from shardtensor._layout import runs, strides
from shardtensor._layout.cuts import Coordinate, Cut
from shardtensor._layout.grid import LARGE, Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import Order
from shardtensor._torch import shares_memory
from shardtensor._torch.compiling import is_recording

#: Past this many elements, a sum over three or more ranks is cheaper as a scatter and a gather.
_TWO_STEP_SUM = 4096
#: The buffers of one round of a gather take this share of its result, or this many bytes if that is more.
_ROUND_SHARE, _CPU_ROUND, _ACCELERATOR_ROUND = 1 / 4, 2**21, 2**26


def _summed_axes(source: ShardTensorSpec, target: ShardTensorSpec) -> list[int]:
    return [axis for axis in source.partial if axis not in target.partial]


def _wanted(source: ShardTensorSpec, target: ShardTensorSpec, at: Coordinate) -> Box | None:
    """The box that a rank must receive. If a value becomes a pending sum, only an axis's first rank receives it."""
    return None if any(at[axis] for axis in target.partial if axis not in source.partial) else target.box(at)


@functools.lru_cache(maxsize=16384)
def traffic(source: ShardTensorSpec, target: ShardTensorSpec) -> int:
    """The most elements that any rank receives from others, not counting the saving of a two-step sum."""
    if (source.cuts, source.partial) == (target.cuts, target.partial):
        return 0
    terms = math.prod(source.grid.sides(_summed_axes(source, target)).values())
    most = 0
    for at in source.grid.coordinates:
        if (wanted := _wanted(source, target, at)) is not None:
            own = intersect(wanted, source.box(at))
            kept = 0 if own is None else math.prod(map(runs.count, own))
            most = max(most, terms * math.prod(target.shape_at(at)) - kept)
    return most


def exchange(
    source: ShardTensorSpec, target: ShardTensorSpec, communicates: bool = True, number: int = 0, rounds: int = 1
) -> Exchange:
    """Plan a movement, or one of its rounds, without caching it, for layouts that depend on values."""
    grid, summed = source.grid, _summed_axes(source, target)
    # Among replicas, a rank asks the one that shares its position.
    replicated = [axis for axis in range(len(grid.shape)) if axis not in source.cut_axes and axis not in summed]
    held, wanted = source.box(), _wanted(source, target, grid.coordinate)
    sends, receives = {}, {}
    for peer, at in enumerate(grid.coordinates):
        if any(at[axis] != grid.coordinate[axis] for axis in replicated):
            continue
        theirs = _wanted(source, target, at)
        if theirs is not None and (common := share_of(intersect(held, theirs), number, rounds)) is not None:
            sends[peer] = Selection(common, held)
        if wanted is not None and (common := share_of(intersect(source.box(at), wanted), number, rounds)) is not None:
            receives[peer] = Selection(common, wanted)
    later = frozenset(peer for peer in receives if any(grid.coordinates[peer][axis] for axis in summed))
    stays_cut = source.cut_axes == target.cut_axes and not (source.partial or target.partial)
    return Exchange(grid, sends, receives, target.local_shape, communicates, later, stays_cut, rounds > 1)


@functools.lru_cache(maxsize=16384)
def _plan(source: ShardTensorSpec, target: ShardTensorSpec) -> Exchange:
    return exchange(source, target, traffic(source, target) > 0)


@functools.lru_cache(maxsize=4096)
def _halfway(source: ShardTensorSpec, target: ShardTensorSpec) -> ShardTensorSpec | None:
    """The layout between the scatter and the gather of a two-step sum, if that pays."""
    axes = [axis for axis in _summed_axes(source, target) if axis not in target.cut_axes]
    sides = source.grid.sides(axes)
    dims = [dim for dim, cut in enumerate(target.cuts) if cut is None]
    if math.prod(sides.values()) < 3 or target.largest_shard < _TWO_STEP_SUM or not dims:
        return None
    longest = max(dims, key=lambda dim: target.shape[dim])
    return target.with_cuts({longest: Cut.balanced(sides, target.shape[longest])})


@functools.lru_cache(maxsize=4096)
def _rounds(source: ShardTensorSpec, target: ShardTensorSpec, smallest: int) -> list[Exchange]:
    """The rounds of a gather, if it is large. A rank packs a copy of its shard for each that wants it."""
    copies = math.prod(source.grid.sides(set(source.cut_axes) - set(target.cut_axes)).values())
    if copies == 1 or source.partial or target.partial or not (received := traffic(source, target)):
        return []
    buffers = (copies - 1) * source.largest_shard + received
    count = math.ceil(buffers / max(smallest, target.largest_shard * _ROUND_SHARE))
    if count == 1 or not (source.is_partition and target.is_partition):
        return []
    return [exchange(source, target, True, number, count) for number in range(count)]


def move(
    local: Tensor,
    source: ShardTensorSpec,
    target: ShardTensorSpec,
    order: Order | None = None,
    combine: Combine = Tensor.add_,
) -> Tensor:
    """This rank's shard under ``target``. It may be a view of ``local``."""
    if source is target:
        return local
    if source.partial and (halfway := _halfway(source, target)):
        return move(_plan(source, halfway)(local, order, combine), halfway, target, order)
    smallest = _CPU_ROUND if local.device.type == "cpu" else _ACCELERATOR_ROUND
    rounds = _rounds(source, target, smallest // local.itemsize)
    if not rounds:
        return start_move(local, source, target, order, combine)()

    def gather(shard: Tensor) -> list[Tensor]:
        result = strides.empty(target.local_shape, order, shard)
        for each in rounds:
            each.start(shard, order, into=result)()
        return [result]

    return (opaque.record(gather, local) if is_recording() else gather(local))[0]


def start_move(
    local: Tensor,
    source: ShardTensorSpec,
    target: ShardTensorSpec,
    order: Order | None = None,
    combine: Combine = Tensor.add_,
    out: Tensor | None = None,
) -> Callable[[], Tensor]:
    """Begin a ``move``. Every rank calls the result once, to wait for it, and leaves ``local`` as it is until then.

    ``out`` is memory for the result, such as the inside of a padded tensor.
    """
    if (source.cuts, source.partial) == (target.cuts, target.partial):
        return lambda: local if out is None else out.copy_(local)
    if source.partial and (halfway := _halfway(source, target)):
        scattered = _plan(source, halfway).start(local, order, combine)
        return lambda: _plan(halfway, target).start(scattered(), order, combine, out)()
    return _plan(source, target).start(local, order, combine, out)


@functools.lru_cache(maxsize=4096)
def _plan_halo(source: ShardTensorSpec, regions: ShardTensorSpec) -> Exchange:
    plan, me = _plan(source, regions), source.grid.rank
    sends, receives = ({peer: at for peer, at in side.items() if peer != me} for side in (plan.sends, plan.receives))
    return replace(plan, sends=sends, receives=receives, is_round=True)


def start_halo(
    local: Tensor, source: ShardTensorSpec, regions: ShardTensorSpec, order: Order, out: Tensor
) -> Callable[[], Tensor]:
    """As ``start_move``, but only what other ranks hold is written to ``out``."""
    return _plan_halo(source, regions).start(local, order, into=out)


@functools.lru_cache(maxsize=4096)
def _plan_back(regions: ShardTensorSpec, target: ShardTensorSpec) -> Exchange:
    grid = regions.grid
    reaches_others = traffic(target, regions) > 0 or regions.cut_axes != target.cut_axes
    plan = exchange(regions, target, reaches_others)
    # A rank's own term usually covers its whole shard, and going first spares it the zeros.
    first = grid.rank if regions.cut_axes == target.cut_axes else None
    receives = dict(sorted(plan.receives.items(), key=lambda entry: entry[0] != first))
    return replace(plan, receives=receives, later_terms=frozenset(list(receives)[1:]))


def move_back(
    local: Tensor,
    regions: ShardTensorSpec,
    target: ShardTensorSpec,
    order: Order | None = None,
    combine: Combine = Tensor.add_,
) -> Tensor:
    """The adjoint of moving to ``regions``, whose parts may overlap: terms add up, and what none holds is zero."""
    return _plan_back(regions, target)(local, order, combine)


def start_move_back(
    local: Tensor, regions: ShardTensorSpec, target: ShardTensorSpec, order: Order | None = None
) -> Callable[[], Tensor]:
    """Begin a ``move_back``. Every rank calls the result once, to wait for it."""
    return _plan_back(regions, target).start(local, order)


def from_first_rank(local: Tensor, grid: Grid) -> Tensor:
    """A copy of the first rank's tensor, on every rank."""
    sides, count = grid.sides(range(len(grid.shape))), local.numel()
    whole, order = ShardTensorSpec.whole(grid, (count,)), strides.order_of(local.stride())
    spec = whole.with_cuts({0: Cut.from_lengths(sides, [count] + [0] * (grid.size - 1))})
    flat = local.permute(order).reshape(-1) if grid.rank == 0 else local.new_empty(0)
    if grid.size > 2 and local.nbytes >= LARGE:  # The first rank sends each element once, and all pass their parts on.
        scattered = whole.with_cuts({0: Cut.balanced(sides, count)})
        flat, spec = move(flat, spec, scattered), scattered
    flat = move(flat, spec, whole)
    flat = flat.clone() if shares_memory(flat, local) else flat
    return flat.as_strided(local.shape, strides.dense_strides(local.shape, order))


def start_sum(term: Tensor, grid: Grid) -> Callable[[], Tensor]:
    """Start adding up every rank's tensor. Call the result to wait for the sum, which is bit-equal on all ranks."""
    whole = ShardTensorSpec.whole(grid, term.shape)
    return start_move(term, whole.with_partial(range(len(grid.shape))), whole)
