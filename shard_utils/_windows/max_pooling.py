"""Max pooling, whose indices count in the whole image."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shard_utils._windows.blocks import in_blocks
from shard_utils._windows.filters import adaptive_windows, register_whole_images
from shard_utils._windows.sliding import Sliding, clamped, slidings, spatial_layout, tiling
from shard_utils._windows.taps import Taps, resample
from shardtensor._communication.movement import move
from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import handler
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import order_of
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import assemble, fetch
from shardtensor._torch.tracing import cache_outside_tracing

aten = torch.ops.aten


class _Windows(NamedTuple):
    """The windows along one dim: sliding ones, or else adaptive ones."""

    length: int
    number: int
    slide: Sliding | None = None

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        if self.slide is None:
            return adaptive_windows(self.length, self.number)
        starts = np.arange(self.number) * self.slide.stride - self.slide.padding
        return starts, starts + self.slide.span


def _sliding_windows(
    lengths: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[_Windows]:
    slides = slidings(len(lengths), kernel, stride, padding, dilation)
    return [_Windows(n, slide.count(n, ceil_mode), slide) for n, slide in zip(lengths, slides, strict=True)]


@cache_outside_tracing
def _members(windows: _Windows, device: torch.device) -> tuple[Taps, Tensor, int]:
    """Each window's places, end to end and filled up with its last one; their first places; and their step."""
    (starts, stops), step = windows.bounds(), windows.slide.dilation if windows.slide else 1
    starts = np.where(starts < 0, starts % step, starts)
    counts = -((starts - np.minimum(stops, windows.length)) // step)
    places = starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1) * step
    return Taps.picking(places.flatten(), windows.length), torch.as_tensor(starts).to(device), step


def _pool_by_dim(x: Tensor, all_windows: Sequence[_Windows]) -> tuple[Tensor, Tensor]:
    """One dim at a time, last first. A window may be spread over many ranks, which then compare their maxima."""
    ndim = len(all_windows)
    layout = resized(spatial_layout(x, ndim), [*x.shape[:-ndim], *(windows.number for windows in all_windows)])
    indices, weight = None, 1
    for dim, windows in reversed(list(enumerate(all_windows, x.ndim - ndim))):
        taps, starts, step = _members(windows, x.device)

        def by_window(tensor: Tensor, dim: int = dim, taps: Taps = taps, number: int = windows.number) -> Tensor:
            return resample(tensor, spatial_layout(tensor, ndim), {dim: taps}).unflatten(dim, (number, -1))

        x, best = by_window(x).max(dim + 1)
        places = (best * step + starts.view(-1, *[1] * (x.ndim - dim - 1))) * weight
        if indices is not None:
            members = by_window(indices)
            is_best = torch.arange(members.shape[dim + 1], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
            places = places + (members * (is_best == best.unsqueeze(dim + 1))).sum(dim + 1)
        indices, weight = places, weight * windows.length
    assert indices is not None
    return reshard(x, layout), reshard(indices, layout)


def max_pool(op: Any, ndim: int, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    if not (x.is_floating_point() and x.numel()):
        return NotImplemented
    windows, source = _sliding_windows(x.shape[-ndim:], *arguments), spatial_layout(x, ndim)
    slides = tuple(each.slide for each in windows if each.slide)
    target = resized(source, [*x.shape[:-ndim], *(each.number for each in windows)])
    idles_ranks = any(cut and len(cut.parts) > n for n, cut in target.dims[-ndim:])
    if idles_ranks and all(n * s.kernel <= 2 * length and s.span <= length for length, n, s in windows if s):
        return _pool_by_dim(x, windows)
    tiles = tiling(source, target, slides)
    box = tiles.pull(x, -math.inf)
    if tiles.is_idle:
        values, indices = box.new_empty(target.local_shape), box.new_empty(target.local_shape, dtype=torch.int64)
    else:
        kernel, stride, _, dilation = zip(*slides, strict=True)
        values, indices = op(box, kernel, stride, tiles.padding, dilation, *arguments[4:])
        del box
        in_image = indices.new_zeros(())
        for dim, slide in enumerate(slides, x.ndim - ndim):
            places = tiles.positions(dim, x.device)
            # A window of nothing but -inf names its first place, which must not be one in the padding.
            in_image = in_image[..., None] * x.shape[dim] + places.where(places >= 0, places % slide.dilation)
        in_blocks(lambda block: in_image.flatten()[block], range(x.ndim), indices, indices)
    order = order_of(x.stride())
    return assemble(values, target, order), assemble(indices, target, order)


def adaptive_max_pool(x: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    if not (x.is_floating_point() and x.numel() and all(size)):
        return NotImplemented
    return _pool_by_dim(x, list(map(_Windows, x.shape[-len(size) :], size)))


@functools.lru_cache(maxsize=1024)
def _touching(windows: _Windows, cut: Cut) -> Cut:
    """For each part of the image, the windows that overlap it."""
    starts, stops = windows.bounds()

    def overlapping(start: int, stop: int) -> tuple[tuple[int, int], ...]:
        return clamped(int(np.searchsorted(stops, start, "right")), int(np.searchsorted(starts, stop)), windows.number)

    return Cut(cut.axes, cut.sides, tuple(overlapping(*part[0]) if part else () for part in cut.parts))


def _scatter_back(grad: Tensor, x: Tensor, indices: Tensor, all_windows: Sequence[_Windows]) -> Tensor:
    """Each rank looks at the windows that overlap its part of the image, and keeps the maxima that lie in it."""
    first = x.ndim - len(all_windows)
    image: ShardTensorSpec = spatial_layout(x, len(all_windows), grad)
    pooled = resized(image, grad.shape)
    overlaps = {dim: _touching(each, cut) for dim, each in enumerate(all_windows, first) if (cut := image.cuts[dim])}
    local_grad, local_indices = (move(fetch(t, pooled), pooled, pooled.with_parts(overlaps)) for t in (grad, indices))
    result, sides = local_grad.new_empty(image.local_shape), image.local_shape[first:]

    def scatter(grads: Tensor, maxima: Tensor) -> Tensor:
        places, is_ours = torch.zeros_like(maxima), torch.ones_like(maxima, dtype=torch.bool)
        for dim, side in enumerate(sides, first):
            place = maxima // math.prod(x.shape[dim + 1 :]) % x.shape[dim] - image.box()[dim][0][0]
            is_ours &= (place >= 0) & (place < side)
            places = places * side + place
        totals = grads.new_zeros(*grads.shape[:first], math.prod(sides))
        places, grads = (t.where(is_ours, 0).flatten(first) for t in (places, grads))
        return totals.scatter_add_(first, places, grads).unflatten(first, sides)

    return assemble(
        in_blocks(scatter, range(first), result, local_grad, local_indices) if result.numel() else result, image
    )


def max_pool_backward(ndim: int, grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    return _scatter_back(grad, x, arguments[-1], _sliding_windows(x.shape[-ndim:], *arguments[:-1]))


def adaptive_max_pool_backward(ndim: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _scatter_back(grad, x, indices, list(map(_Windows, x.shape[-ndim:], grad.shape[-ndim:])))


for _ndim in (2, 3):
    _sliding, _adaptive = f"max_pool{_ndim}d_with_indices", f"adaptive_max_pool{_ndim}d"
    for _name in (_sliding, f"{_sliding}_backward", _adaptive, f"{_adaptive}_backward", f"max_unpool{_ndim}d"):
        register_whole_images(getattr(aten, _name).default, _ndim)
    handler(_op := getattr(aten, _sliding).default)(functools.partial(max_pool, _op, _ndim))
    handler(getattr(aten, f"{_sliding}_backward").default)(functools.partial(max_pool_backward, _ndim))
    handler(getattr(aten, _adaptive).default)(adaptive_max_pool)
    handler(getattr(aten, f"{_adaptive}_backward").default)(functools.partial(adaptive_max_pool_backward, _ndim))
