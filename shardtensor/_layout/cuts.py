"""How one tensor dim is divided over mesh axes, and what slicing and reshaping do to that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from shardtensor._layout import runs
from shardtensor._layout.runs import Runs

#: A position on the mesh, indexed by axis.
Coordinate = Sequence[int] | Mapping[int, int]


def _coordinates(sides: Mapping[int, int]) -> Iterator[dict[int, int]]:
    axes = sorted(sides)
    for position in itertools.product(*(range(sides[axis]) for axis in axes)):
        yield dict(zip(axes, position, strict=True))


@dataclass(frozen=True)
class Cut:
    """A partition of a dim's indices. A rank stores its part in ascending order.

    A part is usually one interval. Merging dims gives it several, which is how a flattened
    tensor remembers its factors.
    """

    #: Mesh axes, ascending, and how many ranks lie along each.
    axes: tuple[int, ...]
    sides: tuple[int, ...]
    #: One part per position on those axes, row-major.
    parts: tuple[Runs, ...]
    #: Where the dim starts in a longer one that it was sliced from. Only schedules look at it.
    window: int | None = None
    #: For a merged dim, the length of the whole dims inside the one that is cut. Only layouts of products look at it.
    unit: int = field(default=1, compare=False)

    @staticmethod
    def from_lengths(sides: Mapping[int, int], lengths: Sequence[int]) -> Cut:
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        parts = itertools.starmap(runs.span, bounds)
        return Cut.build(sides, lambda _: next(parts))

    @staticmethod
    def balanced(sides: Mapping[int, int], length: int, unit: int = 1) -> Cut:
        """A cut whose parts are multiples of ``unit`` and differ by one unit at most."""
        ranks = math.prod(sides.values())
        each, extra = divmod(length // unit, ranks)
        return Cut.from_lengths(sides, [(each + (rank < extra)) * unit for rank in range(ranks)])

    @staticmethod
    def build(sides: Mapping[int, int], part: Callable[[Coordinate], Runs], window: int | None = None) -> Cut:
        axes = tuple(sorted(sides))
        return Cut(axes, tuple(sides[axis] for axis in axes), tuple(map(part, _coordinates(sides))), window)

    @cached_property
    def _hash(self) -> int:
        return hash((self.axes, self.parts, self.window))

    def __hash__(self) -> int:
        return self._hash

    @property
    def extents(self) -> dict[int, int]:
        return dict(zip(self.axes, self.sides, strict=True))

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(runs.count, self.parts))

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the parts are consecutive intervals in rank order, as torch's ``Shard`` placement means."""
        return self.parts == Cut.from_lengths(self.extents, self.lengths).parts

    def slot(self, coordinate: Coordinate) -> int:
        slot = 0
        for axis, side in zip(self.axes, self.sides, strict=True):
            slot = slot * side + coordinate[axis]
        return slot

    def part(self, coordinate: Coordinate) -> Runs:
        return self.parts[self.slot(coordinate)]

    def subdivided(self, sides: Mapping[int, int]) -> Cut:
        """The same cut, with each part divided evenly over further axes."""

        def share(at: Coordinate) -> Runs:
            part = self.part(at)
            return runs.take(part, Cut.balanced(sides, runs.count(part)).part(at))

        return Cut.build({**self.extents, **sides}, share, self.window)

    def sliced(self, start: int, stop: int, step: int = 1) -> Cut:
        if (start, stop, step) == (0, sum(self.lengths), 1):
            return self
        parts = tuple(runs.sliced(part, start, stop, step) for part in self.parts)
        return replace(self, parts=parts, window=(self.window or 0) + start)


def _part(cut: Cut | None, length: int, coordinate: Coordinate) -> Runs:
    return cut.part(coordinate) if cut else runs.span(0, length)


def _joint_extents(*cuts: Cut | None) -> dict[int, int]:
    return {axis: side for cut in cuts if cut for axis, side in cut.extents.items()}


def merge(outer: Cut | None, outer_length: int, inner: Cut | None, inner_length: int) -> Cut | None:
    """The cut of two dims flattened into one."""
    if not (outer or inner):
        return None
    merged = Cut.build(
        _joint_extents(outer, inner),
        lambda at: runs.product(_part(outer, outer_length, at), _part(inner, inner_length, at), inner_length),
        next((cut.window for cut in (outer, inner) if cut and cut.window is not None), None),
    )
    return replace(merged, unit=outer.unit * inner_length) if outer and not inner else merged


def split(cut: Cut | None, outer_length: int, inner_length: int) -> tuple[Cut | None, Cut | None] | None:
    """The cuts of a dim unflattened into two, or None if some rank's part is then no box."""
    if cut is None:
        return None, None
    boxes = []
    for at, part in zip(_coordinates(cut.extents), cut.parts, strict=True):
        box = runs.factorise(part, inner_length)
        if box is None:
            return None
        if part:
            boxes.append((at, box))

    def project(axes: Sequence[int], side: int, window: int | None) -> Cut | None:
        # Ranks that hold nothing say nothing about either factor, so each part comes from one that does.
        parts = {tuple(at[axis] for axis in axes): box[side] for at, box in boxes}
        sides = {axis: cut.extents[axis] for axis in axes}
        return Cut.build(sides, lambda at: parts.get(tuple(at[axis] for axis in axes), ()), window) if axes else None

    for size in range(len(cut.axes), -1, -1):
        for outer_axes in itertools.combinations(cut.axes, size):
            outer = project(outer_axes, 0, cut.window)
            inner = project([axis for axis in cut.axes if axis not in outer_axes], 1, None if outer else cut.window)
            merged = merge(outer, outer_length, inner, inner_length)
            if merged and merged.parts == cut.parts:
                return outer, inner
    return None


def overlap(first: Cut | None, second: Cut | None, length: int) -> Cut | None:
    """The cut of the diagonal of two equally long dims."""
    if not (first or second):
        return None
    return Cut.build(
        _joint_extents(first, second), lambda at: runs.intersect(_part(first, length, at), _part(second, length, at))
    )
