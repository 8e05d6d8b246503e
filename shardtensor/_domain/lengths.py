"""Finding a sample's domain dims by their lengths, so that nobody has to list them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import named_leaves


def dims_like(*counts: int | str) -> Callable[[Any], dict[str, tuple[int, ...]]]:
    """A ``dims`` argument that shards every dim whose length is one of the sample's counts.

    ::

        dims = st.dims_like("token_mask", "atom_mask")
        sample = st.scatter_sample(sample, 0, mesh, dims)

    Args:
        counts: Each is a number, or the key of an entry whose last dim has that length. Keys are read anew in every
            sample, so one ``dims`` serves a whole data set.

    If a width equals a count, as with 128 tokens and 128 elements, that dim may be cut too. This never changes a
    value, though it can cost an exchange. Where more than two dims of a tensor fit, the first two neighbours are
    taken. A count of 1 shards nothing. Call ``dims(sample)`` to see the choice, or to edit it.
    """
    if not counts or not all(isinstance(count, str) or (type(count) is int and count > 0) for count in counts):
        raise TypeError(f"dims_like takes lengths, or keys such as 'token_mask', but was given {counts}.")
    return functools.partial(_find_dims, counts)


def _find_dims(counts: Sequence[int | str], sample: Any) -> dict[str, tuple[int, ...]]:
    shapes = {name: tuple(leaf.shape) for name, leaf in named_leaves(sample).items() if _is_array(leaf)}
    lengths = {_last_length(count, shapes) if isinstance(count, str) else count for count in counts} - {1}
    found = {name: _fitting_dims(shape, lengths) for name, shape in shapes.items()}
    return {name: dims for name, dims in found.items() if dims}


def _is_array(leaf: Any) -> bool:
    """Tensors, and the arrays on disk that are read by slices."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _last_length(key: str, shapes: Mapping[str, tuple[int, ...]]) -> int:
    shape = shapes.get(key) or next((shape for name, shape in shapes.items() if name.endswith(f".{key}")), None)
    if not shape:
        raise ShardingError(f"dims_like names {key!r}, but the sample has no such tensor. It has {list(shapes)[:40]}.")
    return shape[-1]


def _fitting_dims(shape: Sequence[int], lengths: set[int]) -> tuple[int, ...]:
    dims = [dim for dim, length in enumerate(shape) if length in lengths]
    neighbours = (pair for pair in itertools.pairwise(dims) if pair[0] + 1 == pair[1])
    return next(neighbours, tuple(dims[:2]))
