"""The public functions. They take plain and sharded tensors alike."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from shard_utils._points.search import Search, layouts
from shard_utils._points.tree import Nearest
from shardtensor._base.context import local_kernel
from shardtensor._base.planning import is_planning, supplied_length
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move
from shardtensor._communication.routing import swap_counts
from shardtensor._tensor.local import assemble, fetch, global_indices, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.compiling import never_compiled

#: The number of neighbours that a search without a limit tries first.
_FIRST_GUESS = 32


@never_compiled
def knn(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The ``k`` points nearest to each query, nearest first. Of equally near points, the lower index wins.

    Args:
        points: ``[..., N, D]``.
        queries: ``[..., M, D]``, with the same leading dims.

    Returns:
        Global indices into ``N`` and Euclidean distances, both ``[..., M, k]``. They are cut as the queries are, or
        along ``M`` if only the points are sharded. The distances are differentiable.
    """
    _check_clouds("knn", points, queries)
    if not 1 <= operator.index(k) <= points.shape[-2]:
        raise ValueError(f"knn: k must be between 1 and the number of points, {points.shape[-2]}, not {k}.")
    return _neighbors(points, queries, k, math.inf)


@never_compiled
def radius_search(
    points: Tensor, queries: Tensor, radius: float, max_neighbors: int | None = None
) -> tuple[Tensor, Tensor]:
    """The points that are at most ``radius`` from each query, in the order and form that :func:`knn` gives.

    Args:
        max_neighbors: How many to keep, which is the length of the results' last dim. By default, as many as any
            query has. A query with fewer has index -1 and distance infinity in its last places.
    """
    _check_clouds("radius_search", points, queries)
    if not radius >= 0:
        raise ValueError(f"radius_search: radius must not be negative or NaN, but it is {radius}.")
    if max_neighbors is not None and operator.index(max_neighbors) < 1:
        raise ValueError(f"radius_search: max_neighbors must be positive or None, not {max_neighbors}.")
    return _neighbors(points, queries, max_neighbors, float(radius))


def gather_neighbors(features: Tensor, indices: Tensor) -> Tensor:
    """The rows of ``features`` that ``indices`` name, and zeros where an index is negative. Differentiable.

    A rank receives only the rows that it names, each once, and sends one summed gradient back for each.

    Args:
        features: ``[..., N, *C]``, with any number of dims after ``N``.
        indices: ``[..., M, k]``, with the same leading dims.

    Returns:
        ``[..., M, k, *C]``, cut as the indices are.
    """
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"gather_neighbors: indices must be int32 or int64, not {indices.dtype}.")
    batch = indices.shape[:-2]
    if indices.ndim < 2 or features.ndim <= len(batch) or features.shape[: len(batch)] != batch:
        raise ValueError(
            "gather_neighbors: features must be [..., N, *C] and indices [..., M, k] with the same leading dims, "
            f"not {list(features.shape)} and {list(indices.shape)}."
        )
    clouds = [
        torch.arange(n, device=indices.device).view(-1, *[1] * (indices.ndim - dim - 1)) for dim, n in enumerate(batch)
    ]
    rows = features[(*clouds, indices.clamp(min=0))]
    return rows.masked_fill_((indices < 0)[(..., *[None] * (rows.ndim - indices.ndim))], 0)


def _check_clouds(function: str, points: Tensor, queries: Tensor) -> None:
    if not (points.is_floating_point() and queries.is_floating_point()):
        raise TypeError(f"{function}: coordinates must be floating point, not {points.dtype} and {queries.dtype}.")
    is_valid = points.ndim == queries.ndim >= 2 and points.shape[:-2] == queries.shape[:-2]
    if not (is_valid and points.shape[-1] == queries.shape[-1] > 0):
        raise ValueError(
            f"{function}: points must be [..., N, D] and queries [..., M, D] with the same leading dims and D, "
            f"not {list(points.shape)} and {list(queries.shape)}."
        )
    if points.device != queries.device:
        raise ValueError(f"{function}: points are on {points.device}, but queries are on {queries.device}.")


def _neighbors(points: Tensor, queries: Tensor, k: int | None, radius: float) -> tuple[Tensor, Tensor]:
    indices, distances = _find(points.detach(), queries.detach(), k, radius)
    if torch.is_grad_enabled() and (points.requires_grad or queries.requires_grad) and points.numel():
        is_missing, wide = indices < 0, accumulation_dtype(distances.dtype)
        offsets = gather_neighbors(points.to(wide), indices) - queries.to(wide).unsqueeze(-2)
        lengths = torch.linalg.vector_norm(offsets.masked_fill_(is_missing[..., None], 0), dim=-1)
        # The values stay those of the search, to the bit.
        distances = distances + (lengths - lengths.detach()).to(distances.dtype)
    return indices, distances


def _find(points: Tensor, queries: Tensor, k: int | None, radius: float) -> tuple[Tensor, Tensor]:
    dtype, row = torch.promote_types(points.dtype, queries.dtype), points.ndim - 2

    def flat(cloud: Tensor) -> Tensor:
        return cloud.to(accumulation_dtype(dtype)).reshape(math.prod(cloud.shape[:-2]), *cloud.shape[-2:])

    if not (isinstance(points, ShardTensor) or isinstance(queries, ShardTensor)):
        with local_kernel():
            search = Search(flat(points), torch.arange(points.shape[row], device=points.device), flat(queries))
            return _results(_nearest(search, k, radius, lambda count: count), queries.shape[:-1], dtype)
    grid = grid_of("neighbour search", (points, queries))
    home = spec_of(queries, grid).summed
    held, asking = layouts(spec_of(points, grid).summed, home)
    with local_kernel():
        numbers = global_indices(held, row, points.device).flatten()
        search = Search(flat(fetch(points, held)), numbers, flat(fetch(queries, asking)), held)
        nearest = _nearest(search, k, radius, lambda count: max(swap_counts(grid, [count] * grid.size)))
        indices, distances = _results(nearest, asking.local_shape[:-1], dtype)
        source, target = (
            spec.with_dims([*spec.dims[:-1], (indices.shape[-1], None)])
            for spec in (asking, home if home.axes_of(range(row + 1)) else asking)
        )
        finish = functools.partial(move, source=source, target=target)
        return assemble(finish(indices), target), assemble(finish(distances), target)


def _nearest(search: Search, k: int | None, radius: float, largest: Callable[[int], int]) -> Nearest:
    """Without a ``k``, ask for twice as many until no query, on any rank, has filled its places."""
    if is_planning():  # There are no values to search, only results to count.
        return Nearest.within(search.queries[:, 0], k or supplied_length())
    if k is not None:
        return search.run(k, radius * radius)
    k = _FIRST_GUESS
    while True:
        nearest = search.run(k, radius * radius)
        most = largest(int((nearest.indices >= 0).any(0).sum()))
        if most < k:
            return Nearest(*(column[:, :most].contiguous() for column in nearest))
        k *= 2
        del nearest


def _results(nearest: Nearest, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape = (*shape, nearest.indices.shape[1])
    distances = nearest.distances.masked_fill_(nearest.indices < 0, math.inf).sqrt_()
    return nearest.indices.view(shape), distances.to(dtype).view(shape)
