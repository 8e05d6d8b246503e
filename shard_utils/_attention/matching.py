"""Recognising attention that a model spells out as two products and a softmax, and handing it to the driver.

These are rewrites of the lazy graph, below autograd. Backward computes all gradients at the second product, and hands
each out when autograd asks for exactly that value. What does not match is computed as written, so hooks and other
uses of the weights stay right.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shard_utils._attention.driver import Job
from shard_utils._kernels.attention import Attention, Bias, Mask
from shard_utils._products import contraction, multiplication
from shard_utils._products.multiplication import Factors, multiply
from shard_utils._products.schedules import Product
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch import registry
from shardtensor._dispatch.call import Call
from shardtensor._layout.strides import dense_strides
from shardtensor._lazy import views
from shardtensor._lazy.nodes import Node
from shardtensor._tensor import lazy
from shardtensor._tensor.local import spec_of

aten = torch.ops.aten

_SOFTMAXES = (aten._softmax, aten._safe_softmax)
_SCALES = {aten.mul: 1, aten.mul_: 1, aten.div: -1, aten.div_: -1}
_ADDS, _MASKS = (aten.add, aten.add_), (aten.masked_fill, aten.masked_fill_)
#: The label of the dim that the queries and keys share. The others come from the second product.
_DEPTH = "#"


class Labelled(NamedTuple):
    """A node and a label for each of its dims. One of length one has none."""

    node: Node
    labels: tuple[str | None, ...]

    @staticmethod
    def of(tensor: Tensor, labels: Sequence[str], grid: Any) -> Labelled:
        named = tuple(label if length > 1 else None for label, length in zip(labels, tensor.shape, strict=True))
        return Labelled(lazy.node_of(tensor, spec_of(tensor, grid).summed), named).plain()

    @property
    def op(self) -> Any:
        call = self.node.call if self.node.is_open and self.node.is_deferred else None
        return call and getattr(call.op, "overloadpacket", call.op)

    @property
    def args(self) -> Any:
        return self.node.call.args  # type: ignore[union-attr]

    @property
    def named(self) -> set[str]:
        return set(filter(None, self.labels))

    def input(self, place: int) -> Labelled:
        source, dims = self.node.inputs[place], self.node.input_dims()
        is_aligned = dims is None or self.op in (*_SOFTMAXES, aten._softmax_backward_data)
        labels = self.labels if is_aligned else tuple(None if d is None else self.labels[d] for d in dims[place])  # type: ignore[index]
        return Labelled(source, labels)

    def plain(self, expands: bool = False) -> Labelled:
        """The same value before any move or permutation."""
        node = self.node
        if not node.is_open or not (node.call is lazy.MOVE or isinstance(node, views.Rearranged)):
            return self
        source = self.input(0)
        return source.plain(expands) if expands or source.named == self.named else self

    def uncast(self) -> Labelled:
        return self.input(0).plain().uncast() if self.op is aten._to_copy else self

    def renamed(self, names: dict[Any, Any]) -> Labelled:
        return Labelled(self.node, tuple(label and names.get(label, _DEPTH) for label in self.labels))

    def is_same(self, other: Labelled) -> bool:
        return (self.node.key, self.labels) == (other.node.key, other.labels)

    def as_(self, labels: Sequence[str | None]) -> Node:
        """The node with these dims. Those that it lacks have length one."""
        dims = tuple(self.labels.index(label) if label and label in self.labels else None for label in labels)
        spec = self.node.spec.with_dims((1, None) if dim is None else self.node.spec.dims[dim] for dim in dims)
        return views.rearranged(self.node, dims, spec)


@dataclass
class _Fused:
    """What forward leaves on the softmax's node for backward."""

    job: Job
    #: The softmax's labels, and the driver's tensors with theirs.
    labels: tuple[str | None, ...]
    operands: list[Labelled]
    terms: list[str]
    tensors: Sequence[Tensor]
    kept: Sequence[Tensor | None]
    #: From backward: the gradient of the weights, and the gradients that autograd has yet to ask for.
    slopes: Labelled | None = None
    grads: dict[int, Tensor] = field(default_factory=dict)

    def take(self, place: int, labels: Sequence[str | None], strides: Sequence[int] | None = None) -> Tensor | None:
        if (grad := self.grads.pop(place, None)) is None:
            return None
        return _tensor(grad, self.terms[place], labels, strides)


def _tensor(tensor: Any, own: str, labels: Sequence[str | None], order: Sequence[int] | None) -> Tensor:
    node = Labelled(lazy.node_of(tensor, tensor._shards.spec), tuple(own)).as_(labels)
    return lazy.settled(node, dense_strides(node.spec.shape, order))


def _weights_and_values(factors: Factors) -> tuple[int, Labelled, Labelled] | None:
    for side, weights in enumerate(factors.operands):
        if lazy.is_deferred(weights):
            grid = factors.specs[0].grid
            softmax = Labelled.of(weights, factors.product[side], grid).uncast()
            if softmax.op in _SOFTMAXES:
                return side, softmax, Labelled.of(factors.operands[1 - side], factors.product[1 - side], grid)
    return None


def _steps(value: Labelled) -> tuple[Labelled, list[tuple[Labelled, int]]]:
    """What a value starts from, and the scales, adds, masks and casts since, each with the place of its main input."""
    steps: list[tuple[Labelled, int]] = []
    while value.op in (*_SCALES, *_ADDS, *_MASKS, aten._to_copy) and not value.args[3:]:
        inputs = [value.input(place).plain() for place in range(len(value.node.inputs))]
        place = int(value.op is aten.add and len(inputs) == 2 and not inputs[0].op)
        if inputs[place].named != value.named or (value.op is not aten._to_copy and value.node.call.kwargs):  # type: ignore[union-attr]
            break
        steps.insert(0, (value, place))
        value = inputs[place]
    return value, steps


def _factor(step: Labelled) -> float | None:
    is_scale = step.op in _SCALES and isinstance(step.args[1], int | float) and step.args[1]
    return step.args[1] ** _SCALES[step.op] if is_scale else None


def _attention(factors: Factors) -> Tensor | None:
    """Scales, then biases, then at most one mask, and the softmax, between products whose factors share a batch."""
    if not (found := _weights_and_values(factors)):
        return None
    side, softmax, v = found
    product, steps = _steps(softmax.input(0).plain())
    if not isinstance(product.op, Product):
        return None
    key, dtype = softmax.labels[softmax.args[1]], v.node.dtype
    factor_labels = [
        tuple(
            None if n == 1 else dict(zip(product.op.out, product.labels, strict=True)).get(label, _DEPTH)
            for label, n in zip(labels, source.spec.shape, strict=True)
        )
        for labels, source in zip(product.op, product.node.inputs, strict=False)
    ]
    keys_at = int(key in factor_labels[1])
    q, k = (Labelled(product.node.inputs[at], factor_labels[at]).plain() for at in (1 - keys_at, keys_at))
    batch = "".join(label for label in factors.product.out if label in q.named & k.named)
    query, width = ("".join(each.named - {*batch, key, _DEPTH}) for each in (q, v))
    terms = [batch + query + _DEPTH, f"{batch}{key}{_DEPTH}", f"{batch}{key}{width}"]
    operands = [q, k, v]
    if len(query) != 1 or len(width) != 1 or key in factors.product.out or width in softmax.named:
        return None
    if any(sorted(filter(None, each.labels)) != sorted(term) for each, term in zip(operands, terms, strict=True)):
        return None
    if not set(batch + query + width) <= set(factors.product.out) or not q.node.dtype == k.node.dtype == dtype:
        return None

    logits, needs_grad = f"{batch}{query}{key}", product.node.call.requires_grad  # type: ignore[union-attr]
    needed = [needs_grad[1 - keys_at], needs_grad[keys_at], factors.needs_grad[1 - side]]
    form = Attention(dtype, len(batch), (0, 0), 1.0, dtype, (), None, (), softmax.op is aten._safe_softmax)
    for step, place in steps:
        has_terms, wider = len(operands) > 3, step.node.dtype.itemsize > form.logit_dtype.itemsize
        if step.node.dtype not in (dtype, accumulation_dtype(dtype)):
            return None
        if has_terms and step.node.dtype != form.logit_dtype:
            if step.op is aten._to_copy and wider:
                continue
            return None
        form = form._replace(logit_dtype=step.node.dtype)
        if step.op is aten._to_copy:
            continue
        if (factor := _factor(step)) and not has_terms:
            form = form._replace(scale=form.scale * factor)
            continue
        if step.op in _SCALES or form.mask or len(step.node.inputs) != 2:
            return None
        term = step.input(1 - place).plain(expands=True)
        spans = tuple(label in term.named for label in logits)
        if step.op in _MASKS:
            form = form._replace(mask=Mask(spans, step.args[2], hides=True))
        elif term.node.dtype.is_floating_point:
            form = form._replace(biases=(*form.biases, Bias(term.node.dtype, spans)))
        else:
            return None
        operands.append(term)
        terms.append(logits)
        needed.append(step.node.call.requires_grad[1 - place])  # type: ignore[union-attr]
    if any(cut and not label for each in operands for cut, label in zip(each.node.spec.cuts, each.labels, strict=True)):
        return None

    tensors = [lazy.borrowed(each.as_(term)) for each, term in zip(operands, terms, strict=True)]
    needed = [factors.needs_grad[side] and each if place != 2 else each for place, each in enumerate(needed)]
    job = Job.of(tensors, form._replace(widths=(tensors[0].shape[-1], tensors[2].shape[-1]), needs_grad=tuple(needed)))
    result, *kept = job.forward(torch.empty(0, device=v.node.device), *tensors)
    if any(needed) and not v.node.is_volatile:
        softmax.node.note = _Fused(job, softmax.labels, operands, terms, tensors, kept)
    return _tensor(result, batch + query + width, factors.product.out, factors.product.memory_order())


def _gradients(factors: Factors, grad: Tensor) -> contraction.Gradients | None:
    """Those of the weights and the values. The first stays lazy, and in the usual case nothing computes it."""
    if not (found := _weights_and_values(factors)):
        return None
    (side, softmax, v), product = found, factors.product
    fused: _Fused | None = softmax.node.note
    if not (fused and fused.labels == softmax.labels and v.is_same(fused.operands[2])):
        return None
    form, grid, rows = fused.job.tiling.form, factors.specs[0].grid, fused.terms[0][:-1] + fused.terms[2][-1]
    if form.needs_grad[2] != factors.needs_grad[1 - side] or (form.mask and _full_bias(fused)):
        return None
    if any(cut and n == 1 for n, cut in spec_of(grad, grid).dims):
        return None
    seed = lazy.borrowed(Labelled.of(grad, product.out, grid).as_(rows))
    found_grads = fused.job.backward(torch.empty(0, device=grad.device), seed, fused.tensors, fused.kept)
    fused.grads = {place: each for place, each in enumerate(found_grads) if each is not None}
    grads = {1 - side: fused.take(2, product[1 - side]), side: None}
    if factors.needs_grad[side]:
        back = Product(product.out, product[1 - side], product[side])
        grads[side] = slopes = multiply(Factors(back, grad, factors.operands[1 - side], factors.specs[side]))
        fused.slopes = Labelled.of(slopes, product[side], grid)
    return grads[0], grads[1]


def _full_bias(fused: _Fused) -> int | None:
    """The place of a bias that has all dims of the logits and needs a gradient, which is that of the logits."""
    form = fused.job.tiling.form
    return next(
        (place for place, bias in enumerate(form.biases, 3) if all(bias.spans) and form.needs_grad[place]), None
    )


def _fused_behind(slopes: Labelled, weights: Labelled) -> tuple[_Fused, dict[Any, Any]] | None:
    """If these are the weights of fused attention and the gradient that it gave them: it, and its names for labels."""
    fused: _Fused | None = weights.node.note
    if not (fused and fused.slopes):
        return None
    names = dict(zip(weights.labels, fused.labels, strict=True))
    return (fused, names) if slopes.uncast().renamed(names).is_same(fused.slopes) else None


def _logit_gradient(tensor: Tensor, labels: Sequence[str]) -> tuple[_Fused, dict[Any, Any], float] | None:
    """If a tensor is a multiple of the gradient of fused attention's logits: as ``_fused_behind``, and the factor."""
    if not lazy.is_deferred(tensor):
        return None
    start, steps = _steps(Labelled.of(tensor, labels, tensor.spec.grid))  # type: ignore[attr-defined]
    if start.op is not aten._softmax_backward_data:
        return None
    if not (found := _fused_behind(start.input(0).plain(), start.input(1).plain())):
        return None
    (fused, names), scale, masks = found, 1.0, []
    for step, _ in steps:
        if step.op in _MASKS and step.args[2] == 0 and len(step.node.inputs) == 2:
            masks.append(step.input(1).plain(expands=True).renamed(names))
        elif factor := _factor(step):
            scale *= factor
        elif step.op is not aten._to_copy:
            return None
    expected = fused.operands[-1:] if fused.job.tiling.form.mask else []
    is_masked_alike = len(masks) == len(expected) and all(map(Labelled.is_same, masks, expected))
    return (fused, names, scale) if is_masked_alike else None


def _factor_gradient(factors: Factors) -> Tensor | None:
    """The gradient of the queries or of the keys."""
    product = factors.product
    if not (found := _logit_gradient(factors.left, product.left)):
        return None
    fused, names, scale = found
    other = Labelled.of(factors.right, product.right, factors.specs[0].grid).renamed(names)
    lengths = dict(zip(product.left + product.right, factors.left.shape + factors.right.shape, strict=True))
    labels = [names.get(label, _DEPTH) if lengths[label] > 1 else None for label in product.out]
    for place in (0, 1) if math.isclose(scale, fused.job.tiling.form.scale) else ():
        if other.is_same(fused.operands[1 - place]) and set(filter(None, labels)) == set(fused.terms[place]):
            return fused.take(place, labels, product.memory_order())
    return None


def _bias_gradient(call: Call) -> Tensor | None:
    x, summed, keeps = call.args[0], call.args[1], any(call.args[2:])
    labels = "abcdefghijklmnopqrstuvwxyz"[: x.ndim]
    if call.kwargs or not summed or not (found := _logit_gradient(x, labels)) or found[2] != 1:
        return None
    (fused, names, _), summed = found, {dim % x.ndim for dim in summed}
    kept = [
        None if dim in summed else names.get(label) for dim, label in enumerate(labels) if keeps or dim not in summed
    ]
    for place in sorted(fused.grads.keys() - {0, 1}):
        if fused.operands[place].named == set(filter(None, kept)):
            return fused.take(place, kept).to(x.dtype)  # type: ignore[union-attr]
    return None


def _softmax_gradient(call: Call) -> Tensor | None:
    """A bias as large as the logits has their gradient."""
    if not all(map(lazy.is_deferred, call.tensors)):
        return None
    labels = "abcdefghijklmnopqrstuvwxyz"[: call.tensors[0].ndim]
    found = _fused_behind(*(Labelled.of(tensor, labels, call.grid) for tensor in call.tensors))
    if not found or not (place := _full_bias(found[0])) or place not in found[0].grads:
        return None
    found[0].grads = {place: found[0].grads[place]}
    return found[0].take(place, list(map(found[1].get, labels))).to(call.args[3])  # type: ignore[union-attr]


multiplication.rewrites[:0] = [_attention, _factor_gradient]
contraction.gradient_rewrites.append(_gradients)
registry.rewrites[aten.sum.dim_IntList] = _bias_gradient
registry.rewrites[aten._softmax_backward_data.default] = _softmax_gradient
