"""Loops that multiply one block of rows at a time.

Run as written, each turn would keep few ranks busy and send the other factor again. So a turn waits, and turns that
are concatenated, or in backward added up, become one product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from shard_utils._products.multiplication import Factors, both_gradients, multiply_now, rewrites
from shard_utils._products.schedules import Product, schedule
from shardtensor._layout.spec import ShardTensorSpec as Spec
from shardtensor._layout.strides import dense_strides
from shardtensor._lazy import views
from shardtensor._lazy.nodes import Collective, Node, Recorded
from shardtensor._tensor import lazy
from shardtensor._tensor.local import fetch, spec_of
from shardtensor._tensor.tensor import ShardTensor


class Turns(Collective):
    """The product of two whole factors over a range of one label."""

    def __init__(self, product: Product, wholes: Sequence[Node], label: str, start: int, stop: int, spec: Spec) -> None:
        super().__init__(wholes, spec, wholes[0].dtype, Recorded((product, label, *(whole.key for whole in wholes))))
        self.product, self.label, self.start, self.stop = product, label, start, stop

    def _factors(self) -> list[Tensor]:
        return [
            lazy.borrowed(
                views.span(whole, term.index(self.label), self.start, self.stop) if self.label in term else whole
            )
            for whole, term in zip(self.inputs, self.product, strict=False)
        ]

    def compute(self) -> Tensor:
        left, right = self._factors()
        order = self.order or self.product.memory_order()
        return fetch(multiply_now(Factors(self.product, left, right, self.spec), order), self.spec)

    def compute_with(self, other: Collective) -> Sequence[Tensor] | None:
        """The gradients of a loop's two factors share the gradient of its result."""
        if not isinstance(other, Turns) or other.product != Product(self.product.left, *self.product[:0:-1]):
            return None
        shared = [(each.inputs[0].key, each.label, each.start, each.stop) for each in (self, other)]
        if shared[0] != shared[1] or self.spec.shape != other._factors()[1].shape:
            return None
        (grad, right), (_, left) = self._factors(), other._factors()
        forward = Factors(Product(*self.product[::-1]), left, right, spec_of(grad, self.spec.grid))
        grads = both_gradients(
            forward, grad, [(each.spec, each.order or range(len(each.shape))) for each in (self, other)]
        )
        return [fetch(tensor, each.spec) for tensor, each in zip(grads, (self, other), strict=True)]

    def _over(self, start: int, stop: int, spec: Spec) -> Turns:
        return Turns(self.product, self.inputs, self.label, start, stop, spec)

    def moved(self, spec: Spec) -> Node | None:
        return None if spec.partial else self._over(self.start, self.stop, spec)

    def followed_by(self, other: Node, dim: int, spec: Spec) -> Node | None:
        if isinstance(other, Turns) and other.call == self.call and other.start == self.stop:
            return self._over(self.start, other.stop, spec) if self.product.out[dim] == self.label else None
        return None

    def plus(self, other: Node) -> Node | None:
        if isinstance(other, Turns) and other.call == self.call and self.label not in self.product.out:
            first, second = sorted((self, other), key=lambda turns: turns.start)
            return self._over(first.start, second.stop, self.spec) if first.stop == second.start else None
        return None


def _slice_of(tensor: ShardTensor, labels: str) -> tuple[str, int, Node] | None:
    """If the tensor is a slice of another: the label of that dim, where it starts, and the other in the same order."""
    node = tensor._shards.node()
    dims = node.dims if isinstance(node, views.Rearranged) and node.is_open else tuple(range(tensor.ndim))
    inner = node.inputs[0] if isinstance(node, views.Rearranged) and node.is_open else node
    if not (isinstance(inner, views.Sliced) and inner.is_open and inner.dim in dims):
        return None
    whole = inner.inputs[0]
    spec = whole.spec.with_dims(
        own if dim is None else whole.spec.dims[dim] for dim, own in zip(dims, node.spec.dims, strict=True)
    )
    return labels[dims.index(inner.dim)], inner.start, views.rearranged(whole, dims, spec)


def _turn(factors: Factors) -> Tensor | None:
    product, operands = factors.product, factors.operands
    if not all(isinstance(t, ShardTensor) and t._shards.is_followed and t._shards.spec.cut_axes for t in operands):
        return None
    if any(t._shards.spec.partial for t in operands):  # type: ignore[attr-defined]
        return None
    slices = [_slice_of(*each) for each in zip(operands, product, strict=False)]  # type: ignore[arg-type]
    found = next((each for each in slices if each and each[0] not in product.batch), None)
    if found is None:
        return None
    (label, start, _), wholes = found, []
    for tensor, labels, sliced in zip(operands, product, slices, strict=False):
        if label in labels and (sliced is None or sliced[:2] != (label, start)):
            return None
        wholes.append(sliced[2] if sliced and label in labels else tensor._shards.node())  # type: ignore[attr-defined]
    lengths = dict(zip(product.left + product.right, wholes[0].spec.shape + wholes[1].spec.shape, strict=True))
    smaller, larger = sorted(math.prod(whole.spec.shape) for whole in wholes)
    if math.prod(lengths[each] for each in product.out) > larger or 4 * smaller < larger:
        return None
    stop = start + dict(zip(product.left + product.right, factors.left.shape + factors.right.shape, strict=True))[label]
    spec = factors.like or schedule(product, wholes[0].spec, wholes[1].spec, None).target
    if not factors.like and label in product.out:
        spec = spec.sliced(product.out.index(label), start, stop)
    return lazy.tensor_of(
        Turns(product, wholes, label, start, stop, spec), dense_strides(spec.shape, product.memory_order())
    )


rewrites.append(_turn)
