"""Nodes that rearrange a value and compute nothing. Their constructors simplify, so that loops build no chains."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor._communication.movement import traffic
from shardtensor._layout import runs
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import reshape_groups
from shardtensor._lazy.nodes import Box, Constant, Dims, Node, Recorded, followed, shape_of

_ALL = slice(None)


class Change(NamedTuple):
    """What a view does, in the terms that the graph can follow. With neither field, it is a reshape."""

    #: For each dim of the result, the dim that it was. A dim with none is new or expanded.
    dims: Dims | None = None
    #: The dim and first index of a slice.
    start: tuple[int, int] | None = None

    def apply(self, node: Node, spec: ShardTensorSpec) -> Node:
        if self.start:
            return sliced(node, *self.start, spec)
        return reshaped(node, spec) if self.dims is None else rearranged(node, self.dims, spec)

    def is_reversible(self, spec: ShardTensorSpec) -> bool:
        return self.dims is None or all(dim is not None or n == 1 for dim, n in zip(self.dims, spec.shape, strict=True))

    def undo(self, view: Node, parent: Node) -> Node:
        """The parent, after its view has been overwritten with ``view``."""
        if self.start:
            (dim, start), length = self.start, parent.spec.shape[self.start[0]]
            before, after = (
                span(parent, dim, *bounds) for bounds in ((0, start), (start + view.spec.shape[dim], length))
            )
            return joined([before, view, after], dim, parent.spec)
        if self.dims is None:
            return reshaped(view, parent.spec)
        return rearranged(view, inverse(self.dims, len(parent.shape)), parent.spec)


def inverse(dims: Dims, ndim: int) -> Dims:
    return tuple(dims.index(dim) if dim in dims else None for dim in range(ndim))


class Rearranged(Node):
    """Dims that are permuted or expanded, and dims of length one that come or go."""

    is_view = True

    def __init__(self, source: Node, dims: Dims, spec: ShardTensorSpec) -> None:
        super().__init__(spec, source.dtype, source.device, [source])
        self.dims, self.key = dims, (source.key, dims, spec.shape)
        self._back = inverse(dims, len(source.shape))
        dropped = [dim for dim, place in enumerate(self._back) if place is None]
        self._permutation = [dim for dim in dims if dim is not None] + dropped
        is_permutation = not dropped and None not in dims
        self._index = None if is_permutation else (*(dim if dim is None else _ALL for dim in dims), *[0] * len(dropped))
        self.is_fusable = is_permutation or all(n == 1 for dim, n in zip(dims, spec.shape, strict=True) if dim is None)

    def _count_leaves(self) -> None:
        super()._count_leaves()
        self.depth -= 1  # Whether a tensor needs an alias of its own can depend on a rank's garbage collector.

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.inputs[0], followed(box, self._back, self.inputs[0].shape))]

    def kernel(self, box: Box, count: int) -> Callable[..., Any] | None:
        if self.dims == tuple(range(len(self._back))):
            return None
        rearrange = functools.partial(_rearrange, self._permutation, self._index)
        return rearrange if self.is_fusable else lambda block: rearrange(block).expand(shape_of(box))

    def input_dims(self) -> Sequence[Dims]:
        return [self._back]


def _rearrange(permutation: list[int], index: tuple[Any, ...] | None, block: Tensor) -> Tensor:
    return block.permute(permutation) if index is None else block.permute(permutation)[index]


def rearranged(node: Node, dims: Dims, spec: ShardTensorSpec) -> Node:
    if isinstance(node, Rearranged) and node.is_open:
        dims = tuple([None if dim is None else node.dims[dim] for dim in dims])
        node = node.inputs[0]
    if isinstance(node, Constant) and not node.is_stored and (constant := node.moved(spec)):
        return constant
    return node if spec == node.spec and dims == tuple(range(len(dims))) else Rearranged(node, dims, spec)


class Sliced(Node):
    is_view = True

    def __init__(self, source: Node, dim: int, start: int, spec: ShardTensorSpec) -> None:
        super().__init__(spec, source.dtype, source.device, [source])
        self.dim, self.start, self.key = dim, start, (source.key, dim, start, spec.shape[dim])
        self._offset = runs.count_below(source.spec.box()[dim], start)
        if dim < len(spec.shape) - 1:
            self.reads = self.reads * self.size // max(source.size, 1)

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        start, stop = box[self.dim]
        return [(self.inputs[0], replaced(box, self.dim, start + self._offset, stop + self._offset))]

    def kernel(self, box: Box, count: int) -> None:
        return None

    def input_dims(self) -> Sequence[Dims]:
        return [tuple(None if dim == self.dim else dim for dim in range(len(self.shape)))]


def replaced(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], (start, stop), *box[dim + 1 :])


def sliced(node: Node, dim: int, start: int, spec: ShardTensorSpec) -> Node:
    if spec.shape == node.spec.shape:
        return rearranged(node, tuple(range(len(spec.shape))), spec)
    if node.is_open:
        if isinstance(node, Sliced) and node.dim == dim:
            return sliced(node.inputs[0], dim, node.start + start, spec)
        if isinstance(node, Constant) and (constant := node.moved(spec)):
            return constant
        if isinstance(node, Joined) and node.dim == dim and spec.shape[dim]:
            stop = start + spec.shape[dim]
            overlaps = ((piece, max(start, a) - a, min(stop, b) - a) for piece, (a, b) in node.pieces())
            return joined([span(piece, dim, low, high) for piece, low, high in overlaps if low < high], dim, spec)
    return Sliced(node, dim, start, spec)


def span(node: Node, dim: int, start: int, stop: int) -> Node:
    return sliced(node, dim, start, node.spec.sliced(dim, start, stop))


class Narrowed(Node):
    """The same value in a layout under which each rank has a range of what it had."""

    is_view = True

    def __init__(self, source: Node, spec: ShardTensorSpec, call: Recorded) -> None:
        super().__init__(spec, source.dtype, source.device, [source])
        self.key, self.call = (source.key, spec.cuts), call
        parts = zip(spec.box(), source.spec.box(), strict=True)
        self._offsets = [runs.count_below(held, part[0][0]) if part else 0 for part, held in parts]

    @staticmethod
    def suits(old: ShardTensorSpec, new: ShardTensorSpec) -> bool:
        is_in_one_piece = all(len(part) <= 1 for cut in new.cuts if cut for part in cut.parts)
        return is_in_one_piece and old.partial == new.partial and not traffic(old, new)

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.inputs[0], tuple((a + by, b + by) for (a, b), by in zip(box, self._offsets, strict=True)))]

    def kernel(self, box: Box, count: int) -> None:
        return None


class Reshaped(Node):
    """Dims that are merged or split. A box is computed from the smallest one around it that is one run in memory."""

    is_view = True

    def __init__(self, source: Node, spec: ShardTensorSpec) -> None:
        super().__init__(spec, source.dtype, source.device, [source])
        self.key, self._source_shape = (source.key, spec.shape), source.shape
        self._groups = list(reshape_groups(source.spec.shape, spec.shape))

    def widened(self, box: Box) -> Box:
        wide = list(box)
        for _, news in self._groups:
            if len(news) > 1:
                _cover(wide, news, self.shape, *_flat_range(box, news, self.shape))
        return tuple(wide)

    def _source_box(self, box: Box) -> Box:
        source = [(0, 1)] * len(self._source_shape)
        for olds, news in self._groups:
            _cover(source, olds, self._source_shape, *_flat_range(box, news, self.shape))
        return tuple(source)

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.inputs[0], self._source_box(box))]

    def kernel(self, box: Box, count: int) -> Callable[..., Any]:
        return functools.partial(self._reshape, box)

    def _reshape(self, box: Box, block: Tensor) -> Tensor:
        shape = shape_of(box)
        if block.numel() != math.prod(shape):
            source = self._source_box(box)
            covers = [_flat_range(source, olds, self._source_shape) for olds, _ in self._groups]
            block = block.reshape([stop - start for start, stop in covers])
            for dim, (_, news) in enumerate(self._groups):
                start, stop = _flat_range(box, news, self.shape)
                block = block.narrow(dim, start - covers[dim][0], stop - start)
        return block.reshape(shape)

    def input_dims(self) -> Sequence[Dims]:
        kept = {olds[0]: news[0] for olds, news in self._groups if len(olds) == len(news) == 1}
        return [tuple(map(kept.get, range(len(self._source_shape))))]


def _flat_range(box: Box, dims: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    first = last = 0
    for dim in dims:
        first, last = first * shape[dim] + box[dim][0], last * shape[dim] + box[dim][1] - 1
    return first, last + 1


def _cover(box: list[tuple[int, int]], dims: Sequence[int], shape: Sequence[int], start: int, stop: int) -> None:
    """Set these dims of ``box`` to the shortest run of flat indices that is a box and holds the range."""
    for place, dim in enumerate(dims):
        step = math.prod(shape[inner] for inner in dims[place + 1 :])
        low, high = box[dim] = start // step, (stop - 1) // step + 1
        start, stop = (start - low * step, stop - low * step) if high - low == 1 else (0, step)


def reshaped(node: Node, spec: ShardTensorSpec) -> Node:
    if node.is_open:
        if isinstance(node, Reshaped):
            return reshaped(node.inputs[0], spec)
        if isinstance(node, Constant) and (constant := node.moved(spec)):
            return constant
    olds, news = ([dim for dim, (n, cut) in enumerate(each.dims) if n != 1 or cut] for each in (node.spec, spec))
    if [node.spec.dims[dim] for dim in olds] == [spec.dims[dim] for dim in news]:
        return rearranged(node, tuple(map(dict(zip(news, olds, strict=True)).get, range(len(spec.shape)))), spec)
    return Reshaped(node, spec)


class Joined(Node):
    """Pieces laid end to end. Each is laid out as its part of the whole."""

    def __init__(self, pieces: Sequence[Node], dim: int, spec: ShardTensorSpec) -> None:
        super().__init__(spec, pieces[0].dtype, pieces[0].device, pieces)
        # The pieces of a loop over rows are as many as happen to lie in a block.
        self.dim, self.is_fusable = dim, dim == len(spec.shape) - 1
        self.reads = sum(piece.reads for piece in pieces) if dim < len(spec.shape) - 1 else self.reads
        self._local_bounds = _bounds([piece.shape[dim] for piece in pieces])

    def pieces(self) -> list[tuple[Node, tuple[int, int]]]:
        return list(zip(self.inputs, _bounds([piece.spec.shape[self.dim] for piece in self.inputs]), strict=True))

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        start, stop = box[self.dim]
        return [
            (piece, replaced(box, self.dim, max(start, low) - low, min(stop, high) - low))
            for piece, (low, high) in zip(self.inputs, self._local_bounds, strict=True)
            if max(start, low) < min(stop, high)
        ]

    def kernel(self, box: Box, count: int) -> Callable[..., Any] | None:
        return functools.partial(_join, self.dim) if count > 1 else None

    def input_dims(self) -> Sequence[Dims]:
        return [tuple(None if dim == self.dim else dim for dim in range(len(self.shape)))] * len(self.inputs)

    def plus(self, other: Node) -> Node | None:
        """The gradients of a loop's slices are zeros around one piece each, and their sum is the pieces."""
        if not isinstance(other, Joined) or other.dim != self.dim:
            return None
        filled = [entry for entry in (*self.pieces(), *other.pieces()) if not _is_zero(entry[0])]
        filled.sort(key=lambda entry: entry[1])
        if any(first[1][1] > second[1][0] for first, second in itertools.pairwise(filled)) or not filled:
            return None
        return padded([(piece, start) for piece, (start, _) in filled], self.dim, self.spec)


def _join(dim: int, *blocks: Tensor) -> Tensor:
    return torch.cat(blocks, dim)


def _bounds(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def _is_zero(node: Node) -> bool:
    return isinstance(node, Constant) and node.fill == 0


def joined(pieces: Sequence[Node], dim: int, spec: ShardTensorSpec) -> Node:
    merged: list[Node] = []
    stop = 0
    for piece in pieces:
        is_open = piece.is_open
        for part in piece.inputs if is_open and isinstance(piece, Joined) and piece.dim == dim else [piece]:
            if not (length := part.spec.shape[dim]):
                continue
            stop += length
            if merged and is_open and not merged[-1].is_stored and part.is_deferred:
                both = spec.sliced(dim, stop - length - merged[-1].spec.shape[dim], stop)
                if longer := merged[-1].followed_by(part, dim, both):
                    merged[-1] = longer
                    continue
            merged.append(part)
    if len(merged) == 1:
        return rearranged(merged[0], tuple(range(len(spec.shape))), spec)
    return Joined(merged, dim, spec)


def padded(pieces: Sequence[tuple[Node, int]], dim: int, spec: ShardTensorSpec) -> Node:
    """Pieces at these starts, in ascending order, and zeros between them."""
    first, parts, at = pieces[0][0], list[Node](), 0
    for piece, start in pieces:
        parts += [Constant(0, spec.sliced(dim, at, start), first.dtype, first.device), piece]
        at = start + piece.spec.shape[dim]
    parts.append(Constant(0, spec.sliced(dim, at, spec.shape[dim]), first.dtype, first.device))
    return joined(parts, dim, spec)


def base_of(node: Node) -> Node:
    """The value that a node is a view of."""
    while node.is_view and node.is_open:
        node = node.inputs[0]
    return node
