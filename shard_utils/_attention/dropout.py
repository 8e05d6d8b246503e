"""Dropout on attention weights. Whether one is kept is a hash of its global index, so backward can ask again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shard_utils._kernels.attention import Attention, finite
from shard_utils._kernels.interface import Backend, Block, Gradients, Tensors, block_limit, blocks, pick
from shardtensor._base.context import local_kernel
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.random import uniform_at
from shardtensor._tensor.local import assemble, global_indices
from shardtensor._tensor.tensor import ShardTensor

#: A weight's hash takes several times the memory of the weight.
_HASH_SCRATCH = 2


def row_starts(rows: ShardTensorSpec, keys: int, device: torch.device) -> Tensor:
    """The flat index of the first weight of each of this rank's rows. The last dim of ``rows`` is ignored."""
    lengths = rows.shape[:-1]
    starts = torch.zeros((*rows.local_shape[:-1], 1), dtype=torch.int64, device=device)
    for dim in range(len(lengths)):
        starts += global_indices(rows, dim, device) * (math.prod(lengths[dim + 1 :]) * keys)
    return starts


class Dropout(NamedTuple):
    probability: float
    seed: Tensor

    def factors(self, index: Tensor, dtype: torch.dtype) -> Tensor:
        kept = 1 - self.probability
        return (uniform_at(index, self.seed) < kept).to(dtype).div_(kept or 1)

    def apply(self, weights: Tensor) -> Tensor:
        """To all of the weights, sharded."""
        assert isinstance(weights, ShardTensor)
        spec, device = weights.spec, weights.device
        with local_kernel():
            index = row_starts(spec, spec.shape[-1], device) + global_indices(spec, -1, device)
            factors = assemble(self.factors(index, weights.dtype), spec)
        return weights * factors

    def backend(self, starts: Tensor, columns: Tensor) -> Backend:
        """For the tile whose weights have the flat indices ``starts + columns``."""
        tile = _Tile(self, starts, columns)
        return Backend("dropout", tile.forward, tile.backward, is_traceable=True)


class _Tile(NamedTuple):
    dropout: Dropout
    starts: Tensor
    columns: Tensor

    def _blocks(self, form: Attention, tensors: Tensors) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Blocks of rows, with their logits and the factors that dropout puts on their weights."""
        q, k, _, *terms = tensors
        limit = block_limit(max(q.numel(), k.numel()) // _HASH_SCRATCH, q.device)
        for block in blocks(q.shape[:-1], k.shape[-2], limit):
            factors = self.dropout.factors(self.starts[block] + self.columns, form.wide)
            yield block, form.logits(q[block], k[block[:-1]], [pick(term, block) for term in terms]), factors

    def forward(self, form: Attention, tensors: Tensors) -> Tensors:
        peak = tensors[0].new_empty(tensors[0].shape[:-1], dtype=form.wide)
        result, total = peak.new_empty((*peak.shape, form.widths[1])), torch.empty_like(peak)
        for block, logits, factors in self._blocks(form, tensors):
            peak[block] = logits.amax(-1)
            weights = logits.sub_(finite(peak[block])[..., None]).exp_()
            total[block] = weights.sum(-1)  # Dropout comes after the softmax, so this counts the dropped ones too.
            result[block] = weights.mul_(factors) @ tensors[2][block[:-1]].to(form.wide)
        return result, peak, total

    def backward(self, form: Attention, tensors: Tensors, grad: Tensor, outputs: Tensors) -> Gradients:
        sums = {i: t.new_zeros(t.shape, dtype=form.wide) for i, t in enumerate(tensors) if form.needs_grad[i]}
        rows = form.row_terms(grad, outputs)
        q, k, v, grad = (tensor.to(form.wide) for tensor in (*tensors[:3], grad))
        for block, logits, factors in self._blocks(form, tensors):
            batch, (peak, share, mean) = block[:-1], (row[block][..., None] for row in rows)
            weights = logits.sub_(peak).exp_().mul_(share)
            slopes = (grad[block] @ v[batch].mT).mul_(factors).sub_(mean).mul_(weights)
            if 0 in sums:
                sums[0][block].add_(slopes @ k[batch], alpha=form.scale)
            if 1 in sums:
                sums[1][batch].add_(slopes.mT @ q[block], alpha=form.scale)
            if 2 in sums:
                sums[2][batch].add_(weights.mul_(factors).mT @ grad[block])
            if 3 in sums:
                (of_bias := pick(sums[3], block)).add_(slopes.sum_to_size(of_bias.shape))
        return [sums.get(i) for i in range(len(tensors))]
