"""Dividing the work on a node into blocks. Nothing here communicates."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

from shardtensor._base.context import defers_sums
from shardtensor._base.planning import ends_if_planning
from shardtensor._lazy.nodes import Box, Node, Sum, shape_of
from shardtensor._lazy.programs import Program
from shardtensor._lazy.views import replaced
from shardtensor._torch.tracing import is_tracing

#: The intermediates of one block take this share of a shard.
_SHARE = 0.6
#: Backward has more intermediates, and its blocks lie beside many activations, so they take this many times as much.
_IN_BACKWARD = 1.25
#: Their least and most bytes. Smaller blocks cost more in overhead than they save, and on a CPU larger ones leave
#: the cache.
CPU_BYTES = (3 * 2**19, 2**23)
_ACCELERATOR_BYTES = (2**25, 2**30)
#: Dividing along a dim is as good as any if it makes at most this many times the work.
_LITTLE_REPEATED = 1.2
#: Some of torch's kernels index with 32 bits.
_MOST_BYTES = 2**31 - 1

#: Sums to which no pass has yet added every block.
open_sums: weakref.WeakSet[Sum] = weakref.WeakSet()


def cover(
    roots: Sequence[Node],
    box: Box,
    result_size: int,
    in_one: bool,
    with_sums: bool = True,
    channels_first: bool = False,
) -> list[Program]:
    """Programs that together compute a box of the roots, each in little memory.

    With ``in_one``, the roots' own blocks are the result, and need no memory beside it if there is only one.
    ``channels_first`` says that they go to memory whose channels are outermost, as a triangle product wants them.
    """
    if not all(shape_of(box)):
        return []
    riders: dict[Hashable, list[Sum]] = {}
    for total in open_sums if with_sums else ():
        if total.inputs and total.inputs[0] not in roots:
            riders.setdefault(total.inputs[0].inputs[0].key, []).append(total)
    program = functools.partial(Program, roots, riders=riders)
    whole = program(box)
    if channels_first and (together := whole.last_projections()):
        program = functools.partial(program, together=together)
        whole = program(box)
    least, most = CPU_BYTES if roots[0].device.type == "cpu" else _ACCELERATOR_BYTES
    most = _ACCELERATOR_BYTES[1] if is_tracing() else most
    shard = max([result_size, *(step.node.size for step in whole.steps if not step.kernel)])
    budget = min(int(min(max(least, shard * _SHARE), most) * (_IN_BACKWARD if defers_sums() else 1)), _MOST_BYTES)
    if whole.bytes_needed(not in_one) <= budget and all(step.size <= _MOST_BYTES for step in whole.steps):
        return [whole]

    def half(dim: int) -> Box:
        return replaced(box, dim, box[dim][0], sum(box[dim]) // 2)

    def repeated_work(dim: int) -> float:
        return round(_work(program(half(dim))) * shape_of(box)[dim] / shape_of(half(dim))[dim] / _work(whole), 1)

    dims = [dim for dim in roots[0].order or range(len(box)) if box[dim][1] - box[dim][0] > 1]
    dims = [dim for dim in dims if roots[0].is_view or roots[0].widened(half(dim))[dim] == half(dim)[dim]]
    if len(dims) > 1 and repeated_work(dims[0]) > _LITTLE_REPEATED:
        dims.sort(key=lambda dim: max(repeated_work(dim), _LITTLE_REPEATED))
    return list(_divided(whole, dims, budget, program))


def _work(program: Program) -> int:
    return max(1, sum(step.size for step in program.steps if not step.is_view))


def _divided(whole: Program, dims: Sequence[int], budget: int, program: Callable[[Box], Program]) -> Iterator[Program]:
    peak = whole.peak
    for dim in dims if peak > 1.25 * budget else ():
        start, stop = whole.box[dim]
        count = math.ceil((stop - start) / max(1, (stop - start) * budget // peak))
        bounds = [start + (stop - start) * part // count for part in range(count + 1)]
        places = range(count) if open_sums else ends_if_planning(range(count))  # A sum waits for every block.
        parts = [program(replaced(whole.box, dim, bounds[i], bounds[i + 1])) for i in places]
        if any(part.peak < 0.9 * peak for part in parts):
            for part in parts:
                yield from _divided(part, dims, budget, program)
            return
    yield whole
