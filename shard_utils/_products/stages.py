"""Working in another layout one stage at a time, so that no operand or result is ever held twice.

A stage is a range of one dim, of which every rank takes a part. Its layouts are regions: they cover only that range.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from shardtensor._base.context import defers_sums
from shardtensor._communication.exchange import Selection
from shardtensor._communication.movement import move, start_move, traffic
from shardtensor._layout import runs, strides
from shardtensor._layout.cuts import Coordinate, Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec as Spec
from shardtensor._lazy.evaluation import computed_from, computed_once, fill, prepare
from shardtensor._lazy.nodes import Node
from shardtensor._lazy.relocation import cheaper_leaves
from shardtensor._lazy.views import base_of
from shardtensor._tensor.lazy import node_of
from shardtensor._tensor.local import assemble, spec_of

T = TypeVar("T")
Wait = Callable[[], Tensor]
Order = Sequence[int]

#: A stage has at least this many elements, as shorter messages do not fill a link.
SMALLEST_STAGE = 2**18
#: With this many, the buffers of the stages in flight take about as much memory as one shard.
_MOST_STAGES = 8


def stages_for(elements: int, most: int = _MOST_STAGES) -> int:
    return max(1, min(most, elements // SMALLEST_STAGE))


@cached_plan
def regions(outside: Cut | None, working: Cut | None, length: int, count: int) -> list[Cut]:
    """The working cut of each stage. A rank's part of a stage comes from one range of the cut ``outside``."""
    is_finer = outside and working and set(outside.axes) <= set(working.axes)
    coarse = outside if outside and is_finer else Cut.from_lengths({}, [length])
    further = {axis: side for axis, side in (working.extents if working else {}).items() if axis not in coarse.axes}
    ranks = math.prod(further.values())

    def share(stage: int, at: Coordinate) -> runs.Runs:
        # All stages but the last share out evenly, so that no rank gets more than it would at once.
        held = runs.count(coarse.part(at))
        start, stop = (held if end == count else held // ranks * end // count * ranks for end in (stage, stage + 1))
        return runs.take(coarse.part(at), runs.span(start, stop))

    return [Cut.build(coarse.extents, functools.partial(share, stage)).subdivided(further) for stage in range(count)]


@cached_plan
def _within(spec: Spec, region: Spec) -> tuple[Spec, Selection]:
    """The part of a layout that a region covers, and where that lies in this rank's shard."""
    parts = {}
    for dim, (length, cut) in enumerate(region.dims):
        if cut and sum(cut.lengths) < length:
            covered, own = runs.join(sorted(run for part in cut.parts for run in part)), spec.cuts[dim]
            own = own or Cut.from_lengths({}, [length])
            parts[dim] = Cut(own.axes, own.sides, tuple(runs.intersect(part, covered) for part in own.parts))
    inside = spec.with_parts(parts)
    return inside, Selection(inside.box(), spec.box())


class Source:
    """Operands, of which any region can be had in any layout. A lazy one is computed only as far as it is asked for."""

    def __init__(self, tensors: Sequence[Tensor], grid: Grid) -> None:
        self.nodes = [node_of(tensor, spec_of(tensor, grid).summed) for tensor in tensors]
        for node in self.nodes:
            prepare(node)
        self._shards = [computed_once(node) if base_of(node).is_stored else None for node in self.nodes]

    def start(self, specs: Sequence[Spec], orders: Sequence[Order]) -> list[Wait]:
        """Send each operand's region on its way."""
        lazy = [place for place, local in enumerate(self._shards) if local is None]
        wanted = [(self.nodes[place], specs[place], orders[place]) for place in lazy]
        leaves = cheaper_leaves([(node, spec) for node, spec, _ in wanted])
        waits = dict(zip(lazy, _computed_there(wanted, leaves) if leaves else _computed_here(wanted), strict=True))
        return [
            waits[place] if local is None else start_move(local, node.spec, spec, tuple(order))
            for place, (node, local, spec, order) in enumerate(
                zip(self.nodes, self._shards, specs, orders, strict=True)
            )
        ]


def _empty(shape: Sequence[int], order: Order, node: Node | Tensor) -> Tensor:
    return torch.empty_permuted(shape, tuple(order), dtype=node.dtype, device=node.device)


def _computed_here(wanted: Sequence[tuple[Node, Spec, Order]]) -> list[Wait]:
    parts = [_within(node.spec, spec) for node, spec, _ in wanted]
    blocks = [
        _empty([b - a for a, b in at.hull], order, node)
        for (node, _, order), (_, at) in zip(wanted, parts, strict=True)
    ]
    fill([(node, at.hull, block) for (node, _, _), (_, at), block in zip(wanted, parts, blocks, strict=True)])
    return [
        start_move(at.read_hull(blocks.pop(0)), inside, spec, tuple(order))
        for (_, spec, order), (inside, at) in zip(wanted, parts, strict=True)
    ]


def _computed_there(wanted: Sequence[tuple[Node, Spec, Order]], leaves: dict[Node, Spec]) -> list[Wait]:
    """The graph's leaves travel, and the operands are computed where they arrive."""
    arriving = {leaf: start_move(computed_once(leaf), leaf.spec, spec, leaf.order) for leaf, spec in leaves.items()}
    blocks: list[Tensor] = []

    def take() -> Tensor:
        if not blocks:
            shards = {leaf: arriving.pop(leaf)() for leaf in list(arriving)}
            blocks.extend(computed_from(shards, [(node, spec.local_shape) for node, spec, _ in wanted]))
        return blocks.pop(0)

    return [take] * len(wanted)


def finish(waits: list[Wait]) -> list[Tensor]:
    """What has arrived, in order. It empties the list, as each wait holds its buffers."""
    return [waits.pop(0)() for _ in range(len(waits))]


def overlapped(stages: Sequence[T], start: Callable[[T], list[Wait]], grid: Grid) -> Iterator[tuple[T, list[Tensor]]]:
    """Each stage and its operands. The next stage's travel while the caller works, and empties the list."""
    waits = None
    for stage, following in itertools.zip_longest(stages, stages[1:]):
        shards = finish(start(stage) if waits is None else waits)
        waits = start(following) if following is not None and grid.size > 1 else None
        yield stage, shards


class Result:
    """A tensor that is put together from the stages' blocks. Blocks that are not regions on it add up."""

    def __init__(self, spec: Spec, order: Order, dtype: torch.dtype, block_order: Order | None = None) -> None:
        self._spec, self._order, self._dtype = spec, tuple(order), dtype
        self._block_order = tuple(block_order or order)
        self._local: Tensor | None = None
        self._total: tuple[Tensor, Spec] | None = None
        self._travelling: Callable[[], object] = lambda: None

    def add(self, block: Tensor, spec: Spec) -> None:
        if spec.is_partition:
            self._total = (self._total[0].add_(block) if self._total else block), spec
            return
        self.land()
        if self._local is None:
            self._local = strides.empty(self._spec.local_shape, self._order, block, self._dtype)
        local, (inside, at) = self._local, _within(self._spec, spec)
        arrive = start_move(block, spec, inside, self._block_order, out=None if at.is_scattered else at.read(local))
        self._travelling = (lambda: at.write(local, arrive())) if at.is_scattered else arrive
        if not traffic(spec, inside):
            self.land()

    def land(self) -> None:
        """Wait for the latest block, which frees its buffers."""
        self._travelling()
        self._travelling = lambda: None

    def finish(self) -> Tensor:
        self.land()
        if self._total is None:
            assert self._local is not None
            return assemble(self._local, self._spec, self._order)
        (local, spec), self._total = self._total, None
        if not (spec.cuts == self._spec.cuts and defers_sums() and self._dtype != torch.float16):
            local, spec = move(local, spec, self._spec, self._order), self._spec
        return assemble(local.to(self._dtype), spec, self._order)
