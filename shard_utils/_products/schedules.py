"""Choosing how to compute a product of two tensors: which label each mesh axis cuts while the ranks multiply.

Cutting the channels of a triangle product gives the all-to-all schedule, cutting its rows and
columns gives SUMMA, and cutting the summed dim gives a sum over ranks. The cheapest in bytes wins.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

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

#: A stage of a pipeline has at least this many elements, as shorter messages do not fill a link.
_SMALLEST_STAGE = 2**20
#: With this many, only a quarter of the traffic is not hidden behind a product.
_MOST_STAGES = 4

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


def stages_for(elements: int) -> int:
    return max(1, min(_MOST_STAGES, elements // _SMALLEST_STAGE))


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
        ranking = self.out + self.summed
        return sorted(range(len(labels)), key=lambda dim: ranking.index(labels[dim]))


@dataclass(frozen=True)
class Schedule:
    #: The layouts of the operands and of the result while the ranks multiply.
    left: ShardTensorSpec
    right: ShardTensorSpec
    out: ShardTensorSpec
    #: The layout in which the result is returned.
    target: ShardTensorSpec
    #: If the working layouts take too much memory: the label to go through in blocks, and their bounds.
    streamed: str | None = None
    blocks: tuple[tuple[int, int], ...] = ()
    #: For one turn of a loop over a sharded dim: what tells the turns apart.
    turn: tuple[int, ...] | None = None
    #: Whether the next block's operands travel while a block is multiplied.
    overlaps: bool = False

    def steps_within(self, budget: int) -> int:
        return round(max(spec.largest_shard for spec in (self.left, self.right, self.out)) / budget)


def schedule(
    product: Product, left: ShardTensorSpec, right: ShardTensorSpec, like: ShardTensorSpec | None, for_training: bool
) -> Schedule:
    forced = _forced[-1] if _forced else None
    return _schedule(product, left.summed, right.summed, like, for_training, forced)


@cached_plan
def _schedule(
    product: Product,
    left: ShardTensorSpec,
    right: ShardTensorSpec,
    like: ShardTensorSpec | None,
    for_training: bool,
    forced: str | None,
) -> Schedule:
    grid = left.grid
    lengths = dict(zip(product.left + product.right, left.shape + right.shape, strict=True))
    shape = [lengths[label] for label in product.out]
    target = like or _natural_layout(product, left, right, lengths)
    operands = [Operand(left, tuple(product.left)), Operand(right, tuple(product.right))]
    wanted = Operand(target, tuple(product.out)).cuts
    budget = max(left.largest_shard, right.largest_shard, target.largest_shard, SMALLEST_BUDGET)

    def working(cuts: Cuts, turn: tuple[int, ...] | None = None) -> Schedule:
        summed = (axis for label in product.summed if label in cuts for axis in cuts[label].axes)
        out = spec_for(grid, shape, tuple(product.out), cuts).with_partial(summed)
        ours, theirs = (spec_for(grid, operand.spec.shape, operand.labels, cuts) for operand in operands)
        return Schedule(ours, theirs, out, target, turn=turn)

    # A block of rows stays where it is, and the other operand comes to it, once for the whole loop.
    for block, other in sorted(itertools.permutations(operands), key=lambda pair: -pair[0].stored):
        if block.spec.window and other.stored <= max(math.prod(shape), block.stored):
            return working(joined_cuts(block.cuts, wanted), block.spec.window)

    def moved(plan: Schedule) -> int:
        return traffic(left, plan.left) + traffic(right, plan.right)

    in_place = working(joined_cuts(*(op.cuts for op in sorted(operands, key=lambda op: -op.stored)), wanted))
    if not moved(in_place) and 2 * traffic(in_place.out, target) <= max(left.largest_shard, right.largest_shard):
        return in_place

    def cost(cuts: Cuts) -> float:
        plan = working(cuts)
        operations = math.prod(max(cuts[label].lengths) if label in cuts else n for label, n in lengths.items())
        # Backward reverses the movements of a plan that fits in memory, but plans two new products for any other.
        passes = 1.5 if for_training and (plan.out.partial or plan.steps_within(budget) > 1) else 1
        return passes * (moved(plan) + traffic(plan.out, target)) + operations / OPERATIONS_PER_ELEMENT

    known = [wanted, *(operand.cuts for operand in operands)]
    labels = product.batch + "".join(label for label in lengths if label not in product.batch)
    candidates = list(assignments(grid.shape, [label for label in labels if lengths[label] > 1], lengths, known))
    if forced == "channels":
        candidates = [
            cuts for cuts in candidates if cuts and set(cuts) <= set(product.batch) and _uses_all(cuts, target)
        ] or candidates
    cuts = wanted if forced == "summa" else min(candidates, key=cost)
    return _within(
        budget, working(cuts), product, {label: n for label, n in lengths.items() if label not in cuts}, operands
    )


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


def _within(budget: int, plan: Schedule, product: Product, uncut: dict[str, int], operands: list[Operand]) -> Schedule:
    """Stream the plan if it would hold much more than a shard of the largest tensor."""
    sizes = list(zip(product, (spec.largest_shard for spec in (plan.left, plan.right, plan.out)), strict=True))
    steps = plan.steps_within(budget)
    if steps <= 1 or not uncut:
        return plan

    def drawbacks(label: str) -> tuple[float, bool, bool]:
        peak = max(size / min(steps, uncut[label]) if label in labels else size for labels, size in sizes)
        # Blocks of a dim that arrives cut are sent by few ranks at a time.
        return max(peak, 1.5 * budget), any(label in operand.cuts for operand in operands), label not in product.batch

    label = min(uncut, key=drawbacks)
    # Two blocks then exist at a time, so each is half as large.
    overlaps = stages_for(budget) > 1 and uncut[label] >= 2 * steps
    blocks = tuple(part[0] for part in Cut.balanced({0: steps * (1 + overlaps)}, uncut[label]).parts if part)
    return replace(plan, streamed=label, blocks=blocks, overlaps=overlaps) if len(blocks) > 1 else plan
