"""``view``: dims are merged, then split. Each rank's elements keep their order, so the shard is just viewed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._dispatch.registry import view
from shardtensor._layout import cuts
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec as Spec
from shardtensor._layout.strides import reshape_groups
from shardtensor._lazy.views import Change
from shardtensor._tensor.shards import View

aten = torch.ops.aten

#: A merged dim lists its intervals. Past this many per rank, it is cheaper to move the data.
_MOST_INTERVALS = 2**16


def _surviving_unit_dims(spec: Spec, shape: Sequence[int]) -> dict[int, int]:
    """The new place, by the old one, of each sharded dim of length one that the view leaves alone."""
    places, grown = {}, len(shape) - len(spec.shape)
    for dim, (length, cut) in enumerate(spec.dims):
        if cut and length == 1:
            if spec.shape[: dim + 1] == tuple(shape[: dim + 1]):
                places[dim] = dim
            elif (
                dim + grown >= 0
                and spec.shape[dim:] == tuple(shape[dim + grown :])
                and dim + grown not in places.values()
            ):
                places[dim] = dim + grown
    return places


def _mergeable(spec: Spec, dims: list[int]) -> Spec:
    """A layout in which these dims can be merged without too many intervals."""
    innermost = max((dim for dim in dims if spec.cuts[dim]), default=dims[0])
    outer = (max(cut.lengths) if (cut := spec.cuts[dim]) else spec.shape[dim] for dim in dims if dim < innermost)
    if math.prod(outer) <= _MOST_INTERVALS:
        return spec
    longest = max((dim for dim in dims if dim < innermost), key=lambda dim: spec.shape[dim])
    return _mergeable(
        spec.gathered(dims).with_cuts({longest: spec.grid.cut(spec.axes_of(dims), spec.shape[longest])}), dims
    )


def _merged(spec: Spec, dims: list[int]) -> tuple[int, Cut | None]:
    length, cut = spec.dims[dims[0]]
    for dim in dims[1:]:
        length, cut = length * spec.shape[dim], cuts.merge(cut, length, spec.cuts[dim], spec.shape[dim])
    return length, cut


def _split(cut: Cut | None, lengths: Sequence[int]) -> list[Cut | None] | None:
    if len(lengths) == 1:
        return [cut]
    halves = cuts.split(cut, lengths[0], math.prod(lengths[1:]))
    rest = halves and _split(halves[1], lengths[1:])
    return halves and rest and [halves[0], *rest]


def _step(needs: Spec, spec: Spec) -> View:
    return View(needs, spec, lambda local: local.view(spec.local_shape), change=Change())


@view(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
def reshape(spec: Spec, result: Tensor, *_: Any) -> list[View]:
    shape = tuple(result.shape)
    if shape == spec.shape:
        return [_step(spec, spec)]
    if 0 in shape:
        return [_step(spec.gathered(range(len(spec.shape))), spec.with_dims((length, None) for length in shape))]
    units = _surviving_unit_dims(spec, shape)
    needs = spec.gathered(dim for dim, length in enumerate(spec.shape) if length == 1 and dim not in units)
    new_cuts = {new: spec.cuts[old] for old, new in units.items()}
    merged, aligned = [], []
    for olds, news in reshape_groups(spec.shape, shape):
        needs = _mergeable(needs, olds)
        length, cut = _merged(needs, olds)
        merged.append((length, cut))
        lengths = [shape[dim] for dim in news]
        if cut and not _split(cut, lengths):
            # The cuts fall inside the new rows. Move them to the edges of the first dim that can keep all ranks busy.
            ranks = len(cut.parts)
            place = next((i for i, n in enumerate(lengths) if n >= ranks), lengths.index(max(lengths)))
            before, after = math.prod(lengths[:place]), math.prod(lengths[place + 1 :])
            inner = cuts.merge(spec.grid.cut(cut.axes, lengths[place]), lengths[place], None, after)
            cut = cuts.merge(None, before, inner, lengths[place] * after)
        aligned.append((length, cut))
        new_cuts.update(zip(news, _split(cut, lengths) or (), strict=True))
    reshaped = spec.with_dims((length, new_cuts.get(dim)) for dim, length in enumerate(shape))
    if merged == aligned:
        return [_step(needs, reshaped)]
    unit_dims = [spec.dims[dim] for dim in units]
    return [_step(needs, spec.with_dims(unit_dims + merged)), _step(spec.with_dims(unit_dims + aligned), reshaped)]
