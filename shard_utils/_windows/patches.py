"""Ops that rearrange patches of pixels: ``unfold``, ``fold``, the pixel shuffles and ``grid_sample``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shard_utils._windows.sliding import Sliding, slidings, spatial_layout, tiling
from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import handler, rule
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import assemble, fetch

aten = torch.ops.aten


def _with_channels(spec: ShardTensorSpec, channels: int, lengths: Sequence[int]) -> ShardTensorSpec:
    return resized(spec, (*spec.shape[:-3], channels, *lengths))


@handler(aten.im2col.default)
def unfold(
    x: Tensor, kernel: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Tensor:
    if not (x.is_floating_point() or x.is_complex()) or not x.numel():
        return NotImplemented
    slides, image = slidings(2, kernel, stride, padding, dilation), spatial_layout(x, 2, whole_channels=True)
    windows = _with_channels(image, x.shape[-3] * math.prod(kernel), list(map(Sliding.count, slides, x.shape[-2:])))
    tiles = tiling(image, windows, slides)
    box = tiles.pull(x)
    columns = box.new_empty(0) if tiles.is_idle else aten.im2col(box, kernel, dilation, tiles.padding, stride)
    return assemble(columns.view(windows.local_shape), windows).flatten(-2)


@handler(aten.col2im.default)
def fold(
    columns: Tensor,
    size: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    if not (columns.is_floating_point() or columns.is_complex()) or not columns.numel():
        return NotImplemented
    slides = slidings(2, kernel, stride, padding, dilation)
    columns = columns.unflatten(-1, list(map(Sliding.count, slides, size)))
    windows = spatial_layout(columns, 2, whole_channels=True)
    image = _with_channels(windows, columns.shape[-3] // math.prod(kernel), size)
    tiles, local = tiling(image, windows, slides), fetch(columns, windows)
    if tiles.is_idle:
        box = local.new_zeros(tiles.box_shape)
    else:
        box = aten.col2im(local.flatten(-2), tiles.box_shape[-2:], kernel, dilation, tiles.padding, stride)
    return assemble(tiles.push(box), image)


@handler(aten.pixel_shuffle.default)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    windows = spatial_layout(x, 2, whole_channels=True)
    image = _with_channels(windows, x.shape[-3] // factor**2, [length * factor for length in x.shape[-2:]])
    tiles, local = tiling(image, windows, slidings(2, factor, factor)), fetch(x, windows)
    box = local.new_empty(tiles.box_shape) if tiles.is_idle else aten.pixel_shuffle(local, factor)
    return assemble(tiles.push(box), image)


@handler(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    image = spatial_layout(x, 2, whole_channels=True)
    windows = _with_channels(image, x.shape[-3] * factor**2, [length // factor for length in x.shape[-2:]])
    tiles = tiling(image, windows, slidings(2, factor, factor))
    box = tiles.pull(x)
    return assemble(box.new_empty(windows.local_shape) if tiles.is_idle else aten.pixel_unshuffle(box, factor), windows)


@rule(aten.channel_shuffle.default, reshards=True)
def channel_shuffle(*_: Any) -> str:
    return "n_...->n_..."


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, aten.cudnn_grid_sampler.default)
def grid_sample(x: Tensor, *_: Any) -> str:
    """A point may lie anywhere, so the image must be whole. The points and the result stay sharded."""
    return f"nc{'_' * (x.ndim - 2)},n..._->nc..."


@rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(grad: Tensor, *_: Any) -> str:
    image = "nc" + "_" * (grad.ndim - 2)
    return f"nc...,{image},n..._->{image},n..._"
