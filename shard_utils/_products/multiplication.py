"""Products of two tensors below autograd: as a lazy node where each rank can work alone, and else in stages."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shard_utils._products.schedules import Cuts, Product, Schedule, schedule, term_spec
from shard_utils._products.stages import Order, Result, Source, Wait, finish, overlapped, regions
from shardtensor._base.context import defers_sums
from shardtensor._base.errors import format_bytes
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, traffic
from shardtensor._dispatch import pieces
from shardtensor._dispatch.layouts import Operand, spec_for
from shardtensor._layout.block import domain_for
from shardtensor._layout.spec import ShardTensorSpec as Spec
from shardtensor._layout.strides import dense_strides
from shardtensor._lazy import policy
from shardtensor._lazy.evaluation import prepare
from shardtensor._lazy.nodes import Dims, Node, Op, Recorded, Term
from shardtensor._tensor import lazy
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.local import assemble, fetch, grid_of, spec_of

#: A product is deferred if it has this many times the elements of its larger factor.
_GROWTH = 2
#: An operand is small beside one that has this many times its elements.
_LARGER = 4
_WARN_FROM_BYTES = 2**20


class Factors(NamedTuple):
    """A product that is asked for."""

    product: Product
    left: Tensor
    right: Tensor
    #: The layout for the result, if the caller has one in mind.
    like: Spec | None = None
    needs_grad: tuple[bool, ...] = (False, False)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right

    @property
    def specs(self) -> list[Spec]:
        grid = self.like.grid if self.like else grid_of("einsum", self.operands)
        return [spec_of(tensor, grid).summed for tensor in self.operands]

    def plan(self) -> Schedule:
        left, right = self.specs
        return schedule(self.product, left, right, self.like)


#: Functions that may know a better way to a product from the graphs of its factors, and else give None.
rewrites: list[Callable[[Factors], Tensor | None]] = []


def multiply(factors: Factors) -> Tensor:
    """The product, with the strides that torch gives it."""
    if policy.is_enabled():
        for rewrite in rewrites:
            if (result := rewrite(factors)) is not None:
                return result
        if (result := _deferred(factors)) is not None:
            return result
    return multiply_now(factors, factors.product.memory_order())


def multiply_now(factors: Factors, order: Order) -> Tensor:
    plan, specs = factors.plan(), factors.specs
    _store_if_reused(factors, specs)
    if is_local(factors, plan):
        return _locally(factors, plan, order)
    terms = list(zip(factors.operands, factors.product, strict=False))
    return in_stages(plan, terms, [Wanted(0, 1, factors.product.out, plan.target, order)])[0]


def _store_if_reused(factors: Factors, specs: Sequence[Spec]) -> None:
    """A loop multiplies each of its blocks by the same other factor, which should be computed only once."""
    for tensor, own, other in zip(factors.operands, specs, specs[::-1], strict=True):
        is_whole = other.window and not own.window and math.prod(own.shape) > math.prod(other.shape)
        if is_whole and lazy.is_lazy(tensor):
            fetch(tensor, spec_of(tensor, own.grid))


def is_local(factors: Factors, plan: Schedule) -> bool:
    """Whether only a small operand has to move, and a block of the result needs only a block of any lazy one."""
    specs, working = factors.specs, (plan.left, plan.right)
    largest = max(spec.largest_shard for spec in specs)
    if any(
        traffic(old, new) and _LARGER * new.largest_shard > largest for old, new in zip(specs, working, strict=True)
    ):
        return False
    is_square = all(_LARGER * spec.largest_shard > largest for spec in (*working, plan.out))
    is_too_large = plan.out.largest_shard > 1.5 * max(largest, plan.target.largest_shard)
    return plan.stages == 1 or not (is_too_large or (is_square and any(map(lazy.is_lazy, factors.operands))))


def _divided(product: Product, function: Callable[..., Tensor]) -> pieces.Divided:
    *inputs, output = terms = [tuple(labels) for labels in product]
    return pieces.Divided(function, inputs, [output], [pieces.Limit(labels, pieces.MOST_ELEMENTS) for labels in terms])


def local_product(product: Product, is_term: bool, left: Tensor, right: Tensor) -> Tensor:
    """A term of a longer sum is wide, so that it neither overflows nor rounds before the terms are added."""
    lengths = dict(zip(product.left + product.right, left.shape + right.shape, strict=True))
    if max(left.numel(), right.numel(), math.prod(lengths[label] for label in product.out)) > pieces.MOST_ELEMENTS:
        return _divided(product, functools.partial(local_product, product, is_term))(left, right)
    wide = accumulation_dtype(left.dtype)
    if not is_term or wide == left.dtype:
        return torch.einsum("{},{}->{}".format(*product), left, right)
    natural = product.natural().out
    rows, columns = ("".join(label for label in natural if label not in other) for other in product[1::-1])

    def matrices(tensor: Tensor, labels: str, *groups: str) -> Tensor:
        shape = [math.prod(lengths[label] for label in group) for group in groups]
        return tensor.permute([labels.index(label) for label in "".join(groups)]).reshape(shape)

    left = matrices(left, product.left, product.batch, rows, product.summed)
    right = matrices(right, product.right, product.batch, product.summed, columns)
    # Only CUDA has a kernel that multiplies half types into a wide result.
    result = torch.bmm(left, right, wide) if left.is_cuda else torch.bmm(left.to(wide), right.to(wide))
    return result.view([lengths[label] for label in natural]).permute([natural.index(label) for label in product.out])


def _dims(product: Product, visited: str) -> list[Dims]:
    return [tuple(visited.index(label) if label in visited else None for label in labels) for labels in product[:2]]


def _node(factors: Factors, inputs: Sequence[Node], spec: Spec) -> Op:
    product = factors.product
    call = Recorded(product, requires_grad=factors.needs_grad)
    function: Callable[..., Tensor] = functools.partial(torch.einsum, "{},{}->{}".format(*product))
    if max(each.largest_shard for each in (spec, *(node.spec for node in inputs))) > pieces.MOST_ELEMENTS:
        function = _divided(product, function)
    return Op(function, inputs, _dims(product, product.out), spec, factors.left.dtype, call, is_fusable=True)


def _deferred(factors: Factors) -> Tensor | None:
    """A product that is much larger than its factors. Those move only if no rewrite finds a better place for them."""
    product, specs = factors.product, factors.specs
    lengths = dict(zip(product.left + product.right, factors.left.shape + factors.right.shape, strict=True))
    count = math.prod(lengths[label] for label in product.out)
    if count < _GROWTH * max(tensor.numel() for tensor in factors.operands) or not factors.left.is_floating_point():
        return None
    target = factors.plan().target
    cuts = Operand(target, tuple(product.out)).cuts
    working = [
        spec_for(spec.grid, spec.shape, tuple(labels), cuts) for spec, labels in zip(specs, product, strict=False)
    ]
    if (not product.batch and not target.cut_axes) or any(s.largest_shard > target.largest_shard for s in working):
        return None
    inputs = [lazy.node_of(*each, defers_move=True) for each in zip(factors.operands, working, strict=True)]
    node = _node(factors, inputs, target)
    node.is_deferred, node.warning = True, _warning(product, lengths, node)
    return lazy.settled(node, dense_strides(target.shape, product.memory_order()))


def _warning(product: Product, lengths: dict[str, int], node: Node) -> str | None:
    """Pair-sized values are normal. Cubic ones are not, nor are pairs with the channels of both factors."""
    domain = domain_for([node.spec]).dims(node.spec.shape)
    channels = {label for dim, label in enumerate(product.out) if dim not in domain and lengths[label] > 1}
    channels -= set(product.batch)
    is_outer = len(domain) > 1 and channels & set(product.left) and channels & set(product.right)
    if not (len(domain) > 2 or is_outer) or math.prod(node.spec.shape) * node.dtype.itemsize < _WARN_FROM_BYTES:
        return None
    return (
        f"A product of shape {node.spec.shape} is computed in full, {format_bytes(node.size)} on each rank, because "
        "this line needs all of it at once. Ops that treat each position on its own do not, nor do sums and products."
    )


def _locally(factors: Factors, plan: Schedule, order: Order) -> Tensor:
    product, dtype, working = factors.product, factors.left.dtype, (plan.left, plan.right)
    inputs = [lazy.node_of(*each, defers_move=True) for each in zip(factors.operands, working, strict=True)]
    for node in inputs:
        if node.call is lazy.MOVE:
            prepare(node)
    policy.before_use(inputs, is_additive=False)
    if plan.out.partial:
        result = summed_product(product, inputs, plan.cuts, plan.out, order, plan.target)
    else:
        result = lazy.settled(_node(factors, inputs, plan.out), dense_strides(plan.out.shape, order))
        if all(_LARGER * spec.largest_shard > max(each.largest_shard for each in working) for spec in working):
            result._shards.read()  # A block of it would read most of both operands.
    # In a loop, the turns' gradients add up where they are computed and travel once.
    spec = spec_of(result, plan.out.grid)
    if spec.cuts == plan.target.cuts or (defers_sums() and any(spec.window for spec in working)):
        return result
    return assemble(move(fetch(result, spec), spec, plan.target, tuple(order)).to(dtype), plan.target, order)


def summed_product(
    product: Product,
    inputs: Sequence[Node],
    cuts: Cuts,
    spec: Spec,
    order: Order | None = None,
    target: Spec | None = None,
) -> Tensor:
    """A product that sums over dims that are cut. Its blocks may be ranges of those too."""
    visited, dtype = product.out + product.summed, inputs[0].dtype
    lengths = dict(zip(product.left + product.right, inputs[0].spec.shape + inputs[1].spec.shape, strict=True))
    space = spec_for(spec.grid, [lengths[label] for label in visited], tuple(visited), cuts)
    term = Term(functools.partial(local_product, product, True), inputs, _dims(product, visited), space, dtype)
    return lazy.summed(term, tuple(range(len(product.out))), spec, dtype, order, target)


class Wanted(NamedTuple):
    """The product of two of several tensors, by their places."""

    first: int
    second: int
    labels: str
    spec: Spec
    order: Order


def both_gradients(factors: Factors, grad: Tensor, layouts: Sequence[tuple[Spec, Order]]) -> Sequence[Tensor]:
    """The gradients of the two factors. They follow forward's schedule, so the result's gradient travels once."""
    product = factors.product
    wanted = [Wanted(2, 1 - side, product[side], *layout) for side, layout in enumerate(layouts)]
    return in_stages(factors.plan(), list(zip((*factors.operands, grad), product, strict=True)), wanted)


def in_stages(plan: Schedule, terms: Sequence[tuple[Tensor, str]], wanted: Sequence[Wanted]) -> Sequence[Tensor]:
    """Products under one schedule. A tensor that several of them use travels once."""
    run = functools.partial(_run_stages, plan, [labels for _, labels in terms], wanted)
    return as_one_op(run, *(tensor for tensor, _ in terms))


def _run_stages(plan: Schedule, terms: Sequence[str], wanted: Sequence[Wanted], *tensors: Tensor) -> list[Tensor]:
    grid, label = plan.target.grid, plan.label
    products = [Product(terms[each.first], terms[each.second], each.labels) for each in wanted]
    orders = {place: products[i].order(terms[place]) for i, each in enumerate(wanted) for place in each[:2]}
    results = [
        Result(w.spec, w.order, tensors[0].dtype, p.memory_order()) for w, p in zip(wanted, products, strict=True)
    ]
    stages = [plan.cuts]
    if plan.stages > 1:
        length = next(t.shape[labels.index(label)] for t, labels in zip(tensors, terms, strict=True) if label in labels)
        outside = Operand(wanted[0].spec, tuple(wanted[0].labels)).cuts.get(label)
        stages = [plan.cuts | {label: cut} for cut in regions(outside, plan.cuts.get(label), length, plan.stages)]

    fixed = [place for place, labels in enumerate(terms) if plan.stages > 1 and label not in labels]
    staged = [place for place in range(len(terms)) if place not in fixed]

    def start(source: Source, places: list[int], cuts: Cuts) -> list[Wait]:
        specs = [spec_for(grid, tensors[place].shape, tuple(terms[place]), cuts) for place in places]
        return source.start(specs, [orders[place] for place in places])

    kept = dict(zip(fixed, finish(start(Source([tensors[i] for i in fixed], grid), fixed, plan.cuts)), strict=True))
    source = Source([tensors[place] for place in staged], grid)
    with policy.holding_residuals(source.nodes if plan.stages > 1 else ()):
        for cuts, arrived in overlapped(stages, functools.partial(start, source, staged), grid):
            shards = kept | {place: arrived.pop(0) for place in staged}
            for each, product, result in zip(wanted, products, results, strict=True):
                result.land()
                spec = term_spec(each.spec, each.labels, cuts)
                is_shared = any(grid.shape[axis] > 1 for axis in spec.partial)
                is_term = is_shared or (plan.stages > 1 and label not in each.labels)
                result.add(local_product(product, is_term, shards[each.first], shards[each.second]), spec)
            del shards
    return [result.finish() for result in results]
