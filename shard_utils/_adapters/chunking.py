"""OpenFold's ``chunk_layer`` and its tuners, which several libraries have copied.

The original accepts no tensor subclass, and it walks the rows in order, so one row of the mesh would work at a time.
Here the layer is called once, and streaming bounds its memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shard_utils._adapters.patching import FoundSharded, is_sharded
from shardtensor._base.trees import map_leaves, named_leaves
from shardtensor._tensor.tensor import ShardTensor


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
    tensors = _tensors(inputs).values()
    batch = tuple(map(max, zip(*(tensor.shape[:no_batch_dims] for tensor in tensors), strict=True)))
    result = map_leaves(lambda _, x: _broadcast(x, batch), layer(**inputs))
    if _out is None:
        return result
    results = _tensors(result)
    for path, out in _tensors(_out).items():
        (out.add_ if _add_into_out else out.copy_)(results[path])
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
        return map_leaves(lambda _, x: x.full_tensor() if isinstance(x, ShardTensor) else x, result)

    return original(layer=watched, **arguments)


def largest_chunk_size(self: object, representative_fn: object, args: object, max_chunk_size: int) -> int:
    """No trial runs: a rank that ran out of memory in one would leave the others waiting in a collective."""
    return max_chunk_size


def smallest_chunk_size(self: object, representative_fn: object, args: object, min_chunk_size: int) -> int:
    """As ``largest_chunk_size``, for the tuner whose caller configures the lower end."""
    return min_chunk_size


def _broadcast(result: Tensor, batch: tuple[int, ...]) -> Tensor:
    """An output that depends only on inputs with broadcast batch dims still has all of them."""
    shape = (*batch, *result.shape[len(batch) :])
    return result if result.shape == shape else result.expand(shape).contiguous()


def _tensors(tree: Any) -> dict[str, Tensor]:
    """The leaves by their paths. The original refuses any that is no tensor."""
    leaves = named_leaves(tree)
    for leaf in leaves.values():
        if not isinstance(leaf, Tensor):
            raise ValueError(f"chunk_layer takes tensors in dicts, lists and tuples, not {type(leaf).__name__}.")
    return leaves
