"""OpenFold's ``chunk_layer`` and its tuners, which several libraries have copied.

The original accepts no tensor subclass, and it walks the rows in order, so one row of the mesh
would work at a time. Here every turn takes some of each rank's own rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shard_utils._adapters.patching import FoundSharded, is_sharded
from shardtensor._base.context import local_kernel
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import assemble, fetch, spec_of
from shardtensor._tensor.tensor import ShardTensor

#: Each turn costs collectives, and beyond this many its temporaries are small beside the pair tensor.
_MOST_TURNS = 8
#: An input that all turns share is held whole if it is no larger than this many shards of the chunked ones.
_SHARED_SHARDS = 4


def chunk_layer(
    layer: Callable[..., Any],
    inputs: dict[str, Any],
    chunk_size: int,
    no_batch_dims: int,
    low_mem: bool = False,
    _out: Any = None,
    _add_into_out: bool = False,
) -> Any:
    """``layer(**inputs)``. The batch dims are neither expanded nor flattened, so ``low_mem`` has nothing to save."""
    if not inputs:
        raise ValueError("Must provide at least one input")
    tensors = _leaves(inputs)
    batch = tuple(map(max, zip(*(tensor.shape[:no_batch_dims] for tensor in tensors), strict=True)))
    # Autograd keeps every turn's activations, so with gradients turns would save nothing.
    rows = None if torch.is_grad_enabled() else _sharded_rows(tensors, batch)
    turns = min(_MOST_TURNS, math.ceil(math.prod(batch) / chunk_size), max(rows[1].lengths)) if rows else 1
    if rows and turns > 1:
        return _in_turns(layer, inputs, batch, *rows, turns, _out, _add_into_out)
    result = _map(lambda x: _broadcast(x, batch), layer(**inputs))
    if _out is None:
        return result
    _map(lambda out, x: out.add_(x) if _add_into_out else out.copy_(x), _out, result)
    return _out


def watch_layer(original: Callable[..., Any], layer: Callable[..., Any], **arguments: Any) -> Any:
    """The original loop, given up at the first turn if plain inputs meet a sharded tensor inside ``layer``."""

    turns = itertools.count()

    def watched(**chunk: Any) -> Any:
        is_first, result = next(turns) == 0, layer(**chunk)
        if not is_sharded(result):
            return result
        if is_first:
            raise FoundSharded
        # Earlier turns may have added to ``_out``, so the loop cannot start again.
        return _map(lambda x: x.full_tensor() if isinstance(x, ShardTensor) else x, result)

    return original(layer=watched, **arguments)


def largest_chunk_size(self: object, representative_fn: object, args: object, max_chunk_size: int) -> int:
    """No trial runs: a rank that ran out of memory in one would leave the others waiting in a collective."""
    return max_chunk_size


def smallest_chunk_size(self: object, representative_fn: object, args: object, min_chunk_size: int) -> int:
    """As ``largest_chunk_size``, for the tuner whose caller configures the lower end."""
    return min_chunk_size


def _sharded_rows(tensors: Sequence[Tensor], batch: tuple[int, ...]) -> tuple[int, Cut] | None:
    """The batch dim to take turns along, and the cut that every input will have there."""
    for tensor in sorted((t for t in tensors if isinstance(t, ShardTensor)), key=lambda t: -t.numel()):
        spec = tensor.spec
        dims = [dim for dim, length in enumerate(batch) if spec.shape[dim] == length > 1]
        if dims:
            dim = max(dims, key=lambda dim: (spec.cuts[dim] is not None, batch[dim]))
            # A dim that is whole everywhere is a cut over no axes.
            return dim, spec.ordered([dim]).cuts[dim] or Cut.from_lengths({}, [batch[dim]])
    return None


def _in_turns(
    layer: Callable[..., Any],
    inputs: dict[str, Any],
    batch: tuple[int, ...],
    dim: int,
    cut: Cut,
    turns: int,
    out: Any,
    adds: bool,
) -> Any:
    tensors = {id(tensor): tensor for tensor in _leaves(inputs)}
    grid = next(tensor.spec.grid for tensor in tensors.values() if isinstance(tensor, ShardTensor))
    specs = {key: _cut_at(spec_of(t, grid), dim, cut) for key, t in tensors.items() if t.shape[dim] > 1}
    # What every turn needs, such as a triangle's bias, travels once if a rank can hold it.
    room = _SHARED_SHARDS * max(spec.largest_shard for spec in specs.values())
    for key, tensor in tensors.items():
        if key not in specs and isinstance(tensor, ShardTensor) and tensor.numel() <= room:
            tensors[key] = reshard(tensor, ShardTensorSpec.whole(grid, tensor.shape), range(tensor.ndim))
    with local_kernel():
        shards = {key: fetch(tensors[key], spec) for key, spec in specs.items()}
    adds, slot = adds and out is not None, cut.slot(grid.coordinate)
    for turn in range(turns):
        firsts = [n * turn // turns for n in cut.lengths]
        lengths = [n * (turn + 1) // turns - first for n, first in zip(cut.lengths, firsts, strict=True)]
        # The window tells schedules that this is a loop, so what every turn needs is sent once.
        block = replace(Cut.from_lengths(cut.extents, lengths), window=sum(firsts))
        with local_kernel():
            chunks = tensors | {
                key: assemble(shard.narrow(dim, firsts[slot], lengths[slot]), _cut_at(specs[key], dim, block))
                for key, shard in shards.items()
            }
        shape = (*batch[:dim], sum(lengths), *batch[dim + 1 :])
        result = _apply(layer, inputs, chunks, shape)
        if out is None:
            out = _map(lambda x: _empty(_cut_at(spec_of(x, grid), dim, cut), x), result)
        for target, rows in zip(_leaves(out), _leaves(_map(lambda _, x: x, out, result)), strict=True):
            rows = reshard(rows, _cut_at(spec_of(target, grid), dim, block))
            _store(target, rows, dim, cut, firsts, lengths, adds)
        del chunks, result, rows
    return out


def _apply(layer: Callable[..., Any], inputs: dict[str, Any], chunks: dict[int, Tensor], batch: tuple[int, ...]) -> Any:
    return _map(lambda x: _broadcast(x, batch), layer(**_map(lambda x: chunks[id(x)], inputs)))


def _store(out: Tensor, rows: Tensor, dim: int, cut: Cut, firsts: list[int], lengths: list[int], adds: bool) -> None:
    """Put each rank's rows of one turn in their places. Where ``out`` has ``cut``, nothing is sent."""
    starts, sources = (itertools.accumulate(each, initial=0) for each in (cut.lengths, lengths))
    for start, first, source, length in zip(starts, firsts, sources, lengths, strict=False):
        if length:
            target, values = out.narrow(dim, start + first, length), rows.narrow(dim, source, length)
            target.add_(values) if adds else target.copy_(values)


def _cut_at(spec: ShardTensorSpec, dim: int, cut: Cut) -> ShardTensorSpec:
    """The layout with ``cut`` on ``dim``. A dim that was on its axes takes those that ``dim`` gives up, if any."""
    freed = [axis for axis in spec.axes_of([dim]) if axis not in cut.axes]
    dims = spec.dims
    for other, (length, theirs) in enumerate(dims):
        if other != dim and theirs and set(theirs.axes) & set(cut.axes):
            dims[other], freed = (length, spec.grid.cut(freed, length) if freed else None), []
    dims[dim] = (sum(cut.lengths), cut if cut.axes else None)
    return spec.summed.with_dims(dims)


def _empty(spec: ShardTensorSpec, like: Tensor) -> Tensor:
    dtype, device = like.dtype, like.device
    with local_kernel():
        return assemble(torch.empty(spec.local_shape, dtype=dtype, device=device), spec)


def _broadcast(result: Tensor, batch: tuple[int, ...]) -> Tensor:
    """An output that depends only on inputs with broadcast batch dims still has all of them."""
    shape = (*batch, *result.shape[len(batch) :])
    return result if result.shape == shape else result.expand(shape).contiguous()


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        mapped = [_map(function, *each) for each in zip(tree, *others, strict=True)]
        return mapped if isinstance(tree, list) else tuple(mapped)
    if not isinstance(tree, Tensor):
        raise ValueError(f"chunk_layer takes tensors in dicts, lists and tuples, not {type(tree).__name__}.")
    return function(tree, *others)


def _leaves(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, tree)
    return found
