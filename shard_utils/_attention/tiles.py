"""A rank's queries against one block of keys, as calls of the local kernels that skip what is causally hidden."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shard_utils._attention.dropout import Dropout, row_starts
from shard_utils._kernels.attention import Attention, Mask
from shard_utils._kernels.custom_ops import for_shards
from shard_utils._kernels.flash import CAUSAL_FLASH, FLASH
from shard_utils._kernels.interface import Backend, Gradients, Tensors
from shard_utils._kernels.selection import choose
from shardtensor._base.planning import ends_if_planning
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import global_indices

#: A mask is taken in strips about as large as the other operands, or else of this many elements.
_SMALLEST_STRIP = 2**18


class Tile(NamedTuple):
    rows: slice
    columns: slice
    backend: Backend
    form: Attention
    tensors: list[Tensor]

    def forward(self) -> Tensors:
        return for_shards(self.backend, self.form, self.tensors).forward(self.form, self.tensors)

    def backward(self, grad: Tensor, outputs: Tensors) -> Gradients:
        ours = [output[(slice(None),) * self.form.batch_dims + (self.rows,)] for output in outputs]
        backend = for_shards(self.backend, self.form, self.tensors)
        return backend.backward(self.form, self.tensors, grad[..., self.rows, :], ours)


def _stored(spec: ShardTensorSpec) -> Iterator[tuple[int, int, int]]:
    """This rank's intervals of positions, each with what turns a position in it into a local index."""
    before = 0
    for start, stop in spec.box()[-2]:
        yield start, stop, before - start
        before += stop - start


def _causal_boxes(queries: ShardTensorSpec, keys: ShardTensorSpec) -> Iterator[tuple[slice, slice, bool]]:
    """Local rows and columns that cover what is visible, and whether they make a square on the diagonal."""
    for (top, bottom, row), (left, right, column) in itertools.product(_stored(queries), _stored(keys)):
        low, high = max(top, left), min(bottom, right)
        if left < top:
            yield slice(top + row, bottom + row), slice(left + column, min(right, top) + column), False
        if low < high:
            yield slice(low + row, high + row), slice(low + column, high + column), True
        if low < high < bottom:
            yield slice(high + row, bottom + row), slice(low + column, high + column), False


class Tiling:
    """All ranks make one together, as they must agree on the backends."""

    def __init__(
        self, form: Attention, queries: ShardTensorSpec, is_causal: bool, dropout: float, device: torch.device
    ) -> None:
        self.form, self.queries, self.is_causal, self.dropout = form, queries, is_causal, dropout
        spans = (False,) * form.batch_dims + (True, True)
        #: For the diagonal, if the backend has no causal kernel.
        self.masked = form._replace(mask=Mask(spans, -math.inf, hides=False), needs_grad=(*form.needs_grad, False))
        self.backends = {} if dropout else {form: choose(form, device, queries.grid)}
        self.gives_statistics = form.is_partial or self.backends[form].gives_statistics
        self.has_causal_kernel = self.backends.get(form) is FLASH
        if is_causal and not dropout and not self.has_causal_kernel:
            self.backends[self.masked] = choose(self.masked, device, queries.grid)

    def tiles(self, keys: ShardTensorSpec, tensors: Tensors, seed: Tensor) -> Iterator[Tile]:
        """``tensors`` are the queries, a block of keys and values laid out as ``keys``, and its columns of terms."""
        q, k, v, *mask = tensors
        if not (q.numel() and k.numel()):
            return
        limit = max(_SMALLEST_STRIP, q.numel(), k.numel())
        k, v = (tensor.expand(*q.shape[:-2], -1, -1) for tensor in (k, v))
        if self.dropout:
            starts = row_starts(self.queries, keys.shape[-2], q.device)
            places = global_indices(keys, -2, q.device).flatten()

        def tile(rows: slice, columns: slice, form: Attention, terms: Sequence[Tensor]) -> Tile:
            parts = [q[..., rows, :], k[..., columns, :], v[..., columns, :], *terms]
            if not self.dropout:
                return Tile(rows, columns, self.backends[form], form, parts)
            return Tile(
                rows, columns, Dropout(self.dropout, seed).backend(starts[..., rows, :], places[columns]), form, parts
            )

        if len(mask) == 1 and mask[0].shape[-2] > 1:  # Torch's fused kernels take a copy of it.
            strips = _strips(slice(0, q.shape[-2]), limit // mask[0][..., 0, :].numel())
            for rows in ends_if_planning(strips) if self.form.is_partial else strips:
                yield tile(rows, slice(None), self.form, [mask[0][..., rows, :]])
        elif not self.is_causal:
            yield tile(slice(None), slice(None), self.form, mask)
        for rows, columns, is_diagonal in _causal_boxes(self.queries, keys) if self.is_causal else ():
            if not is_diagonal:
                yield tile(rows, columns, self.form, [])
            elif self.has_causal_kernel:
                yield tile(rows, columns, self.form, [])._replace(backend=CAUSAL_FLASH)
            else:
                for strip in _strips(rows, limit // (rows.stop - rows.start)):
                    above, width = strip.start - rows.start, strip.stop - rows.start
                    sees = q.new_ones(*[1] * (q.ndim - 2), width - above, width, dtype=torch.bool).tril_(above)
                    yield tile(strip, slice(columns.start, columns.start + width), self.masked, [sees])


def _strips(rows: slice, height: int) -> Iterator[slice]:
    height = max(height, 1)
    return (slice(start, min(start + height, rows.stop)) for start in range(rows.start, rows.stop, height))
