"""Choosing how to compute a product of two tensors: which label each mesh axis cuts while the ranks multiply.

Cutting the channels of a triangle product gives the all-to-all schedule, cutting its rows and
columns gives SUMMA, and cutting the summed dim gives a sum over ranks. The cheapest in bytes sent and held wins.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shard_utils._products.stages import stages_for
from shardtensor._base.context import defers_sums
from shardtensor._communication.movement import traffic
from shardtensor._dispatch.layouts import Operand, choose_cuts, spec_for
from shardtensor._layout.block import domain_for
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec

Cuts = dict[str, Cut]

#: Roughly how many multiplications cost as much as receiving one element. It keeps all ranks busy.
OPERATIONS_PER_ELEMENT = 4096
#: No working set is streamed to get it below this many elements.
SMALLEST_BUDGET = 2**14

#: In a large product, what holding an element costs beside receiving one. Memory is what bounds the input.
_COST_OF_HOLDING = 0.6
#: Every stage computes its operands' common steps again, so it takes at least this many channels, unless it would
#: then have more than this many elements.
THINNEST, _LARGE_STAGE = 16, 2**22

_forced: list[str] = []


@contextmanager
def contraction_schedule(name: str) -> Iterator[None]:
    """Force a schedule on the products in a block, where it applies. Every rank must ask for the same.

    ``"channels"`` cuts only dims that both operands and the result share, and ``"summa"`` keeps the
    result's own cuts and streams panels of the operands.
    """
    if name not in ("channels", "summa"):
        raise ValueError(f'The schedule must be "channels" or "summa", not {name!r}.')
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


class Product(NamedTuple):
    """An einsum of two operands. No label repeats in a term, and each is in at least two terms."""

    left: str
    right: str
    out: str

    @property
    def batch(self) -> str:
        return "".join(label for label in self.out if label in self.left and label in self.right)

    @property
    def summed(self) -> str:
        return "".join(label for label in self.left if label not in self.out)

    def natural(self) -> Product:
        """With the result's dims in the order in which a batched matrix product leaves them."""
        rest = [label for label in self.out if label not in self.batch]
        return self._replace(out=self.batch + "".join(sorted(rest, key=lambda label: label not in self.left)))

    def order(self, labels: str) -> list[int]:
        """The memory order in which an operand needs no copy to enter a batched matrix product."""
        # Matrix products take either operand transposed, so the summed dims may stay outside the others.
        inner = [label for label in labels if label not in self.batch]
        free = self.natural().out[len(self.batch) :]
        ranking = self.batch + (self.summed + free if inner and inner[0] in self.summed else free + self.summed)
        return sorted(range(len(labels)), key=lambda dim: ranking.index(labels[dim]))

    def memory_order(self) -> list[int]:
        """That of the result, which is torch's own."""
        return [self.out.index(label) for label in self.natural().out]


class Schedule(NamedTuple):
    #: How the labels are cut while the ranks multiply, and the layouts of the operands and the result that follow.
    cuts: Cuts
    left: ShardTensorSpec
    right: ShardTensorSpec
    out: ShardTensorSpec
    #: The layout in which the result is returned.
    target: ShardTensorSpec
    #: The label to go through in stages, and how many there are.
    label: str = ""
    stages: int = 1


def term_spec(spec: ShardTensorSpec, labels: str, cuts: Cuts) -> ShardTensorSpec:
    """The layout of a product's result, of which each rank has a term if labels that it lacks are cut."""
    summed = (axis for label, cut in cuts.items() if label not in labels for axis in cut.axes)
    return spec_for(spec.grid, spec.shape, tuple(labels), cuts).with_partial(summed)


def schedule(product: Product, left: ShardTensorSpec, right: ShardTensorSpec, like: ShardTensorSpec | None) -> Schedule:
    forced = _forced[-1] if _forced else None
    return _schedule(product, left.summed, right.summed, like, forced, defers_sums())


@cached_plan
def _schedule(
    product: Product,
    left: ShardTensorSpec,
    right: ShardTensorSpec,
    like: ShardTensorSpec | None,
    forced: str | None,
    in_backward: bool,
) -> Schedule:
    grid = left.grid
    lengths = dict(zip(product.left + product.right, left.shape + right.shape, strict=True))
    target = like or _natural_layout(product, left, right, lengths)
    operands = [Operand(left, tuple(product.left)), Operand(right, tuple(product.right))]
    wanted = Operand(target, tuple(product.out)).cuts

    def working(cuts: Cuts) -> Schedule:
        ours, theirs = (spec_for(grid, operand.spec.shape, operand.labels, cuts) for operand in operands)
        return Schedule(cuts, ours, theirs, term_spec(target, product.out, cuts), target)

    def moved(plan: Schedule) -> int:
        return traffic(left, plan.left) + traffic(right, plan.right)

    # Backward's peak comes from the activations, and it sends the most.
    saves_memory = stages_for(max(left.largest_shard, right.largest_shard)) > 1 and not in_backward

    def cost(cuts: Cuts) -> float:
        plan = working(cuts)
        operations = math.prod(max(cuts[label].lengths) if label in cuts else n for label, n in lengths.items())
        held = sum(spec.largest_shard for spec in (plan.left, plan.right, plan.out)) if saves_memory else 0
        return moved(plan) + traffic(plan.out, target) + _COST_OF_HOLDING * held + operations / OPERATIONS_PER_ELEMENT

    largest, other = sorted(operands, key=lambda operand: -operand.stored)
    plan = working(joined_cuts(largest.cuts, other.cuts, wanted))
    if 8 * moved(plan) + 2 * traffic(plan.out, target) > largest.spec.largest_shard:
        known = [wanted, *(operand.cuts for operand in operands)]
        labels = [label for label in dict.fromkeys((*product.batch, *lengths)) if lengths[label] > 1]
        candidates = list(assignments(grid.shape, labels, lengths, known))
        if forced == "channels":
            batched = [cuts for cuts in candidates if cuts and set(cuts) <= set(product.batch)]
            candidates = [cuts for cuts in batched if _uses_all(cuts, target)] or candidates
        plan = working(wanted if forced == "summa" else min(candidates, key=cost))
    return _in_stages(plan, product, lengths, (left, right, target))


def _uses_all(cuts: Cuts, spec: ShardTensorSpec) -> bool:
    return {axis for cut in cuts.values() for axis in cut.axes} >= set(spec.cut_axes)


def _natural_layout(
    product: Product, left: ShardTensorSpec, right: ShardTensorSpec, lengths: dict[str, int]
) -> ShardTensorSpec:
    """The result follows the operands. Domain dims also take the axes that the summed dims leave free."""
    grid, shape = left.grid, [lengths[label] for label in product.out]
    terms = ((left, product.left), (right, product.right))
    operands = [
        Operand(spec, tuple(label if label in product.out else None for label in labels)) for spec, labels in terms
    ]
    domain = [
        product.out[dim] for dim in domain_for((left, right)).dims(shape) if product.out[dim] not in product.batch
    ]
    if math.prod(shape) < min(SMALLEST_BUDGET, math.prod(left.shape), math.prod(right.shape)):
        domain = []  # A small summary, such as a covariance, is no pair tensor whatever its lengths.
    is_cut = any(operand.cuts for operand in operands)
    is_pair = any(label in product.left for label in domain) and any(label in product.right for label in domain)
    cuts = choose_cuts(grid, operands, tuple(product.out), lengths, born=domain if is_pair or not is_cut else ())
    spec = spec_for(grid, shape, tuple(product.out), cuts)
    freed = left.cut_axes or right.cut_axes
    if not cuts and freed and math.prod(shape) > max(left.largest_shard, right.largest_shard, SMALLEST_BUDGET):
        return spec.with_cuts({shape.index(max(shape)): grid.cut(freed, max(shape))})
    return spec


def joined_cuts(*choices: Cuts) -> Cuts:
    """As many of these cuts as fit together, the earlier ones first."""
    joined: Cuts = {}
    for label, cut in (item for cuts in choices for item in cuts.items()):
        if label not in joined and not any(set(cut.axes) & set(other.axes) for other in joined.values()):
            joined[label] = cut
    return joined


def assignments(mesh: tuple[int, ...], labels: list[str], lengths: dict[str, int], known: list[Cuts]) -> Iterator[Cuts]:
    """Every way to give each mesh axis to a label or to none, with the cuts that tensors already have if any."""
    for owners in itertools.product([*labels, None], repeat=len(mesh)):
        options = {}
        for label in dict.fromkeys(owner for owner in owners if owner):
            sides = {axis: mesh[axis] for axis, owner in enumerate(owners) if owner == label}
            existing = [cuts[label] for cuts in known if label in cuts and set(cuts[label].axes) <= set(sides)]
            finer = (cut.subdivided({a: n for a, n in sides.items() if a not in cut.axes}) for cut in existing)
            options[label] = list(dict.fromkeys(finer)) or [Cut.balanced(sides, lengths[label])]
        for chosen in itertools.product(*options.values()):
            yield dict(zip(options, chosen, strict=True))


def _in_stages(
    plan: Schedule, product: Product, lengths: dict[str, int], outside: Sequence[ShardTensorSpec]
) -> Schedule:
    """Choose the label along which a stage of every tensor is smallest."""
    sizes = list(zip(product, (spec.largest_shard for spec in (plan.left, plan.right, plan.out)), strict=True))
    shard = max(SMALLEST_BUDGET, *(spec.largest_shard for spec in outside))
    needed = round(max(size for _, size in sizes) / shard)
    wanted = max(1, needed // 2) * stages_for(shard)
    # Stages of a dim that arrives cut are sent by few ranks at a time.
    arrives_cut = {
        label for labels, spec in zip(product, outside, strict=True) for label in Operand(spec, tuple(labels)).cuts
    }

    def count(label: str) -> int:
        most = min(plan.cuts[label].lengths) if label in plan.cuts else lengths[label]
        return min(most, max(needed, min(wanted, max(lengths[label] // THINNEST, shard // _LARGE_STAGE))))

    def drawbacks(label: str) -> tuple[float, bool, bool]:
        peak = max(size / count(label) if label in labels else size for labels, size in sizes)
        return max(peak, 1.5 * shard), label in arrives_cut, label not in product.batch

    labels = [label for label in lengths if count(label) > 1 and (label in product.batch or label not in plan.cuts)]
    if not labels:
        return plan
    label = min(sorted(labels, key=lambda label: -count(label)), key=drawbacks)
    return plan._replace(label=label, stages=count(label))
