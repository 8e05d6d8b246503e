"""Computing values on other ranks from their leaves, where those are fewer bytes to send than the values."""

from __future__ import annotations

from collections.abc import Sequence

from shardtensor._communication.movement import traffic
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy.nodes import Constant, Node
from shardtensor._lazy.views import Rearranged

Layouts = dict[Node, ShardTensorSpec]


def bytes_sent(layouts: Layouts) -> int:
    return sum(traffic(node.spec, spec) * node.dtype.itemsize for node, spec in layouts.items())


def cheaper_leaves(wanted: Sequence[tuple[Node, ShardTensorSpec]]) -> Layouts | None:
    """The layouts in which the leaves give the nodes in the layouts that are wanted, if sending them is cheaper.

    Triangle attention so moves the pair tensor, and not its queries, keys and values.
    """
    direct, layouts = bytes_sent(dict(wanted)), Layouts()
    if not direct or not all(_follow(node, spec, layouts) for node, spec in wanted):
        return None
    leaves = {node: spec for node, spec in layouts.items() if _is_leaf(node)}
    return leaves if leaves and bytes_sent(leaves) < direct else None


def _is_leaf(node: Node) -> bool:
    """Whether every rank has the value: for good, or held for the length of a product."""
    return node.is_stored or (node.is_open and node.value is not None)


def _follow(node: Node, spec: ShardTensorSpec, layouts: Layouts) -> bool:
    """Give each node of the graph the cuts of the dims that it follows. False if some node can have no such layout."""
    if node in layouts or _is_leaf(node):
        return layouts.setdefault(node, spec) == spec
    layouts[node] = spec
    if not node.is_open or node.spec.partial or (followed := node.input_dims()) is None:
        return False
    separable = {dim for dims in followed for dim in dims}
    if not isinstance(node, Constant | Rearranged) and any(
        cut and d not in separable for d, cut in enumerate(spec.cuts)
    ):
        return False
    for source, dims in zip(node.inputs, followed, strict=True):
        if any(cut and dim is None for cut, dim in zip(source.spec.cuts, dims, strict=True)):
            return False
        cuts = tuple(None if dim is None else spec.cuts[dim] for dim in dims)
        if not _follow(source, ShardTensorSpec(spec.grid, source.spec.shape, cuts), layouts):
            return False
    return True
