"""Movements that depend on values: each rank names the rows that it reads or writes, and each row travels once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from shardtensor._collectives import transport
from shardtensor._layout import strides
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._torch.tracing import is_tracing


def swap(grid: Grid, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send the next ``sent[p]`` rows to each rank ``p``, and return ``received[p]`` from each, in rank order."""
    order, row, device = grid.group_order, rows.shape[1:], rows.device
    is_reordered = order != sorted(order)
    if is_reordered:
        pieces = rows.split(list(sent))
        rows = torch.cat([pieces[peer] for peer in order])
    sent, received = ([counts[peer] for peer in order] for counts in (sent, received))
    width = math.prod(row) * rows.itemsize
    outgoing = rows.to(grid.device).contiguous().as_strided((rows.numel(),), (1,)).view(torch.uint8)
    incoming = transport.all_to_all(grid, outgoing, [n * width for n in received], [n * width for n in sent])()
    rows = incoming.view(rows.dtype).view(sum(received), *row).to(device)
    if is_reordered:
        pieces = rows.split(received)
        rows = torch.cat([pieces[order.index(peer)] for peer in range(grid.size)])
    return rows


def swap_counts(grid: Grid, counts: Sequence[int]) -> list[int]:
    """Send each rank a number, and return the one that each sent here."""
    return swap(grid, torch.tensor(counts, device=grid.device), [1] * grid.size, [1] * grid.size).tolist()


def _unravel(flat: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(flat // step % max(n, 1) for n, step in zip(shape, strides.dense_strides(shape), strict=True))


def _owner(grid: Grid, position: Iterable[tuple[int, int]]) -> int:
    """The first rank at these ``(axis, coordinate)`` pairs."""
    return sum(at * math.prod(grid.shape[axis + 1 :]) for axis, at in position)


@functools.lru_cache(maxsize=64)
def _directory(grid: Grid, cut: Cut, device: torch.device) -> Tensor:
    """A table of the cut's intervals in ascending order. Its rows: the start, the owner, local less global index."""
    entries = []
    for at, part in zip(itertools.product(*map(range, cut.sides)), cut.parts, strict=True):
        owner, stored = _owner(grid, zip(cut.axes, at, strict=True)), 0
        for start, stop in part:
            entries.append((start, owner, stored - start))
            stored += stop - start
    table = torch.tensor(sorted(entries), dtype=torch.int64, device="cpu").view(-1, 3).T.contiguous()
    return table.to(device, non_blocking=True)


def _distinct(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """As ``unique`` with its inverse, for keys below ``limit``. Many keys among few values need no sort."""
    if limit > 4 * keys.numel():
        return keys.unique(return_inverse=True)
    is_used = keys.new_zeros(limit, dtype=torch.bool).index_fill_(0, keys.flatten(), True)
    return is_used.nonzero().flatten(), is_used.cumsum(0).sub_(1)[keys]


def _latest(groups: Tensor, count: int, times: Tensor) -> Tensor:
    """For each group, the position of its member with the highest time. Times are distinct."""
    highest = times.new_zeros(count).scatter_reduce_(0, groups, times, "amax")
    members = torch.arange(len(groups), device=groups.device).where(times == highest[groups], 0)
    return highest.zero_().scatter_reduce_(0, groups, members, "amax")


class Route:
    """Carries rows between this rank's points and their owners, in a tensor that is laid out as ``spec``.

    ``indices`` has global indices for some dims; they broadcast to the points. A rank deals with those that differ
    from it along ``axes`` only: the axes that cut the rows, to read, and those that cut the points, to write.
    A compiled graph must use a route inside one op, as what travels differs from run to run.
    """

    def __init__(self, spec: ShardTensorSpec, indices: Mapping[int, Tensor], axes: Sequence[int]) -> None:
        self.spec, self.grid, self.communicates = spec, spec.grid, bool(axes)
        #: The longest shard along each indexed dim. A place is a flat position in a box of this shape.
        self._box = [max(cut.lengths) if (cut := spec.cuts[dim]) else spec.shape[dim] for dim in indices]
        capacity = max(math.prod(self._box), 1)
        if is_tracing():
            self._assume_spread(indices, axes)
            return
        self._raise_if_outside(indices)
        distinct, self._slots = _distinct(self._keys(indices, capacity), self.grid.size * capacity)
        self._count = len(distinct)
        bounds = torch.searchsorted(distinct, torch.arange(self.grid.size + 1, device=distinct.device) * capacity)
        spans = self._spans(bounds.tolist(), spec.axes_of(indices), axes)
        #: Which of the distinct rows each peer holds, end to end. Replicas hold the same ones.
        self._dealt = torch.cat([torch.arange(*span, device=distinct.device) for span in spans])
        self._asked = [stop - start for start, stop in spans]
        self._served = swap_counts(self.grid, self._asked) if self.communicates else self._asked
        if min(self._served) < 0:
            self.grid.agree(lambda: None)
        places = (distinct[self._dealt] % capacity).to(torch.int32 if capacity < 2**31 else torch.int64)
        self._places = self._to_owners(places).long()

    def _assume_spread(self, indices: Mapping[int, Tensor], axes: Sequence[int]) -> None:
        """Plan for fake tensors, which have no values: the points name as many rows as they can, all over the mesh."""
        self._slots = functools.reduce(torch.add, (index.long() for index in indices.values())).contiguous()
        self._count = min(self._slots.numel(), math.prod(self.spec.shape[dim] for dim in indices))
        row_axes = self.spec.axes_of(indices)
        share = -(-self._count // math.prod(self.grid.sides(row_axes).values()))
        spans = self._spans([owner * share for owner in range(self.grid.size + 1)], row_axes, axes)
        self._asked = self._served = [stop - start for start, stop in spans]
        self._dealt = self._slots.new_empty(sum(self._asked))
        self._places = self._to_owners(self._dealt.int()).long()

    def _raise_if_outside(self, indices: Mapping[int, Tensor]) -> None:
        def check() -> None:
            for dim, index in indices.items():
                length = self.spec.shape[dim]
                for end in torch.stack(index.aminmax()).tolist() if index.numel() else ():
                    if not -length <= end < length:
                        raise IndexError(f"index {end} is out of bounds for dimension {dim} with size {length}")

        try:
            return check()
        except IndexError:
            if not self.communicates:
                raise
        # The others are waiting for counts. A negative one brings them to agree on the error.
        swap_counts(self.grid, [-1] * self.grid.size)
        self.grid.agree(check)

    def _keys(self, indices: Mapping[int, Tensor], capacity: int) -> Tensor:
        """For each point, ``owner * capacity + place``."""
        terms = []
        for (dim, index), step in zip(indices.items(), strides.dense_strides(self._box), strict=True):
            term = index.long().remainder(max(self.spec.shape[dim], 1)).contiguous()
            if cut := self.spec.cuts[dim]:
                starts, owners, shifts = _directory(self.grid, cut, index.device)
                interval = torch.bucketize(term, starts[1:], right=True, out_int32=True)
                terms.append(term.mul_(step).add_((owners * capacity + shifts * step)[interval]))
            else:
                terms.append(term.mul_(step))
        return functools.reduce(torch.add, terms)

    def _spans(self, bounds: list[int], row_axes: Sequence[int], axes: Sequence[int]) -> list[tuple[int, int]]:
        grid, spans = self.grid, []
        for at in grid.coordinates:
            owner = _owner(grid, ((axis, at[axis]) for axis in row_axes))
            is_peer = all(at[axis] == ours for axis, ours in enumerate(grid.coordinate) if axis not in axes)
            spans.append((bounds[owner], bounds[owner + 1]) if is_peer else (0, 0))
        return spans

    def _to_owners(self, rows: Tensor) -> Tensor:
        return swap(self.grid, rows, self._asked, self._served) if self.communicates else rows

    def read(self, local: Tensor, dim: int) -> Tensor:
        """Each point's row, with the points' dims from ``dim`` on. ``local`` has the indexed dims first."""
        rows = local[_unravel(self._places, self._box)]
        rows = swap(self.grid, rows, self._served, self._asked) if self.communicates else rows
        picked = rows.movedim(0, dim).index_select(dim, self._slots.flatten())
        return picked.view(picked.shape[:dim] + self._slots.shape + picked.shape[dim + 1 :])

    def sums(self, values: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Local indices, and the terms to add there. ``values`` has the points' dims first."""
        rows = values.new_zeros(self._count, *values.shape[self._slots.ndim :])
        rows = rows.index_put_((self._slots[None],), values[None], accumulate=True)[self._dealt]
        return _unravel(self._places, self._box), self._to_owners(rows)

    def last_writes(self, values: Tensor, times: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Local indices, and what to write there: of points that name one row, that with the highest time."""
        times = times.flatten()
        ours = _latest(self._slots.flatten(), self._count, times)[self._dealt]
        rows = self._to_owners(values[None][_unravel(ours, (1, *self._slots.shape))])
        groups = torch.searchsorted(self._places.sort().values, self._places)
        winners = _latest(groups, len(groups), self._to_owners(times[ours]))[groups]
        return _unravel(self._places, self._box), rows[winners]
