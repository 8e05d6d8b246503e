"""A rank's part of a fused product, and the way to do it that fits every recipe: block by block, as written."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shard_utils._kernels.attention import finite
from shard_utils._kernels.interface import Tensors, block_limit
from shard_utils._kernels.selection import note_call
from shard_utils._products.recipes import Fusion, aligned, multiply
from shardtensor._communication.exchange import accumulation_dtype

Block = dict[str, slice]


class LocalWork(Protocol):
    """Shards are labelled as the fusion's terms, the result as its consumer's, and statistics as ``separable``."""

    @property
    def needs_grad(self) -> tuple[bool, ...]: ...

    @property
    def merges(self) -> bool:
        """Whether other ranks hold other keys of a softmax."""

    def forward(self, shards: Tensors) -> Tensors:
        """The result and any statistics. To merge: the weighted sum, and the peak and total of each row."""

    def backward(self, shards: Tensors, grad: Tensor, outputs: Tensors) -> dict[int, Tensor]:
        """This rank's terms of the gradients, by place. ``outputs`` are forward's, merged, if it gave statistics."""


def _pick(tensor: Tensor, labels: str, block: Block) -> Tensor:
    return tensor[tuple(block.get(label, slice(None)) for label in labels)]


class RecipeBlocks(NamedTuple):
    """Backward computes each block again."""

    fusion: Fusion
    #: The most elements that a rank should hold of any one tensor.
    budget: int
    needs_grad: tuple[bool, ...]
    merges: bool

    def _lengths(self, shards: Tensors) -> dict[str, int]:
        return {
            label: length
            for labels, shard in zip(self.fusion.terms, shards, strict=True)
            for label, length in zip(labels, shard.shape, strict=True)
        }

    def _blocks(self, shards: Tensors) -> Iterator[tuple[Block, list[Tensor]]]:
        fusion, product, lengths = self.fusion, self.fusion.recipe.product, self._lengths(shards)
        limit = block_limit(self.budget, shards[0].device)
        pending = [{label: slice(0, lengths[label]) for label in product.out}]
        while pending:
            block = pending.pop()
            sizes = {label: part.stop - part.start for label, part in block.items()}
            splittable = [label for label in fusion.separable if sizes[label] > 1]
            if math.prod(sizes.values()) > limit and splittable:
                # Batch dims go first: halving them keeps the matrices large.
                label = max(splittable, key=lambda label: (label in product.batch, sizes[label]))
                start, stop = block[label].start, block[label].stop
                middle = (start + stop) // 2
                pending += [block | {label: slice(middle, stop)}, block | {label: slice(start, middle)}]
            elif all(sizes.values()):
                yield block, [_pick(*each, block) for each in zip(shards, fusion.terms, strict=True)]

    def _logits(self, parts: Sequence[Tensor]) -> Tensor:
        return self.fusion.recipe.run(parts[:-1], self.fusion.mergeable_step).to(accumulation_dtype(parts[-1].dtype))

    def _weighted(self, logits: Tensor, peak: Tensor, values: Tensor) -> list[Tensor]:
        """The weighted sum of the values, and the sum of the weights."""
        consumer = self.fusion.consumer
        weights = (logits - aligned(peak, self.fusion.separable, consumer.left)).exp_()
        return [
            multiply(consumer, weights, values.to(weights.dtype)),
            weights.sum(consumer.left.index(consumer.summed)),
        ]

    def forward(self, shards: Tensors) -> Tensors:
        note_call("recipe", "torch")
        consumer, rows, lengths = self.fusion.consumer, self.fusion.separable, self._lengths(shards)
        dtype = accumulation_dtype(shards[-1].dtype) if self.merges else shards[-1].dtype
        result = shards[-1].new_zeros([lengths[label] for label in consumer.out], dtype=dtype)
        if not self.merges:
            for block, parts in self._blocks(shards):
                _pick(result, consumer.out, block).copy_(self.fusion.run(parts))
            return [result]
        peak = result.new_full([lengths[label] for label in rows], -math.inf)
        total = torch.zeros_like(peak)
        for block, parts in self._blocks(shards):
            logits = self._logits(parts)
            ours = _pick(peak, rows, block).copy_(logits.amax(consumer.left.index(consumer.summed)))
            weighted, weights = self._weighted(logits, finite(ours), parts[-1])
            _pick(result, consumer.out, block).copy_(weighted)
            _pick(total, rows, block).copy_(weights)
        return result, peak, total

    def backward(self, shards: Tensors, grad: Tensor, outputs: Tensors) -> dict[int, Tensor]:
        fusion, out, rows = self.fusion, self.fusion.consumer.out, self.fusion.separable
        needed = [i for i, is_needed in enumerate(self.needs_grad) if is_needed]
        sums = {i: torch.zeros_like(shards[i], dtype=accumulation_dtype(shards[i].dtype)) for i in needed}
        if self.merges:
            result, peak, total = outputs
            grad = grad / aligned(total, rows, out)
            grad_of_total = -torch.einsum(f"{out},{out}->{rows}", grad, result)
        for block, parts in self._blocks(shards):
            with torch.enable_grad():
                inputs = [parts[i].requires_grad_() for i in needed]
                seeds = [_pick(grad, out, block)]
                if self.merges:
                    ends = self._weighted(self._logits(parts), _pick(peak, rows, block), parts[-1])
                    seeds.append(_pick(grad_of_total, rows, block))
                else:
                    ends = [fusion.run(parts)]
            ends = [end for end in ends if end.requires_grad]
            for i, term in zip(needed, torch.autograd.grad(ends, inputs, seeds[: len(ends)]), strict=True):
                _pick(sums[i], fusion.terms[i], block).add_(term)
        return sums
