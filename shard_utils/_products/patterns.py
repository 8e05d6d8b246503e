"""Recognising the fusions that a kernel can run, and lining shards up with that kernel's dims."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shard_utils._kernels.attention import Attention, Bias, Mask
from shard_utils._kernels.custom_ops import for_shards
from shard_utils._kernels.interface import Backend, Tensors
from shard_utils._kernels.outer import OuterProjection
from shard_utils._kernels.selection import choose
from shard_utils._products.local_work import LocalWork
from shard_utils._products.recipes import Fusion, Masked, Scaled, aligned, unchanged
from shardtensor._communication.exchange import accumulation_dtype


def match_kernel(
    fusion: Fusion, tensors: Tensors, needs_grad: tuple[bool, ...], merges: bool, grid: Any
) -> LocalWork | None:
    """Every rank of the grid must call this, as the backend may have to be checked first."""
    dtype = tensors[-1].dtype
    dtypes = {dtype, accumulation_dtype(dtype)}
    if not tensors[0].dtype == tensors[1].dtype == dtype or any(s.dtype not in dtypes for s in fusion.recipe.steps):
        return None
    if any(tensor.device != tensors[0].device for tensor in tensors):
        return None
    if any(step.softmax for step in fusion.recipe.steps):
        return _match_attention(fusion, tensors, needs_grad, merges, grid)
    return _match_outer(fusion, tensors, needs_grad, grid)


def _spread(tensor: Tensor, labels: str, to: str) -> Tensor:
    return aligned(tensor, labels, to) if labels else tensor[(None,) * len(to)]


def _gathered(tensor: Tensor, labels: str, to: str) -> Tensor:
    """The inverse of ``_spread``."""
    kept = "".join(label for label in labels if label in to)
    return aligned(tensor[tuple(slice(None) if label in to else 0 for label in labels)], kept, to)


class _AttentionWork(NamedTuple):
    fusion: Fusion
    form: Attention
    backend: Backend
    #: For each of the kernel's tensors, its place among the fusion's and the labels of the kernel's dims.
    sources: list[tuple[int, str]]
    #: The labels of the kernel's result.
    out: str
    needs_grad: tuple[bool, ...]

    @property
    def merges(self) -> bool:
        return self.form.is_partial

    def _tensors(self, shards: Tensors) -> list[Tensor]:
        return [_spread(shards[place], self.fusion.terms[place], labels) for place, labels in self.sources]

    def _output_labels(self) -> list[tuple[str, str]]:
        """Each output's labels for the kernel and for the fusion."""
        return [(self.out, self.fusion.consumer.out), *[(self.out[:-1], self.fusion.separable)] * 2]

    def forward(self, shards: Tensors) -> Tensors:
        outputs = for_shards(self.backend, self.form, shards).forward(self.form, self._tensors(shards))
        return [aligned(output, *labels) for output, labels in zip(outputs, self._output_labels(), strict=False)]

    def backward(self, shards: Tensors, grad: Tensor, outputs: Tensors) -> dict[int, Tensor]:
        grad = aligned(grad, self.fusion.consumer.out, self.out)
        outputs = [aligned(each, *labels[::-1]) for each, labels in zip(outputs, self._output_labels(), strict=False)]
        grads = for_shards(self.backend, self.form, shards).backward(self.form, self._tensors(shards), grad, outputs)
        return {
            place: _gathered(term, labels, self.fusion.terms[place])
            for term, (place, labels) in zip(grads, self.sources, strict=True)
            if term is not None
        }


def _match_attention(
    fusion: Fusion, tensors: Tensors, needs_grad: tuple[bool, ...], merges: bool, grid: Any
) -> _AttentionWork | None:
    """Scales, then biases, then at most one mask, and the softmax, between products whose factors share a batch."""
    product, consumer, place = fusion.recipe.product, fusion.consumer, fusion.mergeable_step
    if place is None:
        return None
    key, keys_at = consumer.summed, int(consumer.summed in product.right)
    batch = "".join(label for label in consumer.out if label in product.batch)
    query, width = (
        "".join(label for label in labels if label not in batch + key + product.summed)
        for labels in (product.out, consumer.right)
    )
    sources = [
        (1 - keys_at, batch + query + product.summed),
        (keys_at, batch + key + product.summed),
        (len(tensors) - 1, batch + key + width),
    ]
    if query == width or any(len(label) != 1 for label in (query, width, product.summed)):
        return None
    if any(sorted(fusion.terms[source]) != sorted(labels) for source, labels in sources):
        return None

    logits, scale, biases, mask = batch + query + key, 1.0, list[Bias](), None
    dtype = fusion.recipe.widen_to or tensors[0].dtype
    for step in fusion.recipe.steps[:place]:
        has_terms, source = len(sources) > 3, len(sources) - 1
        if has_terms and step.dtype != dtype:
            if step.apply is unchanged and step.dtype.itemsize > dtype.itemsize:
                continue
            return None
        dtype, spans = step.dtype, tuple(label in "".join(step.operands) for label in logits)
        if isinstance(step.apply, Scaled) and not has_terms:
            scale *= step.apply.factor
        elif step.apply in (operator.add, torch.add) and not mask and tensors[source].is_floating_point():
            biases.append(Bias(tensors[source].dtype, spans))
        elif isinstance(step.apply, Masked) and not mask:
            mask = Mask(spans, step.apply.fill, step.apply.hides)
        elif step.apply is not unchanged:
            return None
        sources += [(source, logits)] * len(step.operands)
    widths = tensors[0].shape[product.left.index(product.summed)], tensors[-1].shape[consumer.right.index(width)]
    needed = tuple(needs_grad[source] for source, _ in sources)
    form = Attention(
        tensors[0].dtype, len(batch), widths, scale, dtype, tuple(biases), mask, needed, fusion.is_safe, merges
    )
    backend = choose(form, tensors[0].device, grid)
    return _AttentionWork(fusion, form, backend, sources, batch + query + width, needs_grad)


class _OuterWork(NamedTuple):
    fusion: Fusion
    form: OuterProjection
    backend: Backend
    batch: str
    #: The labels of the kernel's two factors, weight and result, without the batch.
    labels: tuple[str, str, str, str]
    needs_grad: tuple[bool, ...]
    merges: bool = False

    def _flat(self, tensor: Tensor, labels: str, to: str) -> Tensor:
        return _spread(tensor, labels, self.batch + to)[None].flatten(0, len(self.batch))

    def _unflat(self, tensor: Tensor, shards: Tensors, labels: str, to: str) -> Tensor:
        batch = [shards[0].shape[self.fusion.terms[0].index(label)] for label in self.batch]
        return _gathered(tensor.reshape((*batch, *tensor.shape[1:])), self.batch + labels, to)

    def _tensors(self, shards: Tensors) -> list[Tensor]:
        terms, pairs = self.fusion.terms, self.batch + self.labels[3][:2]
        a, b = (self._flat(shards[side], terms[side], self.labels[side]) for side in (0, 1))
        lengths = dict(zip(terms[0] + terms[1], shards[0].shape + shards[1].shape, strict=True))
        number = math.prod(1 / step.apply.factor for step in self.fusion.recipe.steps if isinstance(step.apply, Scaled))
        divisor = a.new_full([lengths[label] for label in pairs], number, dtype=accumulation_dtype(a.dtype))
        for shard, labels in zip(shards[2:-1], terms[2:-1], strict=True):
            divisor *= aligned(shard, labels, pairs)
        return [a, b, aligned(shards[-1], terms[-1], self.labels[2]), self._flat(divisor, pairs, self.labels[3][:2])]

    def forward(self, shards: Tensors) -> Tensors:
        (result,) = for_shards(self.backend, self.form, shards).forward(self.form, self._tensors(shards))
        return [self._unflat(result, shards, self.labels[3], self.fusion.consumer.out)]

    def backward(self, shards: Tensors, grad: Tensor, outputs: Tensors) -> dict[int, Tensor]:
        terms, grad = self.fusion.terms, self._flat(grad, self.fusion.consumer.out, self.labels[3])
        backend = for_shards(self.backend, self.form, shards)
        *of_factors, of_weight, _ = backend.backward(self.form, self._tensors(shards), grad, ())
        grads = {
            side: self._unflat(term, shards, self.labels[side], terms[side])
            for side, term in enumerate(of_factors)
            if term is not None
        }
        return grads if of_weight is None else grads | {len(terms) - 1: aligned(of_weight, self.labels[2], terms[-1])}


def _match_outer(fusion: Fusion, tensors: Tensors, needs_grad: tuple[bool, ...], grid: Any) -> _OuterWork | None:
    """Casts, scales and divisions by counts of pairs, before a projection of one dim of each factor."""
    product, weight = fusion.recipe.product, fusion.consumer.right
    i, c, j, d = (
        "".join(label for label in factor if label not in product.batch + product.summed and (label in weight) == is_in)
        for factor in product[:2]
        for is_in in (False, True)
    )
    e = "".join(label for label in weight if label not in c + d)
    if any(len(label) != 1 for label in (i, c, j, d, e)) or len(product.summed) > 1 or any(needs_grad[2:-1]):
        return None
    if e in product.out or set(fusion.consumer.summed) != set(c + d):
        return None
    for step in fusion.recipe.steps:
        divides_pairs = step.apply is operator.truediv and not set(step.operands[0]) & set(c + d)
        if not (divides_pairs or step.apply is unchanged or isinstance(step.apply, Scaled)):
            return None
    form = OuterProjection(tensors[0].dtype, (*needs_grad[:2], needs_grad[-1], False))
    depth = product.summed or "_"
    labels = (depth + i + c, depth + j + d, e + c + d, i + j + e)
    return _OuterWork(fusion, form, choose(form, tensors[0].device, grid), product.batch, labels, needs_grad)
