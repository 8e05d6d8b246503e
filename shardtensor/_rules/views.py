"""Views that keep, drop, reorder or slice dims. A rule returns the steps from a spec to that of its view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import view
from shardtensor._layout import cuts, runs
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec as Spec
from shardtensor._lazy.views import Change
from shardtensor._tensor.gradients import input_layout
from shardtensor._tensor.shards import View

aten = torch.ops.aten


@view(aten.alias.default, aten.detach.default, aten.lift_fresh.default)
def alias(spec: Spec, result: Tensor) -> list[View]:
    return [View(spec, spec, aten.alias.default, change=Change())]


@view(aten.permute.default)
def permute(spec: Spec, result: Tensor, dims: Sequence[int]) -> list[View]:
    permuted, change = spec.with_dims(spec.dims[dim] for dim in dims), Change(tuple(dim % len(dims) for dim in dims))
    return [View(spec, permuted, lambda local: local.permute(list(dims)), change=change)]


@view(aten.transpose.int, aten.t.default)
def transpose(spec: Spec, result: Tensor, first: int = 0, second: int = -1) -> list[View]:
    order = list(range(len(spec.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(spec, result, order)


@view(aten.unsqueeze.default)
def unsqueeze(spec: Spec, result: Tensor, dim: int) -> list[View]:
    dims = spec.dims
    dims.insert(dim % result.ndim, (1, None))
    return [View(spec, spec.with_dims(dims), lambda local: local.unsqueeze(dim), change=Change())]


@view(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(spec: Spec, result: Tensor, dim: int | Sequence[int] | None = None) -> list[View]:
    """Only one rank of an axis holds a sharded dim of length one, so the others read it from there."""
    ndim = len(spec.shape)
    asked = range(ndim) if dim is None or not ndim else [d % ndim for d in ([dim] if isinstance(dim, int) else dim)]
    dropped = [d for d in asked if spec.shape[d] == 1]
    kept = spec.with_dims(each for d, each in enumerate(spec.dims) if d not in dropped)
    return [View(spec.gathered(dropped), kept, lambda local: local.squeeze(dropped), change=Change())]


@view(aten.expand.default)
def expand(spec: Spec, result: Tensor, *_: Any, **__: Any) -> list[View]:
    new = result.ndim - len(spec.shape)
    needs = spec.gathered(dim for dim, length in enumerate(spec.shape) if length != result.shape[new + dim])
    expanded = spec.with_dims(zip(result.shape, (None,) * new + needs.cuts, strict=True))
    if summed := input_layout(spec.grid, expanded.shape):
        # The gradient of a sum is an expanded value that nothing writes to, so each rank may take just its part.
        for dim, cut in enumerate(summed.cuts):
            is_expanded = dim < new or spec.shape[dim - new] != result.shape[dim]
            if cut and is_expanded and set(cut.axes).isdisjoint(expanded.cut_axes + expanded.partial):
                expanded = expanded.with_cuts({dim: cut})
    kept = (dim if length == result.shape[new + dim] else None for dim, length in enumerate(spec.shape))
    change = Change((None,) * new + tuple(kept))
    return [View(needs, expanded, lambda local: local.expand(expanded.local_shape), change=change)]


@view(aten.slice.Tensor)
def slice_(
    spec: Spec, result: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> list[View]:
    dim %= len(spec.shape)
    start, end, _ = slice(start, end).indices(spec.shape[dim])
    end = max(start, end)
    needs = spec.ordered([dim]) if step > 1 else spec
    sliced = needs.sliced(dim, start, end, step)
    kept = sliced.box()[dim]
    first = runs.count_below(needs.box()[dim], start + kept[0][0] * step) if kept else 0
    stop = first + runs.count(kept) * step
    change = Change(start=(dim, start)) if step == 1 else None
    return [View(needs, sliced, lambda local: aten.slice.Tensor(local, dim, first, stop, step), change=change)]


@view(aten.select.int)
def select(spec: Spec, result: Tensor, dim: int, index: int) -> list[View]:
    index %= spec.shape[dim]
    (row,) = slice_(spec, result, dim, index, index + 1)
    return [row, *squeeze(row.spec, result, dim)]


@view(aten.unbind.int)
def unbind(spec: Spec, results: Sequence[Tensor], dim: int = 0) -> list[list[View]]:
    return [select(spec, result, dim, index) for index, result in enumerate(results)]


@view(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def split(spec: Spec, results: Sequence[Tensor], _: Any, dim: int = 0) -> list[list[View]]:
    steps, start = [], 0
    for result in results:
        steps.append(slice_(spec, result, dim, start, start + result.shape[dim]))
        start += result.shape[dim]
    return steps


@view(aten.diagonal.default)
def diagonal(spec: Spec, result: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> list[View]:
    """A rank holds the part of the diagonal that crosses its shard."""
    dims, length = (dim1 % len(spec.shape), dim2 % len(spec.shape)), result.shape[-1]
    steps = []
    for dim, start in zip(dims, (max(-offset, 0), max(offset, 0)), strict=True):
        steps += slice_(spec, result, dim, start, start + length)
        spec = steps[-1].spec
    needs = spec.ordered(dims)
    cut = cuts.overlap(needs.cuts[dims[0]], needs.cuts[dims[1]], length)
    crossed = needs.with_dims([*(each for d, each in enumerate(needs.dims) if d not in dims), (length, cut)])
    ours = crossed.box()[-1]

    def apply(local: Tensor) -> Tensor:
        for dim in dims:
            local = local.narrow(dim, runs.count_below(needs.box()[dim], ours[0][0]) if ours else 0, runs.count(ours))
        return local.diagonal(0, *dims)

    return [*steps, View(needs, crossed, apply)]


def unfolded(spec: Spec, dim: int, size: int, step: int, windows: Cut | None) -> Spec:
    """The parts of a tensor that each rank's windows cover."""
    if windows is None:
        return spec
    parts = (runs.span(part[0][0] * step, (part[0][1] - 1) * step + size) if part else () for part in windows.parts)
    return spec.with_parts({dim: Cut(windows.axes, windows.sides, tuple(parts))})


@view(aten.unfold.default)
def unfold(spec: Spec, result: Tensor, dim: int, size: int, step: int) -> list[View] | None:
    if not (spec.shape and size):
        return None
    dim, spec = dim % len(spec.shape), spec.summed
    windows = resized(spec.ordered([dim]), result.shape[:-1])
    needs, viewed = unfolded(spec, dim, size, step, windows.cuts[dim]), spec.with_dims([*windows.dims, (size, None)])

    def apply(local: Tensor) -> Tensor:
        return local.unfold(dim, size, step) if local.shape[dim] else local.unsqueeze(-1).expand(viewed.local_shape)

    return [View(needs, viewed, apply)]


@view(aten.view.dtype)
def view_dtype(spec: Spec, result: Tensor, dtype: torch.dtype) -> list[View]:
    needs = spec.summed if spec.shape == result.shape else spec.summed.gathered([len(spec.shape) - 1])
    return [View(needs, needs.with_dims(zip(result.shape, needs.cuts, strict=True)), lambda local: local.view(dtype))]


@view(aten.view_as_real.default)
def view_as_real(spec: Spec, result: Tensor) -> list[View]:
    return [View(spec, spec.with_dims([*spec.dims, (2, None)]), torch.view_as_real)]


@view(aten.view_as_complex.default)
def view_as_complex(spec: Spec, result: Tensor) -> list[View]:
    needs = spec.gathered([len(spec.shape) - 1])
    return [View(needs, spec.with_dims(spec.dims[:-1]), torch.view_as_complex)]


@view(aten._conj.default)
def conjugate(spec: Spec, result: Tensor) -> list[View]:
    """Kernels below dispatch ignore torch's lazy conjugation flag, so the values are computed on each read."""
    return [View(spec, spec, torch.conj_physical, torch.conj_physical)]


@view(aten._neg_view.default)
def negate(spec: Spec, result: Tensor) -> list[View]:
    return [View(spec, spec, torch.neg, torch.neg)]
