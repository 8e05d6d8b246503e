"""``torch.distributed`` calls, which mean what they would if each rank passed the whole, plain tensor.

Whole values travel, so the peers may hold any layout or a plain tensor. The exception is a large tensor in a
group of replicas: the members compare layouts first, and then each sends only its shard.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import local_kernel
from shardtensor._base.errors import ShardingError, user_line
from shardtensor._communication.movement import move
from shardtensor._dispatch.call import Call, map_tensors, tensors_in
from shardtensor._dispatch.fallback import report_gather
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import describe, fetch, grid_of, owned, spec_of
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload, collectives

#: Ops that give every member of the group the same result, by the start of their names.
_SAME_RESULT = ("allreduce", "all_reduce", "broadcast", "allgather", "_allgather", "all_gather")
#: Ops that read what they write to.
_IN_PLACE = ("allreduce", "all_reduce", "broadcast")
#: Ops in which an element only meets those at the same index of equally shaped tensors.
_ELEMENTWISE = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "reduce_",
    "allgather_",
    "allgather_coalesced_",
    "gather_",
    "scatter_",
)
_RECEIVES = ("recv_", "recv_any_source_")

Layouts = dict[tuple[int, ...], ShardTensorSpec]


def _is_spread(tensor: Tensor) -> bool:
    """Whether it takes several ranks to hold it. A view may be whole on each, and still be part of such a tensor."""
    if not isinstance(tensor, ShardTensor) or tensor._shards.spec.grid.size == 1:
        return False
    return bool(tensor._shards.spec.cut_axes or tensor._shards.is_indirect)


class _DistributedCall:
    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs, self.name = op, args, kwargs, op.overloadpacket.__name__
        schema = _torch.schema(op).arguments
        self.named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        self.group = collectives.group_in(self.named)
        self.tensors = tensors_in([*args, *kwargs.values()])
        self.grid = grid_of(op, self.tensors)
        self.cut = list(filter(_is_spread, self.tensors))
        self.is_functional = op.namespace != "c10d"
        if self.is_functional and self.name != "irecv":
            self.written = tensors_in([self.named[each.name] for each in schema if each.is_write])
        else:  # These schemas do not say what they write to.
            self.written = [] if self.name == "send" else tensors_in(args[0])
        members = dist.get_process_group_ranks(self.group)
        peer = self.named.get("dst", self.named.get("src")) if self.name in ("send", "isend", *_RECEIVES) else None
        peers = members if peer is None else [members[peer]]
        #: Whether the call involves other ranks of the tensor's own mesh.
        self.is_within_mesh = any(rank in self.grid.global_ranks and rank != dist.get_rank() for rank in peers)

    def refuse_unless_possible(self) -> None:
        is_batched = self.name in ("irecv", "batch_p2p_ops") or (
            self.name in _RECEIVES and collectives.is_coalescing(self.group)
        )
        if self.name == "batch_p2p_ops" or (self.cut and is_batched):
            cause = "cannot receive into a sharded tensor in a batch or in a compiled graph"
        elif self.cut and self.is_within_mesh and not self.name.startswith(_SAME_RESULT):
            cause = "treats the ranks of one mesh differently, but they hold a sharded tensor together"
        else:
            return
        raise ShardingError(
            f"torch.distributed's {self.name.strip('_')} {cause}\n"
            f"  tensor: {describe((self.cut or self.tensors)[0])}\n  at {user_line()}\n"
            "Pass .to_local() for this rank's piece, or call .full_tensor() on every rank and pass that."
        )

    def shared_layouts(self) -> Layouts:
        """For each shape, the first member's layout, if all members can work on their shards under that."""
        is_large = any(tensor.nbytes >= LARGE for tensor in self.tensors)
        if self.is_functional or self.name not in _ELEMENTWISE or self.is_within_mesh or not is_large:
            return {}
        grid, specs = self.grid, [spec_of(tensor, self.grid).summed for tensor in self.tensors]
        cuts = {spec.shape: [cut and dataclasses.astuple(cut) for cut in spec.cuts] for spec in specs}
        place = (grid.shape, grid.coordinate, sorted(cuts)) if len(self.cut) == len(self.tensors) else None
        everyone: list[Any] = [(place, cuts)] * self.group.size()
        if dist.get_backend(self.group) != "fake":
            dist.all_gather_object(everyone, (place, cuts), self.group)
        fits = all(theirs == place for theirs, _ in everyone)
        if place is None or not all(grid.all_objects(fits)):
            return {}
        return {
            shape: ShardTensorSpec(grid, shape, tuple(cut and Cut(*cut) for cut in first))
            for shape, first in everyone[0][1].items()
        }

    def run(self) -> Any:
        self.refuse_unless_possible()
        layouts = self.shared_layouts()
        stores: list[Callable[[], None]] = []
        buffers: dict[int, Tensor] = {}
        for tensor in self.tensors:
            if isinstance(tensor, ShardTensor) and id(tensor) not in buffers:
                spec = layouts.get(tensor.shape) or ShardTensorSpec.whole(self.grid, tensor.shape)
                buffers[id(tensor)] = self._buffer(tensor, spec, stores)

        def plain(value: Any) -> Any:
            return map_tensors(lambda tensor: buffers.get(id(tensor), tensor), value)

        result = self.op(*plain(self.args), **{name: plain(value) for name, value in self.kwargs.items()})
        if stores and self.name in _RECEIVES:  # Waiting now could block the send that the peer is waiting for.
            return _Receive(collectives.work_in(result), stores).boxed()
        if self.is_functional and self.written:
            map_tensors(_torch.wait, result)
        elif stores and (work := collectives.work_in(result)):
            work.wait()
        for store in stores:
            store()
        originals = {id(plain(tensor)): tensor for tensor in self.written}
        return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)

    def _buffer(self, tensor: ShardTensor, spec: ShardTensorSpec, stores: list[Callable[[], None]]) -> Tensor:
        """The plain tensor that stands for ``tensor`` in the call. ``stores`` gets the way back, if one is needed."""
        shards = tensor._shards
        if not spec.cut_axes:
            report_gather(Call(self.op, (tensor,), {}, self.grid), tensor, spec, is_routine=True)
        if not any(tensor is written for written in self.written):
            return fetch(tensor, spec).contiguous()
        if shards.spec == spec and not shards.is_indirect:
            with shards.writing(spec) as local:
                if local.is_contiguous():
                    return local
        is_read = self.name.startswith(_IN_PLACE) or self.name == "reduce_"
        if is_read or sum(tensor is other for other in self.tensors) > 1:
            buffer = owned(fetch(tensor, spec).contiguous(), tensor)
        else:
            buffer = torch.empty(spec.local_shape, dtype=tensor.dtype, device=tensor.device)
        stores.append(functools.partial(_store, tensor, buffer, spec))
        return buffer


def _store(tensor: ShardTensor, buffer: Tensor, spec: ShardTensorSpec) -> None:
    own = tensor._shards.spec.summed
    with local_kernel(), torch.no_grad(), tensor._shards.writing(own) as local:
        local.copy_(move(buffer, spec, own))


class _Receive(dist.Work):
    """A receive into a buffer, which waiting copies to the sharded tensor."""

    #: Torch keeps only the C++ half of a ``Work`` alive.
    _unfinished: ClassVar[set[_Receive]] = set()

    def __init__(self, work: Any, stores: list[Callable[[], None]]) -> None:
        super().__init__()
        self._work, self._stores = work, stores
        self._unfinished.add(self)

    def wait(self, *timeout: Any, **named: Any) -> bool:
        if self in self._unfinished:
            self._work.wait(*timeout, **named)
            self._finish()
        return True

    def is_completed(self) -> bool:
        if self in self._unfinished and self._work.is_completed():
            self.wait()
        return self not in self._unfinished

    def _finish(self) -> None:
        self._unfinished.remove(self)
        while self._stores:
            self._stores.pop()()

    def _source_rank(self) -> int:
        return self._work._source_rank()


def _handle(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with local_kernel():
        return _DistributedCall(op, args, kwargs).run()


for _op in collectives.all_ops():
    ShardTensor.register_dispatch_handler(_op, functools.partial(_handle, _op))
ShardTensor.register_dispatch_handler(torch.ops._c10d_functional.wait_tensor.default, lambda finished: finished)
