"""``gather``, ``scatter``, ``embedding`` and ``one_hot``."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtensor import _torch
from shardtensor._dispatch.equations import term
from shardtensor._dispatch.registry import function_handlers, handler, overloads, rule
from shardtensor._layout.grid import LARGE
from shardtensor._rules.joining import sharded_copy
from shardtensor._tensor.compiling import check_values
from shardtensor._tensor.gradients import note_layout
from shardtensor._tensor.local import assemble_sum, fetch, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten

#: Up to this many bytes, moving all of a table costs less than asking for its rows.
SMALL_TABLE = 2**14

_SCATTERS = [
    op for op in overloads(aten.scatter, aten.scatter_add, aten.scatter_reduce) if not _torch.composite_kernel(op)
]
_IN_PLACE = [
    op for op in overloads(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_) if not _torch.composite_kernel(op)
]


def require_in_range(index: Tensor, length: int, error: type[Exception]) -> None:
    """Raise on every rank if an index is negative or too large."""

    def check(index: Tensor) -> None:
        if ((index < 0) | (index >= length)).any():
            raise error(
                f"index out of range for a dim of size {length}: found {index.min().item()} to {index.max().item()}"
            )

    check_values(check, index)


def _matches(x: Tensor, dim: int, index: Tensor) -> bool:
    return x.ndim == index.ndim > 0 and all(x.shape[d] == index.shape[d] for d in range(x.ndim) if d != dim % x.ndim)


def _reached(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    """The corner of ``x`` that a smaller index reaches."""
    return x[tuple(slice(None if dim is not None and d == dim % x.ndim else n) for d, n in enumerate(index.shape))]


def _as_indexing(x: Tensor, dim: int, index: Tensor) -> tuple[list[int], list[Tensor]] | None:
    """An order of dims, and indices for the first of them, if it pays to move only what ``index`` names.

    The other dims are those along which ``index`` is expanded: they make up a row.
    """
    dim %= x.ndim
    if not isinstance(x, ShardTensor) or not x.spec.cuts[dim] or x.nbytes <= SMALL_TABLE:
        return None
    row = [d for d in range(x.ndim) if d != dim and (index.stride(d) == 0 or index.shape[d] == 1)]
    # Single elements take more memory to route than to reshard, unless the table would be gathered.
    if all(index.shape[d] == 1 for d in row) and not (x.shape[dim] < index.shape[dim] and x.nbytes >= LARGE):
        return None
    dims = [d for d in range(x.ndim) if d not in row]
    picks = index[tuple(0 if d in row else slice(None) for d in range(x.ndim))]
    require_in_range(picks, x.shape[dim], RuntimeError)
    return dims + row, [
        picks if d == dim else torch.arange(x.shape[d], device=x.device).view([-1 if e == d else 1 for e in dims])
        for d in dims
    ]


@rule(aten.gather.default, may_fail=True, reshards=True)
def gather_from_whole_dim(x: Tensor, dim: int, index: Tensor, **_: Any) -> str | None:
    """A small table goes to the indices. A large one is sharded along another dim, and the indices follow."""
    if not _matches(x, dim, index):
        return None
    picks = term(x.ndim, [] if x.shape[dim] < index.shape[dim] else [dim])
    return f"{term(x.ndim, [dim])},{picks}->{picks}"


@handler(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    if x.ndim != index.ndim or not x.ndim or not index.numel():
        return NotImplemented
    if not _matches(x, dim, index):
        return _reached(x, index, dim).gather(dim, index)
    if x.numel() == x.shape[dim]:  # There is no other dim to shard.
        require_in_range(index, x.shape[dim], RuntimeError)
        return x.reshape(-1)[index]
    if indexing := _as_indexing(x, dim, index):
        order, indices = indexing
        note_layout(x)
        return aten.index.Tensor(x.permute(order), indices).movedim(list(range(x.ndim)), order)
    return NotImplemented


@rule(*_SCATTERS, *_IN_PLACE, may_fail=True, reshards=True)
def scatter_into_whole_dim(x: Tensor, dim: int, index: Tensor, source: Any, *_: Any, **__: Any) -> str | None:
    is_exact = _matches(x, dim, index) and (not isinstance(source, Tensor) or source.shape == index.shape)
    return f"{term(x.ndim, [dim])}->{term(x.ndim, [dim])}" if is_exact else None


def _scatter(op: Any, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
    has_source = isinstance(source, Tensor)
    if x.ndim != index.ndim or not x.ndim or not index.numel() or (has_source and source.ndim != x.ndim):
        return NotImplemented
    if not scatter_into_whole_dim(x, dim, index, source):
        result = sharded_copy(x, index, source)
        corner = _reached(result, index, dim)
        corner.copy_(op(corner, dim, index, _reached(source, index) if has_source else source, *args, **kwargs))
        return result
    if op is aten.scatter_add.default and (indexing := _as_indexing(x, dim, index)):
        (order, indices), result = indexing, sharded_copy(x)
        aten.index_put_(result.permute(order), indices, source.permute(order), True)
        return result
    grid = grid_of(op, (x, index, source if has_source else None))
    spec = spec_of(source if has_source else index, grid).summed
    cut = spec.cuts[dim]
    if op is not aten.scatter_add.default or not cut:
        return NotImplemented
    if x.numel() * len(cut.parts) > index.numel() > index.shape[dim]:
        return NotImplemented  # Sharding another dim takes less memory.
    # Pooling many into few: each rank pools its own, and only the pools travel.
    dim %= x.ndim
    pools = spec.with_dims((x.shape[d], None) if d == dim else each for d, each in enumerate(spec.dims))
    picks, values = fetch(index, spec), fetch(source, spec)
    local = grid.agree(lambda: values.new_zeros(pools.local_shape).scatter_add_(dim, picks, values))
    return x + assemble_sum(local, pools.with_partial(spec.axes_of([dim])))


for _op in _SCATTERS:
    handler(_op)(functools.partial(_scatter, _op))


@rule(aten.embedding.default, may_fail=True)
def embedding_from_whole_table(*_: Any) -> str:
    return "__,...->..._"


@handler(aten.embedding.default)
def embedding(table: Tensor, index: Tensor, *_: Any) -> Tensor:
    require_in_range(index, table.shape[0], IndexError)
    return table[index]


@rule(aten.embedding_dense_backward.default)
def embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> str | None:
    return None if by_frequency else "...c,...->_c"


def _embedding(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Look up a table with sharded rows by indexing, as torch's own backward would make its whole gradient."""
    given = dict(zip(("input", "weight"), args, strict=False)) | kwargs
    index, table, padding = given["input"], given["weight"], given.get("padding_idx")
    is_plain_lookup = len(args) <= 2 and given.get("max_norm") is None and not given.get("scale_grad_by_freq")
    has_cut_rows = isinstance(table, ShardTensor) and table.ndim == 2 and table.spec.cuts[0]
    if not (is_plain_lookup and has_cut_rows and index.dtype in (torch.int32, torch.int64)):
        return NotImplemented
    if not index.ndim or not -len(table) <= (padding or 0) < len(table):
        return NotImplemented
    require_in_range(index, len(table), IndexError)
    rows = table[index]
    return rows if padding is None else rows.where(index[..., None] != padding % len(table), rows.detach())


def _one_hot(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Check the classes, which torch does not do for tensor subclasses."""
    given = dict(zip(("input", "num_classes"), args, strict=False)) | kwargs
    labels, classes = given["input"], given.get("num_classes", -1)
    if labels.numel() and labels.dtype == torch.int64:
        require_in_range(labels, int(labels.max()) + 1 if classes == -1 else classes, RuntimeError)
    return NotImplemented


function_handlers[F.embedding] = _embedding
function_handlers[F.one_hot] = _one_hot
