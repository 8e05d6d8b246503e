"""Which leaves of a sample are sharded, and how. An *outline* is the sample with a ``Leaf`` in each array's place."""

from __future__ import annotations

import math
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import Path, dotted, leaves, map_leaves, named_leaves
from shardtensor._layout.block import announce
from shardtensor._layout.cuts import Cut
from shardtensor._layout.domain import Domain
from shardtensor._layout.grid import Grid
from shardtensor._layout.placements import sharded_dims
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.conversion import join_pieces
from shardtensor._tensor.tensor import ShardTensor

#: A domain dim -> the mesh axes that cut it, with their sizes. It has none if the mesh has run out of them.
Layout = dict[int, dict[int, int]]
#: Each key's domain dims or placements, or a function that finds them in a sample.
Dims = Mapping[Any, Any] | Callable[[Any], Mapping[Any, Any]]


class Leaf:
    """Stands for an array in an outline."""

    def __init__(self, number: int, name: str, array: Any, layout: Layout) -> None:
        self.number, self.name, self.layout = number, name, layout
        self.shape, self.dtype = tuple(array.shape), array.dtype
        self.requires_grad = getattr(array, "requires_grad", False)

    @property
    def cuts(self) -> tuple[Cut | None, ...]:
        return tuple(
            Cut.balanced(sides, n) if (sides := self.layout.get(d)) else None for d, n in enumerate(self.shape)
        )


def require_dense(tensor: Any, name: str) -> None:
    if isinstance(tensor, ShardTensor) and tensor._shards.is_born:
        raise ShardingError(
            f"{name} must be a plain tensor on the source rank, but was born sharded. Make it outside domain_parallel."
        )
    if not isinstance(tensor, Tensor) or isinstance(tensor, ShardTensor | DTensor):
        raise ShardingError(f"{name} must be a plain tensor on the source rank, but is {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise ShardingError(f"{name} must be a dense tensor that holds data. Convert it, with .to_dense() for example.")


@dataclass(frozen=True)
class Policy:
    """The user's choice of what to shard. It is pure data, so a loader's worker can apply it."""

    #: The mesh's shape.
    shape: tuple[int, ...]
    dims: Dims | None
    min_bytes: int | None

    def outline(self, sample: Any, is_array: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
        """The pickled outline, and the arrays that its leaves number."""
        if sample is None:
            raise ShardingError("The sample is None on the source rank. Only the other ranks may pass None.")
        entries = named_leaves(sample)
        asked = self._asked(self.dims(sample) if callable(self.dims) else self.dims, list(entries))
        if callable(self.dims):  # It cannot know which kinds of array the caller shards.
            asked = {name: how for name, how in asked.items() if is_array(entries[name])}
        layouts = {name: self._layout(entries[name], name, how, is_array) for name, how in asked.items()}
        named_lengths = {entries[name].shape[dim] for name, layout in layouts.items() for dim in layout}
        arrays: list[Any] = []

        def describe(path: Path, leaf: Any) -> Any:
            name = dotted(path)
            if not is_array(leaf):
                return _picklable(leaf, name)
            if isinstance(leaf, Tensor):
                require_dense(leaf, f"Sample entry {name!r}")
            arrays.append(leaf)
            layout = layouts[name] if name in layouts else self._by_size(leaf, named_lengths)
            return Leaf(len(arrays) - 1, name, leaf, layout)

        return pickle.dumps(map_leaves(describe, sample, keep_open=True)), arrays

    def _asked(self, dims: Mapping[Any, Any] | None, names: list[str]) -> dict[str, Any]:
        """What ``dims`` says of each entry that it covers."""
        if not isinstance(dims, Mapping | None) or (dims is None and self.min_bytes is None):
            raise ShardingError(
                f'dims must map keys to domain dims, as in {{"pair": (1, 2)}}, but is {dims!r}. '
                "To choose by size alone, pass min_bytes."
            )
        selectors = {dotted(path): how for path, how in _selectors(dims or {})}
        asked: dict[str, Any] = {}
        for key in sorted(selectors, key=len):  # A longer path overrides a shorter one.
            from_the_top = [name for name in names if f"{name}.".startswith(f"{key}.")]
            matches = from_the_top or [name for name in names if f".{key}." in f".{name}."]
            if not matches:
                raise ShardingError(f"The sample is missing the key {key!r}, which dims names. It has {names[:40]}.")
            asked |= dict.fromkeys(matches, selectors[key])
        return asked

    def _layout(self, leaf: Any, name: str, how: Any, is_array: Callable[[Any], bool]) -> Layout:
        if how in (None, (), []):
            return {}
        if isinstance(leaf, Tensor) or not is_array(leaf):
            require_dense(leaf, f"Sample entry {name!r}, which dims names,")
        how, ndim = how if isinstance(how, Sequence) else [how], len(leaf.shape)
        if all(isinstance(each, Placement) for each in how):
            if any(placement.is_partial() for placement in how):
                raise ShardingError(f"dims gives {how} for {name!r}. Use Shard and Replicate, not Partial.")
            return sharded_dims(cast(Grid, self), how, ndim)  # It reads only the mesh's shape.
        try:
            dims = [operator.index(dim) for dim in how]
        except TypeError:
            raise ShardingError(
                f"dims gives {how!r} for {name!r}. Give a tuple of integers, such as (1, 2), or of placements."
            ) from None
        if not all(-ndim <= dim < ndim for dim in dims):
            raise ShardingError(
                f"Sample entry {name!r} has shape {tuple(leaf.shape)}: too few dims for domain dims {how}."
            )
        if len(distinct := {dim % ndim for dim in dims}) != len(dims):
            raise ShardingError(f"dims names the same dim of {name!r} twice: {how}.")
        return self._one_axis_each(sorted(distinct))

    def _by_size(self, array: Any, named_lengths: set[int]) -> Layout:
        shape = list(array.shape)
        if self.min_bytes is None or not shape or math.prod(shape) * array.dtype.itemsize < self.min_bytes:
            return {}
        length = max(shape, key=lambda n: (n > 1 and n in named_lengths, n ** shape.count(n)))
        return self._one_axis_each([dim for dim, n in enumerate(shape) if n == length])

    def _one_axis_each(self, dims: Sequence[int]) -> Layout:
        return {dim: {axis: self.shape[axis]} if axis < len(self.shape) else {} for axis, dim in enumerate(dims)}


def _selectors(dims: Mapping[Any, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in dims.items():
        path = prefix + (key if isinstance(key, tuple) else (key,))
        yield from _selectors(value, path) if isinstance(value, Mapping) else [(path, value)]


def _picklable(leaf: Any, name: str) -> Any:
    try:
        pickle.dumps(leaf)
    except Exception as error:
        raise ShardingError(f"Sample entry {name!r} cannot be pickled, so it cannot be sent: {error}") from None
    return leaf


def fill(outline: Any, grid: Grid, piece_of: Callable[[Leaf, ShardTensorSpec], Tensor]) -> Any:
    """Build the sample from its outline, given a function that gets this rank's shard of each leaf."""
    arrays = [leaf for leaf in leaves(outline) if isinstance(leaf, Leaf)]
    lengths = {leaf.shape[dim] for leaf in arrays for dim in leaf.layout}
    # Any of these lengths can meet any axis later, when two tensors make a pair.
    balanced = [Cut.balanced(grid.sides([axis]), n) for n in lengths for axis in range(len(grid.shape))]
    domain = Domain.of(balanced + [cut for leaf in arrays for cut in leaf.cuts])
    announce(grid, domain)

    def receive(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf):
            return leaf
        piece = piece_of(leaf, spec := ShardTensorSpec(grid, leaf.shape, leaf.cuts))
        if leaf.layout and not grid.is_off:
            piece = tensor = join_pieces(piece, spec)
            tensor._shards.domain = domain
            tensor._shards.lineage = hash((tensor._shards.lineage, leaf.number))
        return piece.requires_grad_(leaf.requires_grad)

    with local_work():
        return map_leaves(receive, outline)
