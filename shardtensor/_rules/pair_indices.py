"""``triu_indices`` and ``tril_indices`` inside ``domain_parallel``: each rank lists its own share of the pairs."""

from __future__ import annotations

from typing import Any

import torch

from shardtensor._base.context import local_work
from shardtensor._dispatch.layouts import birth_layout
from shardtensor._layout.domain import Domain
from shardtensor._layout.grid import LARGE, Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import assemble, global_indices
from shardtensor._torch import OpOverload

aten = torch.ops.aten

OPS = (aten.triu_indices.default, aten.tril_indices.default)


def create(grid: Grid, domain: Domain, op: OpOverload, rows: int, columns: int, offset: int = 0, **options: Any) -> Any:
    """The list of pairs, born sharded if a matrix of that shape would be; or NotImplemented."""
    device = options.get("device") or torch.device("cpu")
    with local_work():
        meta = op(rows, columns, offset, **options | {"device": torch.device("meta")})
        if device.type != grid.device.type or meta.nbytes < LARGE:
            return NotImplemented
        if not birth_layout(grid, domain, (rows, columns), meta.itemsize):
            return NotImplemented
        spec = ShardTensorSpec.whole(grid, meta.shape).with_cuts({1: grid.cut(range(len(grid.shape)), meta.shape[1])})
        diagonal = torch.arange(rows, device=device) + offset
        if op is aten.triu_indices.default:
            firsts, stops = diagonal.clamp(0, columns), torch.full_like(diagonal, columns)
        else:
            firsts, stops = torch.zeros_like(diagonal), (diagonal + 1).clamp(0, columns)
        ends, places = (stops - firsts).cumsum(0), global_indices(spec, 1, device).flatten()
        local = torch.empty(spec.local_shape, dtype=torch.int64, device=device)
        torch.bucketize(places, ends, right=True, out=local[0])
        torch.index_select(stops - ends, 0, local[0], out=local[1]).add_(places)
        return assemble(local.to(meta.dtype), spec)
