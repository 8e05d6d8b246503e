"""Each rank fetches a halo of keys and values around its queries, and attends locally."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._neighborhoods.checks import check_tensors, windows_for
from shard_utils._neighborhoods.geometry import Window
from shard_utils._neighborhoods.tiled import Part, TiledAttention
from shard_utils._products.autocast import to_autocast_dtype
from shardtensor._base.context import local_kernel
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.conversion import fetch_regions, join_pieces, local_piece
from shardtensor._tensor.local import grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.compiling import never_compiled


def neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
) -> Tensor:
    """Each token attends to a window around it, which shifts inward at the edges of the whole grid.

    The arguments are those of NATTEN's ``na1d``, ``na2d`` and ``na3d``. Window arguments take one value, or one
    for each token dim.

    Args:
        query: ``[B, *tokens, H, D]``, with one to three token dims.
        key, value: The same, or with fewer heads, each shared by a group of the query's. ``D`` may differ for values.
        kernel_size: The number of keys in the window. An even window has one more before the query than after it.
        stride: The number of consecutive queries that share one window.
        dilation: The distance between a window's keys.
        is_causal: Whether the window ends at the query. It is then cut short at the edge, not shifted.
        scale: The factor on the logits; by default ``D ** -0.5``.
        additional_keys, additional_values: ``[B, tokens, H, D]``, which every query sees too. Each rank holds them all.

    Returns:
        ``[B, *tokens, H, D]``, cut as the query is.
    """
    tensors = query, key, value, additional_keys, additional_values
    return attend(tensors, (kernel_size, stride, dilation, is_causal), scale, {})


@never_compiled
def attend(
    given: Sequence[Tensor | None], window: tuple[Any, Any, Any, Any], scale: float | None, tuning: Mapping[str, Any]
) -> Tensor:
    """``tuning`` is for NATTEN's kernel. If it names a backend, that runs on any device."""
    cast = to_autocast_dtype(*given)
    check_tensors(*cast)
    tensors = [tensor for tensor in cast if tensor is not None]
    q = tensors[0]
    windows, scale = windows_for(q.shape[1:-2], *window), scale or q.shape[-1] ** -0.5
    kernel = functools.partial(_natten, tuning) if tuning.get("backend") or _suits_natten(q, tensors[2]) else _tiled
    if not any(isinstance(tensor, ShardTensor) for tensor in tensors):
        with local_kernel():
            return kernel(Part(windows, tuple((0, each.length) for each in windows), scale), *tensors)

    grid, heads = grid_of("neighborhood_attention", tensors), q.ndim - 2
    specs = (spec_of(tensor, grid).summed.gathered([heads + 1]) for tensor in tensors[:3])
    spec = max(specs, key=lambda spec: len(spec.cut_axes)).ordered(range(1, heads))
    if spec.cuts[heads] and tensors[1].shape[-2] != q.shape[-2]:  # The cut may pass through a group.
        tensors[1:] = [tensor.repeat_interleave(q.shape[-2] // tensor.shape[-2], -2) for tensor in tensors[1:]]
        spec = spec.with_cuts({heads: grid.cut(spec.axes_of([heads]), q.shape[-2])})
    halos = _halos(spec, windows)
    shards = [local_piece(q, replace(spec, shape=tuple(q.shape)))]
    shards += [fetch_regions(tensor, replace(halos, shape=tuple(tensor.shape))) for tensor in tensors[1:3]]
    for tensor in tensors[3:]:
        shared = ShardTensorSpec(grid, tuple(tensor.shape), (spec.cuts[0], None, *spec.cuts[heads:]))
        shards.append(local_piece(tensor, shared, spec.axes_of(range(1, heads))))
    with local_kernel():
        run = functools.partial(kernel if shards[0].numel() else _tiled, _part(spec, halos, windows, scale), *shards)
        # NATTEN may refuse what a rank with an empty shard never asks of it.
        result = run() if kernel is _tiled else grid.agree(run)
        return join_pieces(result, replace(spec, shape=(*q.shape[:-1], result.shape[-1])))


@cached_plan
def _halos(spec: ShardTensorSpec, windows: tuple[Window, ...]) -> ShardTensorSpec:
    return spec.with_parts(
        {
            dim: Cut(cut.axes, cut.sides, tuple(tuple(window.halo(*span) for span in part) for part in cut.parts))
            for dim, window in enumerate(windows, 1)
            if (cut := spec.cuts[dim])
        }
    )


def _part(spec: ShardTensorSpec, halos: ShardTensorSpec, windows: tuple[Window, ...], scale: float) -> Part:
    local, queries = [], []
    for window, own, halo in zip(windows, spec.box()[1:], halos.box()[1:], strict=False):
        (start, stop), (low, high) = (runs[0] if runs else (0, 0) for runs in (own, halo))
        local.append(window._replace(length=high - low))
        queries.append((start - low, stop - low))
    return Part(tuple(local), tuple(queries), scale)


def _tiled(part: Part, q: Tensor, k: Tensor, v: Tensor, *additional: Tensor) -> Tensor:
    result = TiledAttention.apply(part, *(tensor.flatten(1, -3) for tensor in (q, k, v)), *additional)
    return result.view(*q.shape[:-1], v.shape[-1])


def _suits_natten(q: Tensor, v: Tensor) -> bool:
    """Only its compiled kernels do: without them it holds the logits of all pairs, and on a CPU has no backward."""
    is_supported = q.is_cuda and q.dtype != torch.float64 and not (q.shape[-1] % 8 or v.shape[-1] % 8)
    return is_supported and _has_natten_kernels()


@functools.cache
def _has_natten_kernels() -> bool:
    return bool(importlib.util.find_spec("natten")) and getattr(
        importlib.import_module("natten"), "HAS_LIBNATTEN", False
    )


def _natten(tuning: Mapping[str, Any], part: Part, q: Tensor, k: Tensor, v: Tensor, *additional: Tensor) -> Tensor:
    """It takes a query for every key, so the halo gets queries of zeros, whose results are dropped."""
    lengths, sizes, strides, dilations, causal = zip(*part.windows, strict=True)
    margins = [(start, length - stop) for length, (start, stop) in zip(lengths, part.queries, strict=True)]
    result = getattr(importlib.import_module("natten"), f"na{len(lengths)}d")(
        F.pad(q, [0, 0, 0, 0, *(n for margin in reversed(margins) for n in margin)]),
        k,
        v,
        kernel_size=sizes,
        stride=strides,
        dilation=dilations,
        is_causal=causal,
        scale=part.scale,
        **dict(zip(("additional_keys", "additional_values"), additional, strict=False)),
        **tuning,
    )
    return result[(slice(None), *(slice(*span) for span in part.queries))]
