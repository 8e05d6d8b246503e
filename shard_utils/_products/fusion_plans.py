"""Where to run a recipe that is fused with the product after it. As for any product, the cheapest in bytes wins.

Triangle attention moves to whole rows. Attention with a tiled pair bias stays where the bias is.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from shard_utils._products.schedules import OPERATIONS_PER_ELEMENT, SMALLEST_BUDGET, Cuts, assignments, joined_cuts
from shardtensor._communication.movement import traffic
from shardtensor._dispatch.layouts import Operand, choose_cuts, spec_for
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec

#: What holding an element costs beside receiving one: of two plans that send alike, the leaner wins.
_COST_OF_HOLDING = 0.25


class FusionPlan(NamedTuple):
    #: Layouts while the ranks work.
    operands: tuple[ShardTensorSpec, ...]
    out: ShardTensorSpec
    #: The layout in which the result is returned.
    target: ShardTensorSpec
    #: The most elements that a rank should hold of any one tensor.
    budget: int
    #: If some operand would exceed that: the label to go through in blocks, and their bounds.
    streamed: str | None = None
    blocks: tuple[tuple[int, int], ...] = ()
    #: For one turn of a loop over a sharded dim: what tells the turns apart.
    turn: tuple[int, ...] | None = None


@cached_plan
def plan_fusion(terms: tuple[tuple[str, ShardTensorSpec], ...], cuttable: str, separable: str, out: str) -> FusionPlan:
    """Labels that are ``cuttable`` may be spread over ranks, and ``separable`` ones be taken a block at a time."""
    operands = [Operand(spec, tuple(labels)) for labels, spec in terms]
    grid = operands[0].spec.grid
    lengths = {label: n for labels, spec in terms for label, n in zip(labels, spec.shape, strict=True)}
    shape = [lengths[label] for label in out]
    kept = [
        Operand(op.spec, tuple(label if label and label in out else None for label in op.labels)) for op in operands
    ]
    wanted = choose_cuts(grid, kept, tuple(out), lengths)
    target = spec_for(grid, shape, tuple(out), wanted)
    budget = max(SMALLEST_BUDGET, target.largest_shard, *(operand.spec.largest_shard for operand in operands))

    def working(cuts: Cuts) -> FusionPlan:
        summed = (axis for label, cut in cuts.items() if label not in out for axis in cut.axes)
        specs = tuple(spec_for(grid, operand.spec.shape, operand.labels, cuts) for operand in operands)
        return FusionPlan(specs, spec_for(grid, shape, tuple(out), cuts).with_partial(summed), target, budget)

    def cost(cuts: Cuts) -> float:
        plan = working(cuts)
        sent = sum(traffic(old.spec, new) for old, new in zip(operands, plan.operands, strict=True))
        held = sum(spec.largest_shard for spec in (*plan.operands, plan.out))
        involved = set(terms[0][0] + terms[1][0])
        operations = math.prod(max(cuts[label].lengths) if label in cuts else lengths[label] for label in involved)
        return sent + traffic(plan.out, target) + _COST_OF_HOLDING * held + operations / OPERATIONS_PER_ELEMENT

    known = [wanted, *(operand.cuts for operand in operands)]
    first, second = (operand.spec for operand in operands[:2])
    if first.window and not second.window and second.largest_shard <= budget and len(second.cut_axes) <= 1:
        # A block of queries stays where it is, and the keys come to it, once for the whole loop.
        cuts = joined_cuts(*({label: own[label] for label in own if label in cuttable} for own in known[1:]))
        return working(cuts)._replace(turn=first.window)
    cuts = min(assignments(grid.shape, list(cuttable), lengths, known), key=cost)
    plan = working(cuts)
    sizes = [(labels, spec.largest_shard) for (labels, _), spec in zip(terms, plan.operands, strict=True)]
    steps = max(1, round(max(size for _, size in sizes) / budget))

    def peak(label: str) -> float:
        return max(size / min(steps, lengths[label]) if label in labels else size for labels, size in sizes)

    label = min((label for label in separable if label not in cuts), key=peak, default=None)
    if steps <= 1 or label is None or peak(label) == max(size for _, size in sizes):
        return plan
    blocks = tuple(part[0] for part in Cut.balanced({0: steps}, lengths[label]).parts if part)
    return plan._replace(streamed=label, blocks=blocks)
