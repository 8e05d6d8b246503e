"""The one window calculation: given the cuts of the windows, which box of the image does each rank need?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtensor._communication.movement import move, move_back, start_move
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import empty as empty_in_order
from shardtensor._layout.strides import order_of
from shardtensor._tensor.local import fetch, grid_of, spec_of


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

    def _inside(self, box: Tensor) -> Tensor:
        for dim, (before, _) in self._margins.items():
            box = box.narrow(dim, before, self._boxes.local_shape[dim])
        return box

    def pull(self, image: Tensor, fill: float = 0) -> Tensor:
        """This rank's box; only to be read."""
        local, order = fetch(image, self.image), order_of(image.stride())
        if self.box_shape == self._boxes.local_shape:
            return move(local, self.image, self._boxes, order)
        if not self._has_moved:
            return F.pad(
                local, [n for dim in range(local.ndim)[::-1] for n in self._margins.get(dim, (0, 0))], value=fill
            )
        box = empty_in_order(self.box_shape, order, local)
        for dim, (before, after) in self._margins.items():
            box.narrow(dim, 0, before).fill_(fill)
            box.narrow(dim, box.shape[dim] - after, after).fill_(fill)
        start_move(local, self.image, self._boxes, order, out=self._inside(box))()
        return box

    def push(self, box: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The adjoint of ``pull``: this rank's shard of the sum of all boxes."""
        return move_back(self._inside(box), self._boxes, self.image, None if order is None else tuple(order))

    def positions(self, dim: int, device: torch.device) -> Tensor:
        """Where each place of the box lies in the image along ``dim``."""
        return torch.arange(*self.reach.get(dim, (0, self.image.shape[dim])), device=device)


tiling = cached_plan(Tiling)
