"""Attention with biases and a mask, and its PyTorch path, which holds one block of the logits at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shard_utils._kernels.interface import Backend, Block, Gradients, Tensors, block_limit, blocks, pick, sampler
from shardtensor._communication.exchange import accumulation_dtype

#: Below this many columns, a CPU's BLAS is several times faster at the transposed product.
_THIN = 16


class Bias(NamedTuple):
    dtype: torch.dtype
    #: For each dim of the logits, whether the tensor has it. The others have length one.
    spans: tuple[bool, ...]


class Mask(NamedTuple):
    spans: tuple[bool, ...]
    #: The logit that replaces those where the mask equals ``hides``.
    fill: float
    hides: bool


class Attention(NamedTuple):
    """``softmax(mask(scale * q @ k.mT + biases)) @ v``, of the tensors ``q, k, v, *biases, mask``.

    The statistics are each row's largest logit and its sum of weights. Their log-sum-exp is ``peak + log(total)``,
    kept in two parts because beside a mask value such as -1e9 the second would be rounded away.
    """

    dtype: torch.dtype
    batch_dims: int
    #: Of the keys and of the values.
    widths: tuple[int, int]
    scale: float
    #: Biases are added in order and in this dtype: fully masked rows depend on a large one absorbing the logits.
    logit_dtype: torch.dtype
    biases: tuple[Bias, ...]
    mask: Mask | None
    needs_grad: tuple[bool, ...]
    #: Whether a row whose logits are all minus infinity gives zeros, and not NaN.
    is_safe: bool = False
    #: Whether other ranks hold other keys. Forward then gives statistics and a wide result not yet divided by the
    #: total, and backward takes them as merged over the ranks.
    is_partial: bool = False

    @property
    def kernel(self) -> str:
        return "attention"

    @property
    def wide(self) -> torch.dtype:
        return accumulation_dtype(self.dtype)

    def unscaled(self) -> Attention:
        return self._replace(scale=0.9 / math.sqrt(self.widths[0]))

    def examples(self, device: torch.device) -> list[list[Tensor]]:
        """An ordinary call, and then calls in which the mask, or else each bias, hides every key from a query."""
        # cuEquivariance keeps its kernels for over 200 queries.
        queries, keys = (19, 69) if device.type == "cpu" else (203, 233)
        batch, draw = [2] * self.batch_dims, sampler(device)
        shape = (*batch, queries, keys)

        def spanning(spans: Sequence[bool], dtype: torch.dtype) -> Tensor:
            return draw([n if has else 1 for n, has in zip(shape, spans, strict=True)][::-1], dtype).permute(
                *reversed(range(len(shape)))
            )

        sizes = ((queries, self.widths[0]), (keys, self.widths[0]), (keys, self.widths[1]))
        tensors = [draw((length, *batch, width), self.dtype).movedim(0, -2) for length, width in sizes]
        tensors += [spanning(bias.spans, bias.dtype) for bias in self.biases]
        if self.mask:
            tensors.append((spanning(self.mask.spans, torch.float32) > 0.5) == self.mask.hides)
        hiding: dict[int, float] = {place: masked_logit(bias.dtype) for place, bias in enumerate(self.biases, 3)}
        if self.mask:
            gives_nan = self.mask.fill == -math.inf and not self.is_safe
            hiding = {} if gives_nan else {len(tensors) - 1: self.mask.hides}
        calls = [tensors]
        for place, value in hiding.items():
            term = tensors[place].clone()
            term[(0,) * (term.ndim - 1)] = value
            calls.append([*tensors[:place], term, *tensors[place + 1 :]])
        return calls

    def empty_outputs(self, tensors: Tensors, with_statistics: bool = False) -> list[Tensor]:
        q, count = tensors[0], 2 if with_statistics or self.is_partial else 0
        result = q.new_empty((*q.shape[:-1], self.widths[1]), dtype=self.wide if self.is_partial else self.dtype)
        return [result, *(q.new_empty(q.shape[:-1], dtype=self.wide) for _ in range(count))]

    def logits(self, q: Tensor, k: Tensor, terms: Tensors, out: Tensor | None = None) -> Tensor:
        logits = torch.matmul(q.to(self.logit_dtype), k.to(self.logit_dtype).mT, out=out)
        if self.scale != 1:
            logits.mul_(self.scale)
        for bias in terms[: len(self.biases)]:
            logits.add_(bias)
        return self.hide(logits, terms, self.mask.fill) if self.mask else logits

    def hide(self, values: Tensor, terms: Tensors, fill: float) -> Tensor:
        return values.masked_fill_(terms[-1] if self.mask and self.mask.hides else ~terms[-1], fill)

    def definition(self, tensors: Tensors) -> Tensor:
        """All logits at once, differentiable any number of times."""
        q, k, v, *terms = tensors
        softmax = torch.ops.aten._safe_softmax if self.is_safe else torch.softmax
        return (softmax(self.logits(q, k, terms), -1) @ v.to(self.logit_dtype)).to(self.dtype)

    def row_terms(self, grad: Tensor, outputs: Tensors) -> list[Tensor]:
        """What backward needs of each row: its peak, the factor on its weights, and the mean gradient of those."""
        result, peak, total = outputs
        total = total.masked_fill(total == 0, 1) if self.is_safe else total
        return [finite(peak), total.reciprocal(), torch.linalg.vecdot(grad.to(self.wide), result.to(self.wide))]


def masked_logit(dtype: torch.dtype) -> float:
    """Finite in every dtype, so that a row with nothing to attend to gives no NaN."""
    return max(-1e9, torch.finfo(dtype).min / 2)


def finite(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == -math.inf, 0)


def _times(matrix: Tensor, columns: Tensor) -> Tensor:
    # With both operands transposed in memory, MKL takes ten times as long on Intel's CPUs.
    return (columns.mT.contiguous() @ matrix.mT).mT if columns.shape[-1] < _THIN else matrix @ columns


def _blocks(
    form: Attention, tensors: Tensors, needs_spare: bool = True
) -> Iterator[tuple[Block, Tensor, Tensor, Tensor, Tensors, Tensor, Tensor]]:
    """Each block, its queries, keys, values and terms, its logits, and spare wide memory of their shape."""
    q, k, v, *terms = tensors
    dtypes = (form.logit_dtype, form.wide) if needs_spare else (form.logit_dtype,)
    # Without spare memory, a block may be twice as large.
    limit = block_limit(max(tensor.numel() for tensor in tensors) * 2 // len(dtypes), q.device)
    # A term that many blocks read is worth one copy.
    terms = [t.contiguous() if t.stride(-1) != 1 and t.shape[:-1] != q.shape[:-1] else t for t in terms]
    # On a CPU, fresh memory for each block would cost more in page faults than the arithmetic does.
    size = min(max(limit, k.shape[-2]), math.prod(q.shape[:-1]) * k.shape[-2])
    memory = [q.new_empty(size, dtype=dtype) for dtype in dtypes]
    for block in blocks(q.shape[:-1], k.shape[-2], limit):
        queries, keys, parts = q[block], k[block[:-1]], [pick(term, block) for term in terms]
        shape = (*queries.shape[:-1], k.shape[-2])
        out, *spare = (each[: math.prod(shape)].view(shape) for each in memory)
        logits = form.logits(queries, keys, parts, out).to(form.wide)
        yield block, queries, keys, v[block[:-1]], parts, logits, spare[0] if spare else logits


def _softmax(form: Attention, logits: Tensor, out: Tensor) -> Tensor:
    if not form.is_safe:
        return torch.softmax(logits, -1, out=out)
    torch.sub(logits, finite(logits.amax(-1, keepdim=True)), out=out).exp_()
    return out.div_(out.sum(-1, keepdim=True).clamp_(min=1))


def _forward(form: Attention, tensors: Tensors) -> Tensors:
    result, *statistics = form.empty_outputs(tensors)
    if not statistics:
        # A CPU's softmax may overwrite its input.
        for block, _, _, v, _, logits, spare in _blocks(form, tensors, needs_spare=tensors[0].device.type != "cpu"):
            result[block] = _times(_softmax(form, logits, spare).to(form.logit_dtype), v.to(form.logit_dtype))
        return [result]
    # These stand if this rank has no keys.
    result, peak, total = result.zero_(), statistics[0].fill_(-math.inf), statistics[1].zero_()
    for block, _, _, v, _, logits, _ in _blocks(form, tensors, needs_spare=False):
        peak[block] = logits.amax(-1)
        weights = logits.sub_(finite(peak[block])[..., None]).exp_()
        result[block], total[block] = _times(weights, v.to(form.wide)), weights.sum(-1)
    return result, peak, total


def _backward(form: Attention, tensors: Tensors, grad: Tensor, outputs: Tensors) -> Gradients:
    wide = form.wide
    grads = [
        tensor.new_zeros(tensor.shape, dtype=wide) if is_needed else None
        for tensor, is_needed in zip(tensors, form.needs_grad, strict=True)
    ]
    of_q, of_k, of_v, *of_terms = grads
    rows = form.row_terms(grad, outputs) if outputs else []
    for block, q, k, v, terms, logits, spare in _blocks(form, tensors):
        seed = grad[block].to(wide)
        if rows:
            peak, factor, mean = (row[block][..., None] for row in rows)
            weights = logits.sub_(peak).exp_().mul_(factor)
            slopes = torch.matmul(seed, v.to(wide).mT, out=spare).sub_(mean).mul_(weights)
        else:
            weights = _softmax(form, logits, spare)
            slopes = torch.matmul(seed, v.to(wide).mT, out=logits).mul_(weights)
            slopes.addcmul_(weights, slopes.sum(-1, keepdim=True), value=-1)
        if form.mask:
            form.hide(slopes, terms, 0)
        if of_q is not None:
            of_q[block].add_(_times(slopes, k.to(wide)), alpha=form.scale)
        if of_k is not None:
            of_k[block[:-1]].add_(_times(slopes.mT, q.to(wide)), alpha=form.scale)
        if of_v is not None:
            of_v[block[:-1]].add_(_times(weights.mT, seed))
        for target in (pick(of_term, block) for of_term in of_terms if of_term is not None):
            target.add_(slopes.sum_to_size(target.shape))
    return grads


TORCH = Backend("torch", _forward, _backward)
