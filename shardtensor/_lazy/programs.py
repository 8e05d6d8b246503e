"""The steps that compute one block of some nodes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardtensor._lazy import fusing
from shardtensor._lazy.nodes import LOST, Box, Node, Sum, Term, narrowed, whole_box
from shardtensor._lazy.projections import Projection, channels_first
from shardtensor._lazy.steps import Step, run_steps, undivided

#: A projection, and a range of its channels.
Channels = tuple[Node, tuple[int, int]]


class Program:
    """Each intermediate block is computed once, and freed after its last use."""

    def __init__(
        self,
        roots: Sequence[Node],
        *boxes: Box,
        riders: Mapping[Hashable, list[Sum]],
        together: Mapping[Channels, Sequence[Channels]] | None = None,
    ) -> None:
        """It takes one box for all roots, or one for each. Projections ``together`` put their channels outermost."""
        self.box, self._riders, self._together = boxes[0], riders, together
        self.steps: list[Step] = []
        self._places: dict[tuple[Hashable, Box], int] = {}
        self._results = [self._visit(root, box) for root, box in zip(roots, itertools.cycle(boxes))]
        del self._places, self._riders, self._together

    def _add(self, *step: Any) -> int:
        self.steps.append(Step(*step))
        return len(self.steps) - 1

    def _visit(self, node: Node, box: Box) -> int:
        if (place := self._places.get((node.key, box))) is not None:
            return place
        if node.value is not None or node.is_stored:
            place = self._add(None, node, box, (), 0)
        elif (wide := node.widened(box)) != box:
            source = self._visit(node, wide)
            inside = tuple((a - first, b - first) for (a, b), (first, _) in zip(box, wide, strict=True))
            part = functools.partial(narrowed, box=inside)
            place = self._add(part, node, inside, [source], self.steps[source].size, False, True)
        elif self._together and box and (group := self._together.get((node, box[-1]))):
            pick = operator.itemgetter(group.index((node, box[-1])))
            place = self._add(pick, node, box, [self._project(group, box[:-1])], node.bytes_of(box), True)
        else:
            inputs = [self._visit(source, part) for source, part in node.needs(box)]
            if (kernel := node.kernel(box, len(inputs))) is None:
                place = inputs[0]
            else:
                size = 0 if node.is_view and not self.steps[inputs[0]].size else node.bytes_of(box)
                place = self._add(kernel, node, box, inputs, size, node.is_fusable, node.is_view)
        self._places[node.key, box] = place
        for total in self._riders.get(node.key, ()) if self._riders else ():
            self._ride(total, box)
        return place

    def _project(self, group: Sequence[Channels], rows: Box) -> int:
        if (place := self._places.get((id(group), rows))) is None:
            sources, *parameters = zip(*(node.needs((*rows, channels)) for node, channels in group), strict=True)
            inputs = [self._visit(*each) for each in itertools.chain(sources[:1], *parameters)]
            kernel = functools.partial(channels_first, len(group))
            place = self._places[id(group), rows] = self._add(kernel, group[0][0], rows, inputs, 0, True)
        return place

    def _ride(self, total: Sum, box: Box) -> None:
        term = total.inputs[0]
        assert isinstance(term, Term)
        region = list(whole_box(term.shape))
        for dim, part in zip(term.dims[0], box, strict=True):
            if dim is not None:
                region[dim] = part
        inputs = [self._visit(source, part) for source, part in term.needs(tuple(region))]
        self._add(functools.partial(_add_term, total, term, tuple(region)), term, tuple(region), inputs, 0)

    def last_projections(self) -> dict[Channels, Sequence[Channels]]:
        """The projections that no other follows, each with those that have the same input."""
        steps = [step for step in self.steps if isinstance(step.node, Projection) and step.kernel]
        last = max((step.node.projections for step in steps), default=0)
        groups: dict[tuple[int, int], list[Channels]] = {}
        for step in steps:
            source = self.steps[step.inputs[0]]
            # Only a computed input is sure to be small enough for one call.
            if step.node.projections == last and (source.size or undivided(step.kernel) is step.kernel):
                groups.setdefault((step.inputs[0], len(step.inputs)), []).append((step.node, step.box[-1]))
        return {member: group for group in groups.values() for member in group}

    @functools.cached_property
    def _freed(self) -> list[list[int]]:
        return Step.freed_by_each(self.steps, self._results)

    @functools.cached_property
    def peak(self) -> int:
        return self.bytes_needed(counts_results=True)

    def bytes_needed(self, counts_results: bool) -> int:
        live = peak = 0
        for place, step in enumerate(self.steps):
            live += step.size if counts_results or place not in self._results else 0
            freed = 0
            for source in self._freed[place]:
                freed += self.steps[source].size
            # A view takes over the memory of what it frees.
            peak = max(peak, live - freed * step.is_view)
            live -= freed
        return peak

    def run(self, values: Mapping[Node, Tensor]) -> list[Any]:
        """The roots' blocks, from the shards of the stored nodes."""
        if fused := fusing.with_fused_chains(self.steps, self._results):
            steps, results = fused
            return run_steps(steps, Step.freed_by_each(steps, results), results, values)
        return run_steps(self.steps, self._freed, self._results, values)


def _add_term(total: Sum, term: Term, box: Box, *blocks: Tensor) -> None:
    if total.lacks(box):
        total.add(box, term.function(*blocks))


def stored_values(programs: Sequence[Program]) -> dict[Node, Tensor]:
    nodes = {step.node for program in programs for step in program.steps if not step.kernel}
    values = {node: node.value for node in sorted(nodes, key=lambda node: node.number) if node.value is not None}
    if len(values) < len(nodes):
        raise RuntimeError(LOST)
    return values
