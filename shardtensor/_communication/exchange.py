"""One rank's side of a movement: pack what others want, swap, and put what arrives in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardtensor._collectives import transport
from shardtensor._communication import opaque
from shardtensor._layout import runs, strides
from shardtensor._layout.grid import Grid
from shardtensor._layout.runs import Runs
from shardtensor._layout.strides import Order
from shardtensor._torch.compiling import is_recording

Box = tuple[Runs, ...]
#: Folds its second argument into its first, in place.
Combine = Callable[[Tensor, Tensor], object]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class Selection:
    """A box within a local tensor."""

    def __init__(self, part: Box, stored: Box) -> None:
        places = [runs.positions(wanted, held) for wanted, held in zip(part, stored, strict=True)]
        self.shape = tuple(map(runs.count, places))
        self.numel = math.prod(self.shape)
        self._narrowed = [
            (dim, place[0][0] if place else 0, self.shape[dim])
            for dim, place in enumerate(places)
            if len(place) <= 1 and self.shape[dim] != runs.count(stored[dim])
        ]
        self._scattered = {dim: place for dim, place in enumerate(places) if len(place) > 1}
        self.is_scattered = bool(self._scattered)
        #: The smallest range of each dim that holds the box.
        self.hull = tuple((place[0][0], place[-1][1]) if place else (0, 0) for place in places)

    def _narrow(self, local: Tensor) -> Tensor:
        for dim, start, length in self._narrowed:
            local = local.narrow(dim, start, length)
        return local

    def read(self, local: Tensor) -> Tensor:
        local = self._narrow(local)
        for dim, place in self._scattered.items():
            local = local.index_select(dim, runs.indices(place, local.device))
        return local

    def read_hull(self, hull: Tensor) -> Tensor:
        for dim, place in self._scattered.items():
            hull = hull.index_select(dim, runs.indices(runs.shift(place, -place[0][0]), hull.device))
        return hull

    def write(self, local: Tensor, values: Tensor, combine: Combine | None = None) -> None:
        if not self._scattered:
            (combine or Tensor.copy_)(self._narrow(local), values)
            return
        if combine:
            combine(current := self.read(local), values)
            values = current
        dims, front = tuple(self._scattered), tuple(range(len(self._scattered)))
        index = torch.meshgrid([runs.indices(place, local.device) for place in self._scattered.values()], indexing="ij")
        self._narrow(local).movedim(dims, front).index_put_(index, values.movedim(dims, front).to(local.dtype))


def intersect(first: Box, second: Box) -> Box | None:
    common = tuple(runs.intersect(a, b) for a, b in zip(first, second, strict=True))
    return common if all(common) else None


def share_of(box: Box | None, number: int, count: int) -> Box | None:
    """One of ``count`` nearly equal parts of a box, or None if it is empty."""
    if count == 1 or box is None:
        return box
    lengths = list(map(runs.count, box))
    dim = next((dim for dim, length in enumerate(lengths) if length >= 4 * count), lengths.index(max(lengths)))
    places = runs.span(lengths[dim] * number // count, lengths[dim] * (number + 1) // count)
    return (*box[:dim], runs.take(box[dim], places), *box[dim + 1 :]) if places else None


@dataclass(frozen=True)
class Exchange:
    """This rank's side of a movement. Peers are mesh ranks, and include this rank itself."""

    grid: Grid
    sends: dict[int, Selection]
    receives: dict[int, Selection]
    shape: tuple[int, ...]
    #: Whether any rank sends to another. All ranks agree on it.
    communicates: bool
    #: Peers whose values are combined with what an earlier peer delivered.
    later_terms: frozenset[int] = frozenset()
    #: Whether it makes no new replicas, which a compiler that saw into it might round differently on each rank.
    stays_cut: bool = False
    #: Whether it is one of several exchanges that fill the same result.
    is_round: bool = False

    def __call__(self, local: Tensor, order: Order | None = None, combine: Combine = Tensor.add_) -> Tensor:
        """Run the exchange and return the wanted box. It is dense in ``order``, or may be a view if nothing is sent."""
        return self.start(local, order, combine)()

    def start(
        self, local: Tensor, order: Order | None = None, combine: Combine = Tensor.add_, into: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """Start sending. Call the result to wait for the wanted box, which goes in ``into`` if that is given."""
        me = self.grid.rank
        if into is None and not self.communicates and me in self.sends and self.sends[me].shape == self.shape:
            return functools.partial(self.sends[me].read, local)
        arrivals: Callable[[], dict[int, Tensor]]
        if not self.communicates:
            arrivals = dict
        elif not is_recording():
            arrivals = self._swap(lambda peer: self.sends[peer].read(local), local.dtype, local.device, order)
        elif self._is_halo and combine is Tensor.add_:
            arrivals = self._record_swap(local, order).copy
        else:
            (result,) = opaque.record(lambda shard: [self(shard, order, combine)], local)
            return lambda: result if into is None else into.copy_(result)
        return functools.partial(self._finish, local, arrivals, order, combine, into)

    @property
    def _is_halo(self) -> bool:
        """Whether this is a halo exchange: a few plain slices arrive around a larger one that stays."""
        own = self.receives.get(self.grid.rank)
        if not self.stays_cut or any(place.is_scattered for place in (*self.sends.values(), *self.receives.values())):
            return False
        return own is not None and 4 * own.numel >= 3 * math.prod(self.shape)

    def _record_swap(self, local: Tensor, order: Order | None) -> dict[int, Tensor]:
        """Record the exchange in a graph. Only what travels enters the opaque op, so the rest can be fused."""
        targets, sources = (
            [peer for peer, place in side.items() if peer != self.grid.rank and place.numel]
            for side in (self.sends, self.receives)
        )

        def swap(like: Tensor, *parts: Tensor) -> list[Tensor]:
            arrived = self._swap(dict(zip(targets, parts, strict=True)).__getitem__, like.dtype, like.device, order)()
            return [arrived[peer] for peer in sources]

        parts = (self.sends[peer].read(local) for peer in targets)
        return dict(zip(sources, opaque.record(swap, local.new_zeros(1), *parts), strict=True))

    def _finish(
        self,
        local: Tensor,
        arrivals: Callable[[], dict[int, Tensor]],
        order: Order | None,
        combine: Combine,
        into: Tensor | None,
    ) -> Tensor:
        pieces, me = arrivals(), self.grid.rank
        if me in self.sends:
            pieces[me] = self.sends[me].read(local)
        dtype = accumulation_dtype(local.dtype) if self.later_terms else None
        result = (
            strides.empty(self.shape, order, local, dtype) if into is None or dtype not in (None, into.dtype) else into
        )
        covered = sum(place.numel for peer, place in self.receives.items() if peer not in self.later_terms)
        if covered < result.numel() and not self.is_round:
            result.zero_()
        # Terms are combined in a fixed order, so replicas of a sum agree to the bit.
        for peer, place in self.receives.items():
            place.write(result, pieces[peer], combine if peer in self.later_terms else None)
        return result.to(local.dtype) if into is None or result is into else into.copy_(result)

    def _swap(
        self, part_for: Callable[[int], Tensor], dtype: torch.dtype, device: torch.device, order: Order | None
    ) -> Callable[[], dict[int, Tensor]]:
        grid = self.grid
        sent, received = (
            [side[peer].numel if peer in side and peer != grid.rank else 0 for peer in grid.group_order]
            for side in (self.sends, self.receives)
        )

        def unpack(buffer: Tensor, counts: Sequence[int], side: dict[int, Selection]) -> dict[int, Tensor]:
            return {
                peer: flat.as_strided(side[peer].shape, strides.dense_strides(side[peer].shape, order))
                for peer, flat in zip(grid.group_order, buffer.split(list(counts)), strict=True)
                if flat.numel()
            }

        outgoing = torch.empty(sum(sent), dtype=dtype, device=grid.device)
        for peer, slot in unpack(outgoing, sent, self.sends).items():
            slot.copy_(part_for(peer))
        # Bytes travel, because backends differ in the dtypes that they accept.
        width = dtype.itemsize
        counts = [n * width for n in received], [n * width for n in sent]
        wait = transport.all_to_all(grid, outgoing.view(torch.uint8), *counts)

        def arrivals() -> dict[int, Tensor]:
            incoming = wait()
            return unpack(incoming.view(dtype).to(device), received, self.receives) if any(received) else {}

        return arrivals
