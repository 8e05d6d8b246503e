"""Which values are stored, and which are left to be computed again. Every rank decides alike."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import defers_sums
from shardtensor._lazy.evaluation import computed_once, evaluating, graph_of, prepare, store
from shardtensor._lazy.nodes import Node
from shardtensor._lazy.views import base_of
from shardtensor._torch.compiling import is_compiling, is_recording
from shardtensor._torch.tracing import is_fake

#: Ops on shards of fewer bytes run at once.
SMALLEST = 2**21
#: A chain that has begun on a large shard ends at one that is this many times smaller than that.
_SMALL = 16
#: The longest chain, and the most stored shards that one value may keep alive. Backward's chains lie on top of
#: forward's, whose leaves autograd keeps anyway.
_FORWARD_LIMITS, _BACKWARD_LIMITS = (48, 3.5), (144, 8.0)
#: A value that takes this many times less memory than its leaves is worth storing.
_NARROW = 6

_switches = [True]
#: The latest copy of each piece of memory that can change unseen.
_copies: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


class streaming:
    """Turn lazy evaluation off or on: from this call on, or for a ``with`` block. Every rank must do the same.

    With it off, each op computes its whole result at its own line. That helps debugging, and takes far more memory.
    """

    def __init__(self, enabled: bool) -> None:
        self._before, _switches[0] = _switches[0], enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switches[0] = self._before


def is_enabled() -> bool:
    return _switches[0]


def is_worth_streaming(size: int) -> bool:
    """Whether an op whose largest shard has this many bytes should be lazy. The compiler fuses such ops itself."""
    return _switches[0] and size >= SMALLEST and not (is_recording() or is_compiling())


def reason_to_store(node: Node) -> str | None:
    """Why a new node should not stay lazy, if it should not."""
    most_depth, most_leaves = _BACKWARD_LIMITS if defers_sums() else _FORWARD_LIMITS
    if not _switches[0]:
        return "streaming is off"
    if node.depth > most_depth:
        return "its chain is long"
    if node.latest_sum:
        return None
    shrinks = any(source.spec.largest_shard >= 2 * node.spec.largest_shard for source in node.inputs)
    if node.is_deferred:
        return "it is smaller than the product that it reduces" if shrinks and node.inputs[0].is_deferred else None
    is_narrow = _NARROW * node.size <= node.reads or 1.5 * node.size <= sum(node.copies.values())
    if _SMALL * node.size < SMALLEST or (shrinks and is_narrow):
        return "it is small"
    if node.pinned > most_leaves * max([node.size, *node.leaves.values()]):
        return "it would keep too many values alive"
    if node.is_volatile and 2 * sum(leaf.size for leaf in _volatile_leaves(node)) > node.widest:
        return "its operands would have to be copied"
    return None


def settle(node: Node) -> Node:
    """Store a new node, or make it safe to leave for later."""
    if reason := reason_to_store(node):
        store(node, reason)
    else:
        protect(node)
    return node


def _volatile_leaves(node: Node) -> set[Node]:
    if node.is_stored:
        return {node}
    return {leaf for source in node.inputs if source.is_volatile for leaf in _volatile_leaves(source)}


def protect(node: Node, widest: int | None = None) -> None:
    """Copy what an optimiser, FSDP or the user could change or free before the node is computed."""
    if node.is_volatile:
        node.is_volatile, widest = False, widest or node.widest
        if node.value is not None:
            with evaluating():
                node.value = _copy(node.value, is_negligible=64 * node.size < widest)
        for source in node.inputs:
            protect(source, widest)


def _copy(tensor: Tensor, is_negligible: bool) -> Tensor:
    """The turns of a loop share one copy of a weight. Only values can tell that it has not changed in between."""
    compact = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if is_negligible:
        return compact.clone().expand(tensor.shape)
    key = _torch.memory_identity(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    copy = _copies.get(key)
    if copy is None or (not is_fake(tensor) and not torch.equal(copy, tensor)):
        copy = _copies[key] = compact.clone().expand(tensor.shape)
    return copy


def before_normalising(node: Node) -> None:
    """Store the input of a normalisation, which is where a residual stream would else grow into one graph.

    A value that takes more memory than its leaves, such as the initial pair tensor, is cheaper to compute again.
    """
    base = base_of(node)
    while base.is_open and base.call and base.call.op in _ONE_TO_ONE and base.inputs[0].size <= base.size:
        base = base_of(base.inputs[0])
    prepare(node)
    if not base.is_stored and base.size <= 1.25 * base.pinned:
        store(base, "it is the input of a normalisation")
    base.is_normalised = True


@contextmanager
def holding_residuals(nodes: Sequence[Node]) -> Iterator[None]:
    """For several passes over prepared nodes, hold the inputs of normalisations that were too cheap to store."""
    held = [node for node in graph_of(nodes) if node.is_normalised and node.value is None]
    largest = max(held, key=lambda node: node.number, default=None)
    if largest is None or largest.size > 2 * max(node.size for node in nodes):
        yield
        return
    largest.value = computed_once(largest)
    try:
        yield
    finally:
        largest.value = None


#: What models apply between the residual stream and the statistics of a normalisation.
_ONE_TO_ONE = (torch.ops.aten._to_copy.default, torch.ops.aten.pow.Tensor_Scalar)


def before_use(operands: Sequence[Node], is_additive: bool) -> None:
    """Store the operands that a new node would do better not to compute again."""
    latest_sum = max(node.latest_sum for node in operands) if is_additive and defers_sums() else None
    for node in operands:
        if (base := base_of(node)).is_stored:
            continue
        if node.latest_sum and node.latest_sum != latest_sum:
            store(base, "it is a sum over positions")
        elif is_additive or not base.adds_to_stored or base.is_deferred:
            continue
        elif base.projections >= 2:
            store(base, "it is a residual stream that is dear to compute")
        elif base.pinned >= 1.5 * base.size and defers_sums():
            store(base, "it is a sum of gradients")


def before_buffering(node: Node) -> None:
    """A value that is written into a buffer is there to stay, so it should not hold a moved operand of its size."""
    if not node.is_deferred and node.size <= sum(node.copies.values()) < node.pinned:
        store(base_of(node), "it would keep too many values alive")


def before_broadcast(node: Node, size: int) -> None:
    """Store an operand that many blocks of a result of ``size`` elements would each compute."""
    if _NARROW * (base := base_of(node)).spec.largest_shard <= size and not node.latest_sum:
        store(base, "it is small")
