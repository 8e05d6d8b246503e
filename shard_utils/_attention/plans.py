"""Where to run attention. Each mesh axis cuts one dim of the logits, and the assignment cheapest in bytes wins.

Cutting heads or the batch is an all-to-all there and one back. Cutting the queries sends the keys round a ring.
Cutting the keys leaves them in place, and the ranks merge their results.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shard_utils._products.schedules import OPERATIONS_PER_ELEMENT, SMALLEST_BUDGET, Cuts, assignments
from shard_utils._products.stages import regions, stages_for
from shardtensor._communication.movement import traffic
from shardtensor._dispatch.layouts import Operand, choose_cuts, spec_for
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec

#: The most queries or keys that a rank may be sent to hold, as a multiple of an even share.
_LARGEST_SHARE = 1.6
#: Plans that cost up to this many times the least may still win, if their operands are lazy.
_CLOSE = 1.25
#: A ring passes the keys on in at least this many blocks, and each rank's own in at least two.
_FEWEST_BLOCKS = 16
#: In elements received: what holding one costs, and what a step of a ring does.
_COST_OF_HOLDING, _COST_OF_A_STEP = 0.05, 2**10


class Step(NamedTuple):
    """One block of keys for each rank, as parts of the key dim; None for all of it."""

    #: Where the blocks are used, and where they are kept.
    visiting: Cut | None
    resting: Cut | None
    #: Where this rank's resting block lies among its keys.
    rows: slice


class Plan(NamedTuple):
    #: The layouts of queries, keys, values and terms on the logits while the ranks work.
    operands: tuple[ShardTensorSpec, ...]
    #: That of the result, which is partial along the axes that keep their own keys.
    out: ShardTensorSpec
    #: The layout in which the result is returned.
    target: ShardTensorSpec
    #: The axes along which keys travel.
    ring: tuple[int, ...]
    #: In elements received.
    cost: float = 0.0


def _zigzag(sides: Mapping[int, int], length: int) -> Cut:
    """Each rank has an early and a late interval, so that under a causal mask all have the same work."""
    ranks = math.prod(sides.values())
    halves = Cut.balanced({0: 2 * ranks}, length).parts
    parts = [halves[rank] + halves[-1 - rank] for rank in range(ranks)]
    if len(middle := parts[-1]) == 2:
        parts[-1] = ((middle[0][0], middle[1][1]),)
    return Cut(tuple(sides), tuple(sides.values()), tuple(parts))


def _is_even(cut: Cut) -> bool:
    return max(cut.lengths) <= 1.25 * sum(cut.lengths) / len(cut.parts) + 1


def _gathers(old: ShardTensorSpec, new: ShardTensorSpec) -> bool:
    share = math.prod(old.shape) / math.prod(old.grid.sides(old.cut_axes).values())
    return new.largest_shard > max(SMALLEST_BUDGET, _LARGEST_SHARE * share) and traffic(old, new) > 0


@cached_plan
def plans_for(specs: tuple[ShardTensorSpec, ...], is_causal: bool) -> list[Plan]:
    """The cheapest plans for queries, keys, values and terms, which have equally many dims.

    The queries have every batch dim.
    """
    query, key, value = specs[:3]
    grid, batch = query.grid, string.ascii_lowercase[: len(query.shape) - 2]
    lengths = dict(zip(batch + "QK", (*query.shape[:-1], key.shape[-2]), strict=True))
    terms = [batch + "Q_", batch + "K_", batch + "K_", *[batch + "QK"] * len(specs[3:])]
    operands = [
        Operand(spec, tuple(own if own in lengths and n > 1 else None for own, n in zip(term, spec.shape, strict=True)))
        for spec, term in zip(specs, terms, strict=True)
    ]
    shape, rows = (*query.shape[:-1], value.shape[-1]), operands[0].labels
    kept = [Operand(op.spec, tuple(label if label != "K" else None for label in op.labels)) for op in operands]
    wanted = choose_cuts(grid, kept, rows, lengths)
    target = spec_for(grid, shape, rows, wanted)

    def laid_out(cuts: Cuts, keys: Cut | None) -> list[ShardTensorSpec]:
        of_keys = cuts | ({"K": keys} if keys else {})
        return [
            spec_for(grid, op.spec.shape, op.labels, of_keys if place in (1, 2) else cuts)
            for place, op in enumerate(operands)
        ]

    def working(cuts: Cuts) -> Plan:
        if is_causal:  # The work is split at the ends of intervals, so there must be few of those.
            cuts = {
                label: cut if cut.is_ordered else Cut.balanced(cut.extents, lengths[label])
                for label, cut in cuts.items()
            }
        keys, seen = cuts.get("K"), laid_out(cuts, None)
        is_large = seen[1].largest_shard > SMALLEST_BUDGET
        travels = is_large and (traffic(key, seen[1]) or traffic(value, seen[2]))
        ring = tuple(axis for axis in seen[0].cut_axes if travels and axis not in seen[1].cut_axes)
        if is_causal and is_large and "Q" in cuts:
            cuts = cuts | {"Q": _zigzag(cuts["Q"].extents, lengths["Q"])}
        if ring:
            keys = keys.subdivided(grid.sides(ring)) if keys else _ring_cut(key, ring, is_causal)
        out = spec_for(grid, shape, rows, cuts).with_partial(cuts["K"].axes if "K" in cuts else ())
        return Plan(tuple(laid_out(cuts, keys)), out, target, ring)

    def cost(cuts: Cuts) -> tuple[bool, float]:
        plan = working(cuts)
        steps = math.prod(grid.sides(plan.ring).values())
        sent = sum(itertools.starmap(traffic, (*zip(specs, plan.operands, strict=True), (plan.out, target))))
        sent += (steps - 1) * (sum(spec.largest_shard for spec in plan.operands[1:3]) + _COST_OF_A_STEP)
        held = sum(spec.largest_shard for spec in (*plan.operands, plan.out))
        # Each block of keys that comes round is merged into the whole result, which costs as much as holding that.
        held += (len(steps_of(plan.operands[1], plan.ring)) - 1) * plan.out.largest_shard
        logits = math.prod(max(cuts[label].lengths) if label in cuts else n for label, n in lengths.items())
        operations = logits * (query.shape[-1] + value.shape[-1])
        is_too_large = any(map(_gathers, specs[:3], plan.operands))
        return is_too_large, sent + _COST_OF_HOLDING * held + operations / OPERATIONS_PER_ELEMENT

    labels = [label for label, length in lengths.items() if length > 1]
    candidates = assignments(grid.shape, labels, lengths, [wanted, *(op.cuts for op in operands)])
    ranked = sorted(((cost(cuts), cuts) for cuts in candidates), key=lambda entry: entry[0])
    is_too_large, least = ranked[0][0]
    return [working(cuts)._replace(cost=own[1]) for own, cuts in ranked if own <= (is_too_large, _CLOSE * least)]


@cached_plan
def stages_of(plan: Plan) -> list[Plan]:
    """The plan for each range of one batch dim, if the operands are large and each rank has all keys of its queries."""
    query, key = plan.operands[:2]
    shared = [dim for dim, length in enumerate(query.shape[:-2]) if key.shape[dim] == length]
    held = {dim: min(cut.lengths) if (cut := query.cuts[dim]) else query.shape[dim] for dim in shared}
    dim = max(held, key=held.__getitem__, default=0)
    # A stage holds more tensors than a product's does, and computes nothing twice.
    count = min(stages_for(2 * query.largest_shard, most=16), held.get(dim, 1))
    # With few heads and no other batch dim, this is a long sequence, whose operands are small beside its work.
    if plan.ring or plan.out.partial or count < 2 or 4 * query.shape[dim] < min(query.shape[-2], key.shape[-2]):
        return [plan]

    def part(spec: ShardTensorSpec, region: Cut) -> ShardTensorSpec:
        return spec.with_parts({dim: region}) if spec.shape[dim] > 1 else spec

    return [
        plan._replace(operands=tuple(part(spec, region) for spec in plan.operands), out=part(plan.out, region))
        for region in regions(plan.target.cuts[dim], query.cuts[dim], query.shape[dim], count)
    ]


def _ring_cut(key: ShardTensorSpec, ring: Sequence[int], is_causal: bool) -> Cut:
    sides, (length, own) = key.grid.sides(ring), key.dims[-2]
    if is_causal:
        return _zigzag(sides, length)
    # Every step takes as long as the largest block.
    return own if own and own.extents == sides and _is_even(own) else Cut.balanced(sides, length)


@cached_plan
def steps_of(key: ShardTensorSpec, ring: tuple[int, ...]) -> list[Step]:
    """The blocks that bring each rank, in turn, the keys of all that differ from it along the ring's axes."""
    grid, cut = key.grid, key.cuts[-2]
    if not (ring and cut):
        return [Step(cut, cut, slice(None))]
    places = list(itertools.product(*map(range, grid.sides(ring).values())))
    pieces = min(max(2, -(-_FEWEST_BLOCKS // len(places))), -(-2 * key.largest_shard // SMALLEST_BUDGET))
    inner = len(grid.shape)  # The pieces of a rank's part are numbered along one more axis than the mesh has.
    blocks = cut.subdivided({inner: pieces})

    def shifted(piece: int, shift: int) -> Cut:
        def part(at: Sequence[int] | Mapping[int, int]) -> tuple[tuple[int, int], ...]:
            source = places[places.index(tuple(at[axis] for axis in ring)) - shift]
            moved = {axis: at[axis] for axis in cut.axes} | dict(zip(ring, source, strict=True))
            return blocks.part(moved | {inner: piece})

        return Cut.build(cut.extents, part)

    steps, start = [], 0
    for piece in range(pieces):
        resting = shifted(piece, 0)
        stop = start + resting.lengths[resting.slot(grid.coordinate)]
        steps += [Step(shifted(piece, shift), resting, slice(start, stop)) for shift in range(len(places))]
        start = stop
    return steps
