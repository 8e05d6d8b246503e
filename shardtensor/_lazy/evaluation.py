"""Reading nodes: into given memory, block by block, or for good."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import events
from shardtensor._base.context import local_kernel
from shardtensor._base.errors import FusionWarning, warn_user
from shardtensor._communication import opaque
from shardtensor._layout import strides
from shardtensor._lazy.blocks import cover, open_sums
from shardtensor._lazy.nodes import LOST, Box, Collective, Node, Sum, narrowed, whole_box
from shardtensor._lazy.programs import Program, stored_values
from shardtensor._lazy.views import Rearranged, base_of, inverse
from shardtensor._torch.compiling import is_recording


@contextmanager
def evaluating() -> Iterator[None]:
    """A scope for computing shards. Selective checkpoints see none of it, as it differs between their two runs."""
    with _torch.outside_selective_checkpoints(), local_kernel(), torch.no_grad():
        yield


@contextmanager
def _for_keeping() -> Iterator[None]:
    """A value must be no inference tensor, as an ordinary tensor may hold it."""
    with torch.inference_mode(False), evaluating():
        yield


def prepare(node: Node) -> None:
    """Run the collectives in a node's graph, and its sums. Every rank must call this before reading blocks."""
    if node.is_stored or not (node.is_deferred or node.latest_sum):
        return
    if isinstance(node, Collective | Sum):
        store(node, "the ranks compute it together")
        return
    waiting = [each for each in graph_of([node], _is_unprepared) if isinstance(each, Collective) and not each.is_stored]
    if len(waiting) == 2:
        _store_together(*sorted(waiting, key=lambda each: each.number))
    for source in node.inputs:
        prepare(source)
    node.is_deferred, node.latest_sum = False, 0


def _is_unprepared(node: Node) -> bool:
    return node.is_deferred and not isinstance(node, Collective)


def _store_together(first: Collective, second: Collective) -> None:
    with _for_keeping():
        for node, value in zip((first, second), first.compute_with(second) or (), strict=False):
            node.keep(value)
            node.mark_stored()


def store(node: Node, reason: str) -> Tensor:
    """The node's shard, which it keeps from now on. Every rank must call this."""
    if not node.is_stored:
        if node.warning:
            warn_user(node.warning, FusionWarning, node.size)
        if events.listeners:
            events.emit(events.STORED, node.size, reason)
        if isinstance(node, Collective):
            with _for_keeping():
                node.keep(strides.in_order(node.compute(), _order(node)))
            node.owns_value = True
        else:
            for source in node.inputs:
                prepare(source)
            compute(node)
        node.mark_stored()
    if node.value is None:
        raise RuntimeError(LOST)
    return node.value


def shard(node: Node, reason: str) -> Tensor:
    """The node's shard; only to be read. A view stores what it is a view of, unless it is a small part of that."""
    if node.is_stored or not node.is_view:
        return store(node, reason)
    base = base_of(node)
    if base is not node and 2 * node.size >= base.size:
        store(base, reason)
    return computed_once(node)


def computed_once(node: Node, may_alias: bool = True) -> Tensor:
    """The node's shard, which it does not keep. With ``may_alias``, it may be a view of a stored value."""
    prepare(node)
    with evaluating():
        return _computed(node, may_alias, donors=())


def _order(node: Node) -> strides.Order:
    return node.order or tuple(range(len(node.shape)))


def _empty(node: Node) -> Tensor:
    return torch.empty_permuted(node.shape, _order(node), dtype=node.dtype, device=node.device)


def compute(node: Node) -> None:
    """Give this rank's node its value. The graph must hold no collective."""
    if node.value is not None:
        return
    for total in _sums_below(node):
        compute(total)
    with _for_keeping():
        if isinstance(node, Sum):
            _add_up(node)
        elif node.value is None:
            node.keep(_computed(node, may_alias=False, donors=_donors(node)))
            node.owns_value = True


def _sums_below(node: Node) -> list[Sum]:
    sources = [source for source in node.inputs if source.latest_sum and source.value is None]
    return [total for source in sources for total in ([source] if isinstance(source, Sum) else _sums_below(source))]


def _add_up(total: Sum) -> None:
    open_sums.discard(total)
    term = total.inputs[0]
    programs = cover([term], whole_box(term.shape), total.size, in_one=True)

    def run(values: Mapping[Node, Tensor]) -> list[Tensor]:
        result = None
        for program in programs:
            result = total.added(result, program.box, program.run(values)[0])
        return [result] if result is not None else []

    total.finish(*_as_one_op(run, programs))


def _computed(node: Node, may_alias: bool, donors: Sequence[Node]) -> Tensor:
    programs = cover([node], whole_box(node.shape), node.size, in_one=not donors)
    # A block is written after all of it is computed, so it may go where that very block was read.
    read = stored_values(programs)
    donor = next(
        (each for each in donors if each in read and all(_reads_only_its_box(p, each) for p in programs)), None
    )

    def run(values: Mapping[Node, Tensor]) -> list[Tensor]:
        if len(programs) == 1:
            (result,) = programs[0].run(values)
            if may_alias:
                return [result]
            is_shared = result.untyped_storage().nbytes() > result.nbytes or any(
                _torch.shares_memory(result, value) for value in values.values()
            )
            return [_empty(node).copy_(result) if is_shared else strides.in_order(result, _order(node))]
        result = values[donor] if donor else _empty(node)
        if donor:
            donor.value = None
        for program in programs:
            narrowed(result, program.box).copy_(program.run(values)[0])
        return [result]

    return _as_one_op(run, programs)[0]


def _as_one_op(run: Callable[[Mapping[Node, Tensor]], list[Tensor]], programs: Sequence[Program]) -> list[Tensor]:
    """A compiled graph calls a loop over blocks as it is, and does not unroll it."""
    values = stored_values(programs)
    if len(programs) < 2 or not values or not is_recording():
        return run(values)
    nodes = list(values)
    return opaque.record(lambda *shards: run(dict(zip(nodes, shards, strict=True))), *values.values())


def graph_of(roots: Sequence[Node], enters: Callable[[Node], bool] = bool) -> set[Node]:
    """The nodes, and all that they are computed from."""
    graph, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        for source in node.inputs if enters(node) else ():
            if source not in graph:
                graph.add(source)
                pending.append(source)
    return graph


def _donors(root: Node) -> list[Node]:
    """Stored values in the graph that nothing else can reach, and whose memory would suit the root."""
    if is_recording():
        return []
    graph = graph_of([root])
    wanted = root.shape, strides.dense_strides(root.shape, root.order), root.dtype, root.device

    def is_spare(node: Node) -> bool:
        value = node.value
        if (
            value is None
            or not node.owns_value
            or value.is_inference()
            or (value.shape, value.stride(), value.dtype, value.device) != wanted
        ):
            return False
        reaching = [node, *node.dependants(lambda each: each is not root)]
        return all(each in graph and not each.holders for each in reaching) and _torch.is_only_user_of_memory(value)

    return [node for node in graph if is_spare(node)]


def _reads_only_its_box(program: Program, node: Node) -> bool:
    return all(step.box == program.box for step in program.steps if step.node is node)


def _worth_computing(node: Node) -> list[Node]:
    waiting = node.dependants()
    for each in waiting:
        each.is_fixed = True
    wanted = [each for each in waiting if each.holders]
    is_cheaper = sum(each.size for each in wanted) <= node.size
    return wanted if is_cheaper and not any(each.is_deferred for each in waiting) else []


def before_write(node: Node) -> None:
    """Free a stored node's memory for a write: compute the values that need it, or give them a copy if that is less."""
    wanted = _worth_computing(node)
    while wanted:
        compute(wanted.pop(0))
    if (node.consumers or node.holders) and node.value is not None:
        with evaluating():
            node.value = node.value.clone()


def each_block(node: Node, result_size: int) -> Iterator[tuple[Box, Any]]:
    """Each block of a prepared node, with its box. Use it inside ``evaluating``."""
    programs = cover([node], whole_box(node.shape), result_size, in_one=True)
    values = stored_values(programs)
    for program in programs:
        yield program.box, program.run(values)[0]


def computed_from(shards: Mapping[Node, Tensor], wanted: Sequence[tuple[Node, Sequence[int]]]) -> list[Tensor]:
    """Prepared nodes' shards of these shapes, from their leaves' shards in another layout; only to be read."""
    nodes, boxes = [node for node, _ in wanted], [whole_box(shape) for _, shape in wanted]
    size = sum(node.bytes_of(box) for node, box in zip(nodes, boxes, strict=True))
    if all(all(shape) for _, shape in wanted) and (program := Program(nodes, *boxes, riders={})).peak <= 2 * size:
        return program.run(shards)
    results = [torch.empty(tuple(shape), dtype=node.dtype, device=node.device) for node, shape in wanted]
    fill(list(zip(nodes, boxes, results, strict=True)), shards)
    return results


def fill(jobs: Sequence[tuple[Node, Box, Tensor]], shards: Mapping[Node, Tensor] | None = None) -> None:
    """Compute a box of each prepared node into a tensor, sharing what the nodes share.

    ``shards`` stand in for the stored values, which may have been moved to another layout.
    """
    groups: dict[Box, list[tuple[Node, Tensor]]] = {}
    for node, box, out in jobs:
        while isinstance(node, Rearranged) and node.value is None and None not in node.dims and out.numel():
            back = inverse(node.dims, len(node.inputs[0].shape))
            out = out.permute([dim for dim in back if dim is not None])[
                tuple(d if d is None else slice(None) for d in back)
            ]
            ((node, box),) = node.needs(box)
        groups.setdefault(box, []).append((node, out))
    for box, group in groups.items():
        nodes, channels_first = [node for node, _ in group], all(_has_channels_first(out) for _, out in group)
        programs = cover(nodes, box, 0, in_one=False, with_sums=not shards, channels_first=channels_first)
        values = {**stored_values(programs), **(shards or {})}
        for program in programs:
            place = tuple((a - first, b - first) for (a, b), (first, _) in zip(program.box, box, strict=True))
            for (_, out), block in zip(group, program.run(values), strict=True):
                narrowed(out, place).copy_(block)


def _has_channels_first(tensor: Tensor) -> bool:
    strides = [stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
    return len(strides) > 1 and strides[-1] > strides[-2] == 1
