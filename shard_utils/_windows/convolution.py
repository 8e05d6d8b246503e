"""Convolution and its transpose, by torch's own kernels on each rank's box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shard_utils._windows.sliding import Sliding, Tiling, slidings, spatial_layout, tiling
from shardtensor._dispatch.fallback import whole_operand
from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import handler
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import order_of
from shardtensor._tensor.local import assemble, assemble_sum, fetch
from shardtensor._torch.compiling import is_recording
from shardtensor._torch.tracing import cache_outside_tracing

aten = torch.ops.aten

#: From this many bytes for each rank, hiding the halos is worth the extra calls.
OVERLAP_FROM = 2**21


class _Settings(NamedTuple):
    slides: tuple[Sliding, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def output_length(self, dim: int, length: int) -> int:
        slide = self.slides[dim]
        if not self.transposed:
            return slide.count(length)
        return slide.reach(0, length)[1] - slide.padding + self.output_padding[dim]

    def arguments(self, tiles: Tiling | None = None) -> tuple[object, ...]:
        """Torch's arguments, for the whole image or for one rank's box."""
        padding = tiles.padding if tiles else [slide.padding for slide in self.slides]
        extra = [0 if tiles and dim in tiles.reach else n for dim, n in enumerate(self.output_padding, 2)]
        strides, dilations = [slide.stride for slide in self.slides], [slide.dilation for slide in self.slides]
        return strides, padding, dilations, self.transposed, extra, self.groups


def _settings(
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> _Settings:
    ndim = weight.ndim - 2
    extra = tuple(output_padding[dim % len(output_padding)] for dim in range(ndim))
    return _Settings(slidings(ndim, weight.shape[2:], stride, padding, dilation), transposed, extra, groups)


def _layouts(
    x: Tensor, weight: Tensor, settings: _Settings, *others: Tensor | None
) -> tuple[ShardTensorSpec, ShardTensorSpec, Tiling]:
    """Those of the input and of the output. A transposed convolution's image is its output."""
    source = spatial_layout(x, x.ndim - 2, weight, *others, whole_channels=True)
    channels = weight.shape[1] * settings.groups if settings.transposed else weight.shape[0]
    target = resized(source, (x.shape[0], channels, *map(settings.output_length, range(x.ndim - 2), x.shape[2:])))
    image, windows = (target, source) if settings.transposed else (source, target)
    return source, target, tiling(image, windows, settings.slides)


@cache_outside_tracing
def _rehearse(settings: _Settings, *operands: tuple[torch.Size, torch.dtype, torch.device] | None) -> None:
    """Torch's own errors for these arguments, which a rank with an empty shard would never meet."""
    assert operands[0]
    shape, dtype, device = operands[0]
    enough = (2 * slide.padding + 1 if settings.transposed else slide.span for slide in settings.slides)
    corner = torch.zeros(1, shape[1], *map(min, shape[2:], enough), dtype=dtype, device=device)
    parameters = (each and torch.zeros(each[0], dtype=each[1], device=each[2]) for each in operands[1:])
    aten.convolution(corner, *parameters, *settings.arguments())


def _while_halos_travel(x: Tensor, weight: Tensor, bias: Tensor | None, settings: _Settings, tiles: Tiling) -> Tensor:
    """Convolve the bare shard, which needs no padded copy, and then its edges again with their halos."""
    assert tiles.bare
    (padding, strips), local = tiles.bare, fetch(x, tiles.image)
    strides, box_padding, *rest = settings.arguments(tiles)
    arrive = tiles.start_strips(local, order_of(x.stride()))
    result = aten.convolution(local, weight, bias, strides, padding, *rest)
    for (dim, windows, _), part in zip(strips, arrive(), strict=True):
        edge = aten.convolution(part, weight, bias, strides, box_padding, *rest)
        result.narrow(dim, windows.start, len(windows)).copy_(edge)
    return result


def _gradients_while_halos_travel(
    grad: Tensor, x: Tensor, weight: Tensor, settings: _Settings, tiles: Tiling
) -> tuple[Tensor, Tensor]:
    """The input's gradient needs no halo and the weight's needs no return, so each hides the other's traffic."""

    def gradient(box: Tensor, place: int) -> Tensor:
        if tiles.is_idle:
            return box.new_zeros((box, weight)[place].shape)
        wanted = [place == 0, place == 1, False]
        return aten.convolution_backward(grad, box, weight, None, *settings.arguments(tiles), wanted)[place]

    arrive = tiles.start_pull(x)
    leave = tiles.start_push(gradient(grad.new_empty(()).expand(tiles.box_shape), 0), order_of(x.stride()))
    grad_weight = gradient(arrive(), 1)
    del arrive
    return leave(), grad_weight


@handler(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    settings = _settings(weight, *arguments)
    if not x.numel():
        return NotImplemented
    _rehearse(settings, *(t if t is None else (t.shape, t.dtype, t.device) for t in (x, weight, bias)))
    source, target, tiles = _layouts(x, weight, settings, bias)
    weight = whole_operand(aten.convolution.default, weight)
    bias = None if bias is None else whole_operand(aten.convolution.default, bias)
    if tiles.bare and not settings.transposed and x.nbytes >= OVERLAP_FROM * source.grid.size and not is_recording():
        return assemble(_while_halos_travel(x, weight, bias, settings, tiles), target, order_of(x.stride()))
    local = fetch(x, source) if settings.transposed else tiles.pull(x)
    if tiles.is_idle:
        result = local.new_zeros(tiles.box_shape if settings.transposed else target.local_shape)
    else:
        result = aten.convolution(local, weight, None if settings.transposed else bias, *settings.arguments(tiles))
    del local
    if settings.transposed:
        result = tiles.push(result, order_of(x.stride()))
        result = result if bias is None else result.add_(bias.view(-1, *[1] * (x.ndim - 2)))
    return assemble(result, target, order_of(x.stride()))


@handler(aten.convolution_backward.default)
def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Sequence[int] | None, *arguments: Any
) -> tuple[Tensor | None, ...]:
    *rest, wanted = arguments
    for_x, for_weight, for_bias = wanted
    settings = _settings(weight, *rest)
    if not x.numel():
        return NotImplemented
    source, target, tiles = _layouts(x, weight, settings, grad)
    weight = whole_operand(aten.convolution_backward.default, weight)
    if for_x and for_weight and not settings.transposed and x.nbytes >= OVERLAP_FROM * source.grid.size:
        grad_x, grad_weight = _gradients_while_halos_travel(fetch(grad, target), x, weight, settings, tiles)
    else:
        grad_x, grad_weight = _gradients(grad, x, weight, settings, (source, target, tiles), for_x, for_weight)
    terms = ShardTensorSpec.whole(source.grid, weight.shape).with_partial(source.cut_axes)
    return (
        assemble(grad_x, source, order_of(x.stride())) if for_x else None,
        assemble_sum(grad_weight, terms) if for_weight else None,
        grad.sum([0, *range(2, grad.ndim)]) if for_bias else None,
    )


def _gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    settings: _Settings,
    layouts: tuple[ShardTensorSpec, ShardTensorSpec, Tiling],
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    source, target, tiles = layouts
    if settings.transposed:
        local_grad, local = tiles.pull(grad), fetch(x, source)
    else:
        local_grad = fetch(grad, target)
        # The input's gradient needs only its shape, and so no halo.
        local = tiles.pull(x) if for_weight else local_grad.new_empty(()).expand(tiles.box_shape)
    if tiles.is_idle:
        grad_x, grad_weight = local.new_zeros(local.shape), torch.zeros_like(weight)
    else:
        grad_x, grad_weight, _ = aten.convolution_backward(
            local_grad, local, weight, None, *settings.arguments(tiles), [for_x, for_weight, False]
        )
    del local, local_grad
    return tiles.push(grad_x, order_of(x.stride())) if for_x and not settings.transposed else grad_x, grad_weight
