"""Choosing layouts: which dims of an op, or of a new tensor, go on which mesh axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardtensor._base.context import defers_sums
from shardtensor._dispatch.equations import Labels
from shardtensor._layout.block import domain_for
from shardtensor._layout.cuts import Cut, merge
from shardtensor._layout.domain import Domain, current
from shardtensor._layout.grid import LARGE, Grid
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec

Cuts = dict[str, Cut]

#: Moving an operand costs next to nothing beside a result with this many times its elements.
_MUCH_LARGER = 16


class Operand(NamedTuple):
    spec: ShardTensorSpec
    labels: Labels
    #: Dims that are expanded, and so take no memory.
    expanded: frozenset[int] = frozenset()

    @property
    def cuts(self) -> Cuts:
        return {label: cut for label, cut in zip(self.labels, self.spec.cuts, strict=True) if label and cut}

    @property
    def channels(self) -> str | None:
        """The label of the last dim if that is stored whole. In a sharded tensor it is no domain dim, however long."""
        last = len(self.labels) - 1
        return None if self.spec.cuts[last] or last in self.expanded else self.labels[last]

    @property
    def stored(self) -> int:
        return math.prod(n for dim, n in enumerate(self.spec.shape) if dim not in self.expanded)

    @property
    def stored_labels(self) -> set[str | None]:
        return {label for dim, label in enumerate(self.labels) if dim not in self.expanded}


def spec_for(grid: Grid, shape: Sequence[int], labels: Labels, cuts: Cuts) -> ShardTensorSpec:
    """The layout of a tensor with these labels when labels are cut as given."""
    return ShardTensorSpec(grid, tuple(shape), tuple(cuts.get(label) if label else None for label in labels))


def free_axes(grid: Grid, cuts: Iterable[Cut | None]) -> list[int]:
    taken = {axis for cut in cuts if cut for axis in cut.axes}
    return [axis for axis in range(len(grid.shape)) if axis not in taken]


def choose_cuts(
    grid: Grid, operands: Sequence[Operand], output: Labels, lengths: Mapping[str, int], born: Iterable[str] = ()
) -> Cuts:
    """Choose each label's cut. The largest operand leads, an outer product is tiled, and ``born`` labels get axes."""

    def priority(operand: Operand) -> tuple[int, int, bool]:
        axes = [cut.axes for cut in operand.cuts.values()]
        return -operand.stored, -len(axes), axes != sorted(axes)

    sharded = sorted((operand for operand in operands if operand.cuts), key=priority)
    claims: dict[str, Cut | None] = {}
    for operand in sharded:
        claims = {**operand.cuts, **claims}
    ranked = [label for operand in sharded for label in operand.cuts]
    numel = math.prod(lengths[label] for label in output if label)
    if operands and numel > (largest := max(operands, key=lambda operand: operand.stored)).stored:
        named = [label for label in output if label]
        domain = domain_for(operand.spec for operand in operands)
        long = [named[dim] for dim in domain.dims([lengths[label] for label in named])]
        if not largest.stored_labels.issuperset(long):
            born = [*born, *long]
        if numel >= _MUCH_LARGER * largest.stored:
            claims = {label: _as_in_sample(grid, cut, lengths[label]) for label, cut in claims.items()}
    channels = {operand.channels for operand in sharded}
    if sharded and len(output) > 2:  # A whole matrix that is summed or looked up along one dim is a weight.
        weights = (each for each in operands if not each.cuts and len(each.labels) == 2 and None in each.labels)
        channels.update(label for weight in weights if min(weight.spec.shape) > 1 for label in weight.labels)
    claims = {label: claims.get(label) for label in (*ranked, *(label for label in born if label not in channels))}

    chosen: Cuts = {}
    outer = [label for label in output if label and label in claims]
    is_product = not any(operand.stored_labels.issuperset(outer) for operand in sharded)
    if is_product and len(outer) > 1 and not (sharded and len(sharded[0].cuts) > 1):
        chosen = _tile(grid, outer, claims, lengths, grows=all(operand.stored <= numel for operand in operands))
    for label, cut in claims.items():
        free = free_axes(grid, chosen.values())
        if label in chosen or not free:
            continue
        if cut and set(cut.axes) <= set(free):
            chosen[label] = cut
        elif cut is None or (label in output and label not in sharded[0].stored_labels):
            chosen[label] = _recut(grid, free[0], lengths[label], cut)
    return chosen


def _as_in_sample(grid: Grid, cut: Cut | None, length: int) -> Cut | None:
    """The sample's own cut of such a dim. Else pair tensors that differ by one row would be moved whenever they met."""
    return grid.cut(cut.axes, length) if cut and length in current.domain else cut


def _tile(
    grid: Grid, labels: list[str], claims: Mapping[str, Cut | None], lengths: Mapping[str, int], grows: bool
) -> Cuts:
    """Give the axes to the longest dims in order, so that pair tensors are (row, col) however they were made."""

    def length(label: str) -> float:
        # A block of rows stands for all the rows that its loop will visit.
        cut = claims[label]
        return math.inf if grows and label == labels[0] and cut and cut.window is not None else lengths[label]

    repeats = [lengths[label] for label in labels]

    def rank(label: str) -> tuple[int, bool, float]:
        # Outside a square, a dim that already keeps its ranks busy stays cut, or its operand would be gathered.
        cut, count = claims[label], repeats.count(lengths[label])
        is_busy = count == 1 and cut is not None and 2 * min(cut.lengths) > max(cut.lengths)
        return -count, not (is_busy or length(label) == math.inf), -length(label)

    longest = sorted(labels, key=rank)[: len(grid.shape)]
    chosen = {}
    for axis, label in enumerate(label for label in labels if label in longest):
        cut = claims[label]
        chosen[label] = cut if cut and cut.axes == (axis,) else _recut(grid, axis, lengths[label], cut)
    return chosen


def _recut(grid: Grid, axis: int, length: int, old: Cut | None) -> Cut:
    """Cut a dim along another axis. A merged one is cut between its rows, so that it can be split again."""
    unit = old.unit if old and not length % old.unit else 1
    return merge(grid.cut((axis,), length // unit), length // unit, None, unit)  # type: ignore[return-value]


def layout_by_length(grid: Grid, shape: Sequence[int], models: Iterable[ShardTensorSpec]) -> ShardTensorSpec:
    """Cut the dims of ``shape`` as equally long dims of other tensors are cut, preferably in the same place."""
    cuts: dict[int, Cut] = {}
    for model in sorted(models, key=lambda spec: -math.prod(spec.shape)):
        for place, (length, cut) in enumerate(model.dims):
            matches = [dim for dim, n in enumerate(shape) if n == length and dim not in cuts]
            if cut and matches and set(cut.axes) <= set(free_axes(grid, cuts.values())):
                cuts[place if place in matches else matches[0]] = cut
    return ShardTensorSpec.whole(grid, shape).with_cuts(cuts)


def resized(spec: ShardTensorSpec, shape: Sequence[int]) -> ShardTensorSpec:
    """A layout with the same dims on the same axes, at other lengths."""
    dims = zip(shape, spec.dims, strict=True)
    return spec.with_dims((n, cut if n == was or not cut else spec.grid.cut(cut.axes, n)) for n, (was, cut) in dims)


def tiled(spec: ShardTensorSpec, dims: Iterable[int]) -> ShardTensorSpec:
    """Give the free axes to these dims, in order."""
    uncut = [dim for dim in dims if spec.cuts[dim] is None]
    pairs = zip(uncut, (axis for axis in free_axes(spec.grid, spec.cuts) if axis not in spec.partial), strict=False)
    return spec.with_cuts({dim: spec.grid.cut((axis,), spec.shape[dim]) for dim, axis in pairs})


def birth_layout(grid: Grid, domain: Domain, shape: Sequence[int], itemsize: int) -> ShardTensorSpec | None:
    """The layout of a tensor that no sharded one goes into, or None if every rank may as well hold all of it."""
    if (inner := domain.unflattened(shape)) and math.prod(shape) * itemsize >= LARGE and not defers_sums():
        rows = tiled(ShardTensorSpec.whole(grid, inner), range(1, len(inner)))
        return ShardTensorSpec.whole(grid, shape).with_cuts({0: _flattened(*rows.dims)})
    dims = domain.dims(shape)
    if not dims and (spare := domain.dims_with_spare(shape)) and math.prod(shape) * itemsize >= LARGE:
        return None if defers_sums() else tiled(ShardTensorSpec.whole(grid, shape), spare)
    if len(dims) > 2 and dims[-1] == len(shape) - 1:
        dims.pop()  # Channels can be as many as the tokens.
    known = sum(shape[dim] in domain for dim in dims)
    # In backward, a large square of an unknown length is more likely the gradient of a weight.
    is_large = math.prod(shape) * itemsize >= LARGE and (known or (dims and not defers_sums()))
    if known < 2 and not is_large:
        return None
    longest = sorted(dims, key=lambda dim: (-shape.count(shape[dim]), -shape[dim]))[: max(2, len(grid.shape))]
    return tiled(ShardTensorSpec.whole(grid, shape), sorted(longest))


@cached_plan
def _flattened(*dims: tuple[int, Cut | None]) -> Cut | None:
    length, cut = dims[0]
    for inner_length, inner in dims[1:]:
        length, cut = length * inner_length, merge(cut, length, inner, inner_length)
    return cut
