"""Padding from the image's own values, average pooling and interpolation, as taps along each dim."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from shard_utils._windows.interpolation import INTERPOLATIONS, interpolation_taps
from shard_utils._windows.sliding import Sliding, slidings, spatial_layout
from shard_utils._windows.taps import Taps, resample
from shardtensor._base.context import local_kernel
from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import handler, has_own_backward, rule
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.local import spec_of
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten


def _filtered(x: Tensor, maps: Sequence[Taps]) -> Tensor:
    return resample(x, spatial_layout(x, len(maps)), dict(enumerate(maps, x.ndim - len(maps))))


def _filtered_back(grad: Tensor, x: Tensor, maps: Sequence[Taps]) -> Tensor:
    layout = spatial_layout(x, len(maps), grad)
    transposed = {dim: taps.transposed for dim, taps in enumerate(maps, x.ndim - len(maps))}
    return resample(grad, resized(layout, grad.shape), transposed, layout)


def register_whole_images(op: Any, ndim: int) -> None:
    """Where the last dims are whole, or the handler declines, torch's kernel runs on whole images."""
    images = "..." + "_" * ndim
    rule(op, reshards=True)(lambda *_, **__: f"{images}->{images}")


def _register(op: Any, backward: Any, ndim: int, maps: Callable[..., Sequence[Taps]], any_dtype: bool = False) -> None:
    """``maps`` takes the lengths of the last ``ndim`` dims and the op's other arguments."""
    register_whole_images(op, ndim)

    @handler(op)
    def forward(x: Tensor, *arguments: Any) -> Tensor:
        is_handled = x.numel() and (any_dtype or x.is_floating_point())
        return _filtered(x, maps(x.shape[-ndim:], *arguments)) if is_handled else NotImplemented

    @handler(backward)
    def adjoint(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
        if not grad.numel():
            return NotImplemented
        return _filtered_back(grad, x, maps(x.shape[-ndim:], *(arguments or [grad.shape[-ndim:]])))


@functools.lru_cache(maxsize=64)
def _padding_taps(mode: Any, length: int, before: int, after: int) -> Taps:
    places, crop = np.arange(length), slice(max(-before, 0), min(after, 0) or None)
    grown = max(before, 0), max(after, 0)
    # Circular padding crops first and the other modes last, as in torch.
    return Taps.picking(
        np.pad(places[crop], grown, mode) if mode == "wrap" else np.pad(places, grown, mode)[crop], length
    )


def _padding(mode: str, lengths: Sequence[int], pad: Sequence[int]) -> list[Taps]:
    sides = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return [_padding_taps(mode, length, *side) for length, side in zip(lengths, sides, strict=True)]


class _Filter(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: dict[int, Taps], layout: ShardTensorSpec) -> Tensor:
        with local_kernel():
            result = resample(x, layout, maps)
        ctx.maps, ctx.layout = maps, spec_of(result, layout.grid)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Filter.apply(grad, {dim: taps.transposed for dim, taps in ctx.maps.items()}, ctx.layout), None, None


def pad_along(x: ShardTensor, sides: Mapping[int, tuple[int, int]], mode: str) -> Tensor:
    """Pad any dims, in one of numpy's modes. Differentiable."""
    maps = {dim: _padding_taps(mode, x.shape[dim], *side) for dim, side in sides.items() if any(side)}
    watch(x)
    return _Filter.apply(x, maps, x.spec.summed.ordered(maps)) if maps else x


def _circular_pad(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Torch builds this mode from an empty tensor, which would not know how to be cut."""
    given = dict(zip(("input", "pad", "mode", "value"), args, strict=False)) | kwargs
    x, pad = given["input"], given["pad"]
    if given.get("mode") != "circular" or not (x.numel() and any(pad)):
        return NotImplemented
    with local_kernel():
        if not F.pad(torch.empty(x.shape, device="meta"), pad, "circular", given.get("value")).numel():
            return NotImplemented
    return pad_along(x, dict(zip(reversed(range(x.ndim)), zip(pad[::2], pad[1::2], strict=True), strict=False)), "wrap")


def _averages(starts: np.ndarray, stops: np.ndarray, divisors: np.ndarray, length: int) -> Taps:
    counts = stops - starts
    columns = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
    return Taps(
        np.repeat(np.arange(len(counts)), counts), columns, np.repeat(1 / divisors, counts), length, len(counts)
    )


@functools.lru_cache(maxsize=64)
def _average_taps(slide: Sliding, length: int, ceil_mode: bool, counts_padding: bool, divisor: int | None) -> Taps:
    starts = np.arange(slide.count(length, ceil_mode)) * slide.stride - slide.padding
    stops = np.minimum(starts + slide.kernel, length + slide.padding)
    inside = np.maximum(starts, 0), np.minimum(stops, length)
    sizes = stops - starts if counts_padding else inside[1] - inside[0]
    return _averages(*inside, sizes if divisor is None else np.full(len(starts), divisor), length)


def _average_pool(
    lengths: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[Taps]:
    return [
        _average_taps(slide, lengths[dim], ceil_mode, counts_padding, divisor and (1 if dim else divisor))
        for dim, slide in enumerate(slidings(len(lengths), kernel, stride, padding))
    ]


def adaptive_windows(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of adaptive pooling's windows."""
    places = np.arange(count)
    return places * length // count, -(-(places + 1) * length // count)


@functools.lru_cache(maxsize=64)
def _adaptive_taps(length: int, count: int) -> Taps:
    starts, stops = adaptive_windows(length, count)
    return _averages(starts, stops, stops - starts, length)


def _register_interpolation(op: Any, backward: Any, ndim: int) -> None:
    register_whole_images(op, ndim)

    def maps(x: Tensor, lengths: Sequence[int], size: Sequence[int], rest: Sequence[Any]) -> list[Taps]:
        return [
            interpolation_taps(op, dim, lengths[dim], tuple(size), tuple(rest), x.dtype, x.device)
            for dim in range(ndim)
        ]

    @handler(op)
    def forward(x: Tensor, size: Sequence[int], *rest: Any) -> Tensor:
        # Torch blends bytes in fixed point, which only its own kernel reproduces.
        is_handled = x.is_floating_point() or (x.dtype == torch.uint8 and "nearest" in op.name())
        return _filtered(x, maps(x, x.shape[2:], size, rest)) if is_handled and x.numel() else NotImplemented

    @handler(backward)
    def adjoint(grad: Tensor, size: Sequence[int], shape: Sequence[int], *rest: Any) -> Tensor:
        return _filtered(grad, [taps.transposed for taps in maps(grad, shape[2:], size, rest)])


def _with_backward(name: str) -> tuple[Any, Any]:
    return getattr(aten, name).default, getattr(aten, f"{name}_backward").default


ShardTensor.register_function_handler(F.pad, _circular_pad)
has_own_backward.add(F.pad)
for _ndim in (1, 2, 3):
    _register(*_with_backward(f"reflection_pad{_ndim}d"), _ndim, functools.partial(_padding, "reflect"), any_dtype=True)
    _register(*_with_backward(f"replication_pad{_ndim}d"), _ndim, functools.partial(_padding, "edge"), any_dtype=True)
for _ndim in (2, 3):
    _register(*_with_backward(f"avg_pool{_ndim}d"), _ndim, _average_pool)
    _register(*_with_backward(f"_adaptive_avg_pool{_ndim}d"), _ndim, lambda *sizes: list(map(_adaptive_taps, *sizes)))
for _name, _ndim in INTERPOLATIONS.items():
    _register_interpolation(*_with_backward(_name), _ndim)
