"""The one window calculation: given the cuts of the windows, which box of the image does each rank need?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtensor._communication.movement import start_halo, start_move, start_move_back
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import empty as empty_in_order
from shardtensor._layout.strides import order_of
from shardtensor._tensor.local import fetch, grid_of, spec_of

#: The share of a rank's windows that may be computed twice, so that the rest need not wait for the halo.
MOST_IN_STRIPS = 1 / 16


class Sliding(NamedTuple):
    """How windows slide along one dim."""

    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, length: int, ceil_mode: bool = False) -> int:
        """How many windows there are. With ``ceil_mode`` the last may stick out, if it starts before the padding."""
        count = (length + 2 * self.padding - self.span + ceil_mode * (self.stride - 1)) // self.stride + 1
        return count - (ceil_mode and (count - 1) * self.stride >= length + self.padding)

    def reach(self, first: int, stop: int) -> tuple[int, int]:
        """The interval that these windows cover, which runs into the padding at the edges."""
        return first * self.stride - self.padding, (stop - 1) * self.stride - self.padding + self.span


def slidings(ndim: int, *settings: int | Sequence[int]) -> tuple[Sliding, ...]:
    """One per dim, from kernel, stride, padding and dilation as torch takes them: one number may stand for all."""
    listed = [[setting] if isinstance(setting, int) else list(setting) for setting in settings]
    listed[1] = listed[1] or listed[0]
    return tuple(Sliding(*(values[dim % len(values)] for values in listed)) for dim in range(ndim))


def spatial_layout(x: Tensor, ndim: int, *others: Tensor | None, whole_channels: bool = False) -> ShardTensorSpec:
    """The layout of ``x``, with one interval per rank along each of its last ``ndim`` dims."""
    spec = spec_of(x, grid_of("a window op", (x, *others))).summed
    dims, channels = range(x.ndim - ndim, x.ndim), x.ndim - ndim - 1
    if whole_channels and spec.cuts[channels]:
        longest = max(dims, key=lambda dim: (spec.cuts[dim] is None, spec.shape[dim]))
        cut = spec.grid.cut(spec.axes_of([channels, longest]), spec.shape[longest])
        spec = spec.with_cuts({channels: None, longest: cut})
    return spec.ordered(dims)


def clamped(start: int, stop: int, length: int) -> tuple[tuple[int, int], ...]:
    """An interval's part of a dim."""
    start, stop = max(start, 0), min(stop, length)
    return ((start, stop),) if stop > start else ()


class Strip(NamedTuple):
    """The windows at one end of a dim that reach into the halo, and the range of the box that they cover."""

    dim: int
    windows: range
    covered: range


class Tiling:
    """An image and a grid of windows on it, cut on the same axes. Each rank's *box* is what its windows cover.

    Along a cut dim the box includes the padding, so the local kernel is told to add none.
    """

    def __init__(self, image: ShardTensorSpec, windows: ShardTensorSpec, slides: tuple[Sliding, ...]) -> None:
        self.image, self.windows = image, windows
        self.is_idle = 0 in windows.local_shape
        #: The padding that is left for the local kernel.
        self.padding = [slide.padding for slide in slides]
        #: For each cut dim, where this rank's box starts and stops.
        self.reach: dict[int, tuple[int, int]] = {}
        parts, first = {}, len(image.shape) - len(slides)
        for dim, slide in enumerate(slides, first):
            if cut := windows.cuts[dim]:
                covered = (clamped(*slide.reach(*part[0]), image.shape[dim]) if part else () for part in cut.parts)
                parts[dim] = Cut(cut.axes, cut.sides, tuple(covered))
                ours = windows.box()[dim]
                self.reach[dim] = slide.reach(*ours[0]) if ours else (0, 0)
                self.padding[dim - first] = 0
        self._boxes = image.with_parts(parts)
        self._has_moved = self._boxes != image
        sides = {dim: stop - start for dim, (start, stop) in self.reach.items()}
        self.box_shape = tuple(sides.get(dim, length) for dim, length in enumerate(image.local_shape))
        #: For each cut dim, how much of the box is padding, before and after.
        self._margins = {}
        for dim, (start, _) in self.reach.items():
            before = min(max(-start, 0), sides[dim])
            self._margins[dim] = before, sides[dim] - before - self._boxes.local_shape[dim]
        #: If windows over the bare shard, padded by this much, line up with this rank's: the padding, and the strips.
        self.bare = self._bare(slides, first) if self._has_moved and not self.is_idle else None

    def _bare(self, slides: tuple[Sliding, ...], first: int) -> tuple[list[int], list[Strip]] | None:
        padding, strips = list(self.padding), []
        for dim, (start, stop) in self.reach.items():
            if not (own := self.image.box()[dim]):
                return None
            (low, high), slide, count = own[0], slides[dim - first], self.windows.local_shape[dim]
            padding[dim - first] = low - start
            if low < start or stop < high or slide._replace(padding=low - start).count(high - low) != count:
                return None
            before = -((start - low) // slide.stride) if low else 0
            after = -((high - stop) // slide.stride) if high < self.image.shape[dim] else 0
            for windows in filter(None, (range(before), range(count - after, count))):
                covered = range(*slide._replace(padding=0).reach(windows.start, windows.stop))
                strips.append(Strip(dim, windows, covered))
        share = sum(len(strip.windows) / self.windows.local_shape[strip.dim] for strip in strips)
        return (padding, strips) if share <= MOST_IN_STRIPS else None

    def _inside(self, box: Tensor) -> Tensor:
        for dim, (before, _) in self._margins.items():
            box = box.narrow(dim, before, self._boxes.local_shape[dim])
        return box

    def _padded_box(self, local: Tensor, order: Sequence[int], fill: float) -> Tensor:
        box = empty_in_order(self.box_shape, order, local)
        for dim, (before, after) in self._margins.items():
            box.narrow(dim, 0, before).fill_(fill)
            box.narrow(dim, box.shape[dim] - after, after).fill_(fill)
        return box

    def pull(self, image: Tensor, fill: float = 0) -> Tensor:
        """This rank's box; only to be read."""
        return self.start_pull(image, fill)()

    def start_pull(self, image: Tensor, fill: float = 0) -> Callable[[], Tensor]:
        local, order = fetch(image, self.image), order_of(image.stride())
        if self.box_shape == self._boxes.local_shape:
            return start_move(local, self.image, self._boxes, order)
        if not self._has_moved:
            margins = [n for dim in range(local.ndim)[::-1] for n in self._margins.get(dim, (0, 0))]
            return lambda: F.pad(local, margins, value=fill)
        box = self._padded_box(local, order, fill)
        wait = start_move(local, self.image, self._boxes, order, out=self._inside(box))
        return lambda: (wait(), box)[1]

    def start_strips(self, local: Tensor, order: tuple[int, ...]) -> Callable[[], list[Tensor]]:
        """In place of ``start_pull``, where ``bare`` is set: only the strips' parts of the box."""
        assert self.bare
        box, strips = self._padded_box(local, order, 0), self.bare[1]
        wait = start_halo(local, self.image, self._boxes, order, self._inside(box))
        own, starts = box, {dim: self.image.box()[dim][0][0] - start for dim, (start, _) in self.reach.items()}
        for dim, start in starts.items():
            own = own.narrow(dim, start, local.shape[dim])
        for dim, _, covered in strips:
            band = (slice(None),) * dim + (slice(max(covered.start - starts[dim], 0), covered.stop - starts[dim]),)
            own[band] = local[band]

        def finish() -> list[Tensor]:
            wait()
            return [box.narrow(dim, covered.start, len(covered)) for dim, _, covered in strips]

        return finish

    def push(self, box: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The adjoint of ``pull``: this rank's shard of the sum of all boxes."""
        return self.start_push(box, order)()

    def start_push(self, box: Tensor, order: Sequence[int] | None = None) -> Callable[[], Tensor]:
        return start_move_back(self._inside(box), self._boxes, self.image, None if order is None else tuple(order))

    def positions(self, dim: int, device: torch.device) -> Tensor:
        """Where each place of the box lies in the image along ``dim``."""
        return torch.arange(*self.reach.get(dim, (0, self.image.shape[dim])), device=device)


tiling = cached_plan(Tiling)
