"""Torch's ``save_on_cpu``, and so its ``offload_wrapper``, made to move each rank's shard and not the whole tensor.

With pinned memory it allocates by the tensor's shape, which no subclass can intercept. Hence the patch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import wrapt
from torch import Tensor
from torch.autograd.graph import save_on_cpu

from shardtensor._base.context import local_work
from shardtensor._layout.strides import in_order, order_of
from shardtensor._lazy.evaluation import computed_once
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor


class _SavedShard:
    def __init__(self, shards: Shards, packed: Any) -> None:
        self.spec, self.strides, self.declared_partial = shards.spec, shards.strides, shards.declared_partial
        self.packed = packed


def _pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    with local_work():
        if not isinstance(tensor, ShardTensor):
            return pack(tensor)
        shards = tensor._shards
        if shards.is_indirect or shards.is_deferred or 0 in shards.strides:  # A copy would only add memory.
            return tensor.detach()
        return _SavedShard(
            shards, pack(computed_once(shards.node()) if shards.is_lazy and shards.is_followed else shards.read())
        )


def _unpack(unpack: Callable[[Any], Tensor], saved: Any) -> Tensor:
    if not isinstance(saved, _SavedShard):
        return saved if isinstance(saved, ShardTensor) else unpack(saved)
    with local_work():
        shards = Shards(in_order(unpack(saved.packed), order_of(saved.strides)), saved.spec, saved.strides)
    shards.declared_partial = saved.declared_partial
    return ShardTensor(shards)


def _init(original: Callable[..., None], hooks: save_on_cpu, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    hooks.pack_hook = functools.partial(_pack, hooks.pack_hook)
    hooks.unpack_hook = functools.partial(_unpack, hooks.unpack_hook)


wrapt.wrap_function_wrapper(save_on_cpu, "__init__", _init)
