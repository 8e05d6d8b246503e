"""Between tensors and the nodes of the lazy graph, below autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardtensor._base.context import defers_sums
from shardtensor._communication import opaque
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, traffic
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import dense_strides
from shardtensor._lazy import policy, views
from shardtensor._lazy.blocks import open_sums
from shardtensor._lazy.evaluation import prepare, shard, store
from shardtensor._lazy.nodes import Collective, Dims, Node, Op, Recorded, Sum, Term, leaf
from shardtensor._tensor.local import assemble, fetch, owned
from shardtensor._tensor.shards import Shards, same_shards
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.compiling import is_recording

MOVE = Recorded("move")


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, ShardTensor) and tensor._shards.is_lazy


def is_deferred(tensor: object) -> bool:
    """Whether it comes from a product that a later one may fuse with."""
    return isinstance(tensor, ShardTensor) and tensor._shards.is_deferred


def node_of(tensor: Tensor, spec: ShardTensorSpec, defers_move: bool = False) -> Node:
    """The tensor's present value under ``spec``. A node made from it must be settled or protected at once."""
    if not isinstance(tensor, ShardTensor) or not tensor._shards.is_followed or 0 in spec.shape:
        node = leaf(fetch(tensor, spec).detach(), spec, is_volatile=True)
        stored = math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        node.size = node.widest = min(node.size, stored * node.dtype.itemsize)
        return node
    shards = tensor._shards
    node = shards.node()
    if same_shards(node.spec, spec):
        return views.rearranged(node, tuple(range(len(spec.shape))), spec)
    if not node.is_stored and (moved := node.moved(spec)):
        return moved
    if views.Narrowed.suits(node.spec, spec):
        return views.Narrowed(node, spec, MOVE)
    if defers_move and policy.is_enabled():
        return shards.remembered(spec, lambda: _Moved([node], spec, node.dtype, MOVE))
    moved = leaf(fetch(tensor, spec), spec, is_volatile=not traffic(node.spec, spec))
    moved.copies = dict(moved.leaves)
    return moved


class _Moved(Collective):
    def compute(self) -> Tensor:
        local = shard(self.inputs[0], "it is sent to other ranks")
        return owned(move(local, self.inputs[0].spec, self.spec), local)


def tensor_of(node: Node, strides: Sequence[int] | None = None) -> ShardTensor:
    """A new tensor with this value, and by default contiguous."""
    shards = Shards.of_node(node, tuple(dense_strides(node.spec.shape) if strides is None else strides))
    if is_recording() and node.is_deferred:  # A graph must know from its first pass that it may hold ordered ops.
        opaque.record(lambda _: [], shards.stored)
    return ShardTensor(shards)


def settled(node: Node, strides: Sequence[int] | None = None) -> ShardTensor:
    """A tensor for a new node, which is computed now if the policy says so."""
    tensor = tensor_of(node, strides)
    tensor._shards.settle()
    return tensor


def borrowed(node: Node) -> ShardTensor:
    """A tensor that keeps a node's value alive and can be read, but not written to."""
    return ShardTensor(Shards.of_node(node, dense_strides(node.spec.shape), is_borrowed=True))


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    op, dims = torch.ops.aten._to_copy.default, [tuple(range(len(node.shape)))]
    return Op(functools.partial(op, dtype=dtype), [node], dims, node.spec, dtype, Recorded(op), is_fusable=True)


def summed(
    term: Term,
    dims: Dims,
    spec: ShardTensorSpec,
    dtype: torch.dtype,
    order: Sequence[int] | None = None,
    target: ShardTensorSpec | None = None,
) -> ShardTensor:
    """The sum of a term's blocks over all ranks, whose own sums have the layout ``spec``.

    In backward, a small one waits for a pass that visits those blocks anyway, and the sum over ranks waits too.
    """
    prepare(term)
    # A rank's part of a float16 sum may overflow where the whole does not.
    can_wait = defers_sums() and dtype.is_floating_point and dtype != torch.float16
    total = Sum(term, dims, spec, dtype if can_wait or not spec.partial else accumulation_dtype(dtype))
    tensor = tensor_of(total, dense_strides(spec.shape, order))
    can_ride = any(not views.base_of(source).is_stored for source in term.inputs) and not is_recording()
    if can_wait and can_ride and policy.is_enabled() and total.size < term.widest:
        policy.protect(term)
        open_sums.add(total)
        return tensor
    local = store(total, "it is a sum over positions")
    if can_wait or not spec.partial:
        return tensor
    target = target or spec.summed
    return assemble(move(local, spec, target, total.order).to(dtype), target, order)
