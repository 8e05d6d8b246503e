"""Computing nodes one block at a time. Nothing here communicates."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardtensor._base.context import defers_sums
from shardtensor._lazy.nodes import LOST, Box, Node, Sum, Term, narrowed, shape_of, whole_box
from shardtensor._lazy.views import replaced
from shardtensor._torch.tracing import is_tracing

#: The intermediates of one block take this share of a shard, and in backward, where there are more of them, this one.
_SHARE, _BACKWARD_SHARE = 1 / 3, 2 / 3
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


class _Step(NamedTuple):
    #: None for a stored value, of which the box is read.
    run: Callable[..., Any] | None
    node: Node
    box: Box
    inputs: Sequence[int]
    size: int


class Program:
    """The steps that compute one box of some nodes. Each block is computed once and freed after its last use."""

    def __init__(self, roots: Sequence[Node], *boxes: Box, riders: Mapping[Hashable, list[Sum]]) -> None:
        """It takes one box for all roots, or one for each."""
        self.box, self._riders = boxes[0], riders
        self.steps: list[_Step] = []
        self._places: dict[tuple[Hashable, Box], int] = {}
        self._results = [self._visit(root, box) for root, box in zip(roots, itertools.cycle(boxes))]
        del self._places, self._riders
        last_uses = {source: place for place, step in enumerate(self.steps) for source in step.inputs}
        self._freed: list[list[int]] = [[] for _ in self.steps]
        for source, place in last_uses.items():
            if source not in self._results:
                self._freed[place].append(source)

    def _add(self, run: Callable[..., Any] | None, node: Node, box: Box, inputs: Sequence[int], size: int) -> int:
        self.steps.append(_Step(run, node, box, inputs, size))
        return len(self.steps) - 1

    def _visit(self, node: Node, box: Box) -> int:
        if (place := self._places.get((node.key, box))) is not None:
            return place
        if node.value is not None or node.is_stored:
            place = self._add(None, node, box, (), 0)
        elif (wide := node.widened(box)) != box:
            source = self._visit(node, wide)
            inside = tuple((a - first, b - first) for (a, b), (first, _) in zip(box, wide, strict=True))
            place = self._add(_part, node, inside, [source], self.steps[source].size)
        else:
            inputs = [self._visit(source, part) for source, part in node.needs(box)]
            is_free = node.is_view and not self.steps[inputs[0]].size
            place = self._add(node.run, node, box, inputs, 0 if is_free else node.bytes_of(box))
        self._places[node.key, box] = place
        for total in self._riders.get(node.key, ()) if self._riders else ():
            self._ride(total, box)
        return place

    def _ride(self, total: Sum, box: Box) -> None:
        term = total.inputs[0]
        assert isinstance(term, Term)
        region = list(whole_box(term.shape))
        for dim, part in zip(term.dims[0], box, strict=True):
            if dim is not None:
                region[dim] = part
        inputs = [self._visit(source, part) for source, part in term.needs(tuple(region))]
        self._add(functools.partial(_add_term, total, term), term, tuple(region), inputs, 0)

    @functools.cached_property
    def peak(self) -> int:
        return self.bytes_needed(counts_results=True)

    def bytes_needed(self, counts_results: bool) -> int:
        live = peak = 0
        for place, step in enumerate(self.steps):
            live += step.size if counts_results or place not in self._results else 0
            # A view takes over the memory of what it frees.
            freed = 0
            for source in self._freed[place]:
                freed += self.steps[source].size
            peak = max(peak, live - freed * (step.node.is_view or step.run is _part))
            live -= freed
        return peak

    def run(self, values: Mapping[Node, Tensor]) -> list[Any]:
        """The roots' blocks, from the shards of the stored nodes."""
        blocks: list[Any] = []
        for (run, node, box, inputs, _), freed in zip(self.steps, self._freed, strict=True):
            blocks.append(run(box, *[blocks[source] for source in inputs]) if run else narrowed(values[node], box))
            for source in freed:
                blocks[source] = None
        return [blocks[place] for place in self._results]


def _part(box: Box, block: Tensor) -> Tensor:
    return narrowed(block, box)


def _add_term(total: Sum, term: Term, box: Box, *blocks: Tensor) -> None:
    if total.lacks(box):
        total.add(box, term.run(box, *blocks))


def stored_values(programs: Sequence[Program]) -> dict[Node, Tensor]:
    nodes = {step.node for program in programs for step in program.steps if not step.run}
    values = {node: node.value for node in sorted(nodes, key=lambda node: node.number) if node.value is not None}
    if len(values) < len(nodes):
        raise RuntimeError(LOST)
    return values


def cover(roots: Sequence[Node], box: Box, result_size: int, in_one: bool, with_sums: bool = True) -> list[Program]:
    """Programs that together compute a box of the roots, each in little memory.

    With ``in_one``, the roots' own blocks are the result, and need no memory beside it if there is only one.
    """
    if not all(shape_of(box)):
        return []
    riders: dict[Hashable, list[Sum]] = {}
    for total in open_sums if with_sums else ():
        if total.inputs and total.inputs[0] not in roots:
            riders.setdefault(total.inputs[0].inputs[0].key, []).append(total)
    program = functools.partial(Program, roots, riders=riders)
    whole = program(box)
    least, most = CPU_BYTES if roots[0].device.type == "cpu" else _ACCELERATOR_BYTES
    most = _ACCELERATOR_BYTES[1] if is_tracing() else most
    shard = max([result_size, *(step.node.size for step in whole.steps if not step.run)])
    budget = min(max(least, int(shard * (_BACKWARD_SHARE if defers_sums() else _SHARE))), most)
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
    return max(1, sum(step.size for step in program.steps if not step.node.is_view))


def _divided(whole: Program, dims: Sequence[int], budget: int, program: Callable[[Box], Program]) -> Iterator[Program]:
    peak = whole.peak
    for dim in dims if peak > 1.25 * budget else ():
        start, stop = whole.box[dim]
        count = math.ceil((stop - start) / max(1, (stop - start) * budget // peak))
        bounds = [start + (stop - start) * part // count for part in range(count + 1)]
        parts = [program(replaced(whole.box, dim, bounds[i], bounds[i + 1])) for i in range(count)]
        if any(part.peak < 0.9 * peak for part in parts):
            for part in parts:
                yield from _divided(part, dims, budget, program)
            return
    yield whole
