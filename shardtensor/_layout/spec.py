"""The layout of a tensor on every rank of its mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardtensor._layout import runs
from shardtensor._layout.cuts import Coordinate, Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.runs import Runs


class Interleaved(Placement):
    """Sharded along ``dim``, but not as consecutive parts in rank order, as after flattening a sharded dim."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Interleaved) and other.dim == self.dim

    def __hash__(self) -> int:
        return hash((Interleaved, self.dim))

    def __repr__(self) -> str:
        return f"Interleaved(dim={self.dim})"


@dataclass(frozen=True, repr=False)
class ShardTensorSpec:
    """Which indices of a tensor each rank holds.

    It is immutable and equal on all ranks, so any rank can plan for all of them without
    communicating. Get one from ``ShardTensor.spec``.
    """

    grid: Grid
    #: The global shape.
    shape: tuple[int, ...]
    #: For each dim, how it is cut, or None if it is whole. No two cuts share a mesh axis.
    cuts: tuple[Cut | None, ...]
    #: Mesh axes along which the ranks' values have yet to be summed.
    partial: tuple[int, ...] = ()

    @staticmethod
    def whole(grid: Grid, shape: Sequence[int]) -> ShardTensorSpec:
        return ShardTensorSpec(grid, tuple(shape), (None,) * len(shape))

    @cached_property
    def _hash(self) -> int:
        return hash((self.grid, self.shape, self.cuts, self.partial))

    def __hash__(self) -> int:
        return self._hash

    @property
    def mesh(self) -> DeviceMesh:
        """The mesh that the tensor lives on."""
        return self.grid.mesh

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        """One placement per mesh axis."""
        placements: list[Placement] = [Replicate()] * len(self.grid.shape)
        for axis in self.partial:
            placements[axis] = Partial()
        for dim, cut in enumerate(self.cuts):
            for axis in cut.axes if cut else ():
                placements[axis] = Shard(dim) if cut and cut.is_ordered else Interleaved(dim)
        return tuple(placements)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard."""
        return self.shape_at(self.grid.coordinate)

    def shape_at(self, coordinate: Coordinate) -> tuple[int, ...]:
        """The shape of the shard at a mesh coordinate."""
        return tuple(
            cut.lengths[cut.slot(coordinate)] if cut else n for cut, n in zip(self.cuts, self.shape, strict=True)
        )

    def box(self, coordinate: Coordinate | None = None) -> tuple[Runs, ...]:
        """For each dim, the ``(start, stop)`` intervals held at a mesh coordinate; by default, this rank's."""
        at = self.grid.coordinate if coordinate is None else coordinate
        return tuple(cut.part(at) if cut else runs.span(0, n) for cut, n in zip(self.cuts, self.shape, strict=True))

    @cached_property
    def cut_axes(self) -> tuple[int, ...]:
        return self.axes_of(range(len(self.shape)))

    @cached_property
    def is_partition(self) -> bool:
        """Whether each index lies in exactly one part, which need not hold after ``with_parts``."""
        return all(
            sum(cut.lengths) == n and runs.join(sorted(run for part in cut.parts for run in part)) == runs.span(0, n)
            for n, cut in self.dims
            if cut
        )

    @cached_property
    def largest_shard(self) -> int:
        return math.prod(max(cut.lengths) if cut else n for cut, n in zip(self.cuts, self.shape, strict=True))

    @cached_property
    def window(self) -> tuple[int, ...]:
        """The start of each sharded dim that is a slice of a longer one."""
        return tuple(cut.window for cut in self.cuts if cut and cut.window is not None)

    @cached_property
    def summed(self) -> ShardTensorSpec:
        return ShardTensorSpec(self.grid, self.shape, self.cuts) if self.partial else self

    def axes_of(self, dims: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(axis for dim in dims if (cut := self.cuts[dim]) for axis in cut.axes))

    def with_dims(self, dims: Iterable[tuple[int, Cut | None]]) -> ShardTensorSpec:
        """The same mesh and pending sums, with these ``(length, cut)`` dims."""
        listed = list(dims)
        return ShardTensorSpec(self.grid, tuple(n for n, _ in listed), tuple(cut for _, cut in listed), self.partial)

    @property
    def dims(self) -> list[tuple[int, Cut | None]]:
        return list(zip(self.shape, self.cuts, strict=True))

    def with_cuts(self, cuts: Mapping[int, Cut | None]) -> ShardTensorSpec:
        """Replace some cuts; a dim takes the length of its new cut."""
        return self.with_dims(
            (sum(new.lengths) if (new := cuts.get(dim, cut)) else n, new) for dim, (n, cut) in enumerate(self.dims)
        )

    def with_parts(self, cuts: Mapping[int, Cut]) -> ShardTensorSpec:
        """Regions of the same tensor: parts that may overlap or leave gaps, as halos do.

        No tensor has such a layout.
        """
        return self.with_dims((n, cuts.get(dim, cut)) for dim, (n, cut) in enumerate(self.dims))

    def with_partial(self, axes: Iterable[int]) -> ShardTensorSpec:
        return ShardTensorSpec(self.grid, self.shape, self.cuts, tuple(sorted(axes)))

    def gathered(self, dims: Iterable[int]) -> ShardTensorSpec:
        return self.with_cuts(dict.fromkeys(dims))

    def ordered(self, dims: Iterable[int]) -> ShardTensorSpec:
        """The same layout, with consecutive parts in rank order along these dims."""
        cuts = {dim: self.cuts[dim] for dim in dims}
        return self.with_cuts(
            {dim: self.grid.cut(cut.axes, self.shape[dim]) for dim, cut in cuts.items() if cut and not cut.is_ordered}
        )

    def sliced(self, dim: int, start: int, stop: int, step: int = 1) -> ShardTensorSpec:
        dims, cut = self.dims, self.cuts[dim]
        dims[dim] = (len(range(start, stop, step)), cut and cut.sliced(start, stop, step))
        return self.with_dims(dims)

    def describe(self) -> str:
        """The layout in words: ``dim 1 over "row" (4+3)``."""

        def names(axes: Sequence[int]) -> str:
            return " and ".join(f'"{self.grid.names[axis]}"' for axis in axes)

        terms = [
            f"dim {dim} {'' if cut.is_ordered else 'interleaved '}over {names(cut.axes)} "
            f"({'+'.join(map(str, cut.lengths))})"
            for dim, cut in enumerate(self.cuts)
            if cut
        ]
        return ", ".join(terms + [f"partial over {names(self.partial)}"] * bool(self.partial)) or "replicated"

    def __repr__(self) -> str:
        return f"ShardTensorSpec({self.shape}, {self.describe()})"
