"""How a ShardTensor enters and leaves a compiled graph, and how an algorithm stays in one piece inside it."""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._collectives.ledger import running
from shardtensor._communication import opaque
from shardtensor._layout import strides
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.lineage import lineage_of, note_plain
from shardtensor._tensor.local import fetch, meet
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor, implements
from shardtensor._torch.compiling import (
    GraphBreak,
    around_graphs,
    has_recorded_backward,
    is_compiling,
    is_recording,
    keep_whole_under_ddp,
    mark_static,
    never_traced,
)
from shardtensor._torch.tracing import fake_mode_of, is_fake, is_tracing, outside_tracing

#: A graph refers to this process's jobs and groups, so no other process may find it in a cache.
_PROCESS = uuid.uuid4().hex

#: While a graph is traced: its inputs, and for each tensor, the aliases of it that are among the results.
_graph_inputs: weakref.WeakSet[Shards] = weakref.WeakSet()
_leaving: weakref.WeakKeyDictionary[Shards, weakref.WeakSet[Shards]] = weakref.WeakKeyDictionary()

never_traced("shardtensor")
keep_whole_under_ddp(ShardTensor)


class Layout(NamedTuple):
    """Everything about a ShardTensor except its shard. A graph serves only inputs with an equal one."""

    spec: ShardTensorSpec
    declared_partial: bool
    #: Whether the shard is a copy, so that writes to it would be lost.
    is_copy: bool


@implements("layout_of")
def layout_of(tensor: ShardTensor) -> Layout:
    shards = tensor._shards
    return Layout(shards.spec, shards.declared_partial, shards.is_indirect or shards.is_copy)


def wrap(local: Tensor, layout: Layout, global_strides: Sequence[int]) -> ShardTensor:
    shards = Shards(local, layout.spec, tuple(map(int, global_strides)))
    shards.declared_partial, shards.is_copy = layout.declared_partial, layout.is_copy and is_fake(local)
    shards.is_exposed = not is_fake(local)  # A graph's results may share memory in ways that only it knows.
    return ShardTensor(shards)


@implements("wrap")
def _unflatten(local: Tensor, layout: Layout, global_strides: Sequence[int]) -> ShardTensor:
    """An input of a graph that is being traced, or a result of one that has run."""
    tensor = wrap(local, layout, global_strides)
    if is_fake(local):
        _graph_inputs.add(tensor._shards)
    elif running.step is None and not (is_compiling() or _torch.in_backward()):
        tensor._shards.lineage = running.graph = hash((running.graph,))
    return tensor


def _run_graph(graph: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """A compiled graph's plain inputs meet no dispatch, and its results may be views that dispatch never made."""
    if is_tracing() or is_compiling() or _torch.in_backward():
        return graph(inputs)
    sharded = [each._shards for each in inputs if isinstance(each, ShardTensor)]
    if sharded and running.step is None:
        running.graph = hash(tuple(map(lineage_of, sharded)))
        plain = [each for each in inputs if type(each) in (Tensor, nn.Parameter)]
        note_plain(sharded[0].spec.grid, "a compiled graph", plain)
    results = graph(inputs)
    memory = {_torch.memory_identity(each._shards.stored) for each in results or () if isinstance(each, ShardTensor)}
    for shards in sharded:
        if _torch.memory_identity(shards.stored) in memory:
            shards.expose()
    return results


around_graphs(_run_graph)


def _keep_views_eager(shards: Shards) -> None:
    """A view whose elements lie on other ranks leaves a graph as a copy, which is wrong if its base is seen too."""
    root = shards.root
    leaving = _leaving.setdefault(root, weakref.WeakSet())
    leaving.add(shards)
    is_copied = any(each.is_indirect or (root.is_copy and each is not root) for each in leaving)
    if is_copied and (root in _graph_inputs or len(leaving) > 1):
        raise GraphBreak("a view whose elements lie on other ranks leaves the graph")


@implements("shard_for_graph")
def shard_for_graph(tensor: ShardTensor) -> Tensor:
    """The shard that a graph works on. Guards may read it any number of times, and the graph may write to it."""
    shards = tensor._shards
    if is_fake(shards.stored):
        if is_recording():
            _keep_views_eager(shards)
        if not shards.is_at_hand and is_recording() and has_recorded_backward():
            raise GraphBreak("a result that is computed only on demand leaves the graph")
        if shards.is_at_hand or is_recording():
            return shards.read()
        # Only the shape is looked at, and computing a deferred value would rule out its fusion.
        with fake_mode_of(shards.stored):
            return torch.empty(shards.spec.local_shape, dtype=shards.dtype, device=shards.device)
    with outside_tracing() if is_tracing() else local_work(), _torch.no_function_handlers():
        meet(tensor)
        watch(tensor)  # A leaf that only compiled code uses meets no dispatch.
        return mark_static(shards.lend())


@implements("as_tangent")
def as_tangent(grad: ShardTensor, layout: Layout | None = None) -> ShardTensor:
    """A gradient in the layout that a graph's backward was traced with, or else in one that it can be traced with."""
    layout = layout or Layout(grad._shards.spec.summed, False, False)
    local = strides.in_order(fetch(grad, layout.spec), grad._shards.order)
    return wrap(local, layout, strides.dense_strides(grad.shape, grad._shards.order))


@implements("cache_key")
def cache_key(tensor: ShardTensor) -> str:
    layout = layout_of(tensor)
    facts = layout, id(layout.spec.grid), layout.spec.cuts, tensor.stride(), tensor.dtype, tensor.requires_grad
    return f"{_PROCESS} {facts} {tensor._shards.stored.stride()}"


def as_one_op(function: Callable[..., Sequence[Tensor | None]], *tensors: Tensor) -> Sequence[Any]:
    """Call ``function(*tensors)`` below autograd. A compiled graph calls it as it is, without unrolling its loops.

    Its arguments and results may be sharded. It must not write to the arguments, nor hold tensors of its own.
    """
    if not is_recording():
        return function(*tensors)
    inputs = [_stand_in(tensor) for tensor in tensors]
    outputs: list[Any] = []

    def work(*shards: Tensor) -> list[Tensor]:
        results = function(*(rebuild(shard) for rebuild, shard in zip(inputs, shards, strict=True)))
        if not outputs:
            outputs.extend(each if each is None else (_stand_in(each), _spec(each)) for each in results)
        pairs = zip(results, outputs, strict=True)
        return [fetch(each, output[1]) if output[1] else each for each, output in pairs if each is not None]

    shards = iter(opaque.record(work, *(t._shards.read() if isinstance(t, ShardTensor) else t for t in tensors)))
    return [output and output[0](next(shards)) for output in outputs]


def check_values(check: Callable[..., object], *tensors: Tensor) -> None:
    """Call a function that raises on bad values. A compiled graph calls it each time it runs."""

    def run(*values: Tensor) -> list[Tensor]:
        if not is_tracing():
            check(*values)
        return []

    as_one_op(run, *tensors)


def _spec(tensor: Tensor) -> ShardTensorSpec | None:
    return tensor._shards.spec if isinstance(tensor, ShardTensor) else None


def _stand_in(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that wraps a shard as a tensor like this one."""
    if not isinstance(tensor, ShardTensor):
        return lambda shard: shard
    return functools.partial(wrap, layout=layout_of(tensor), global_strides=tensor._shards.strides)
