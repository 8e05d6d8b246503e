"""Parameters that are themselves sharded on the domain, such as a position table.

DDP and FSDP2 cannot hold them. Their gradients are averaged here, over the ranks that hold the same shard.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.hooks import unserializable_hook

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import leaves
from shardtensor._collectives import ledger
from shardtensor._communication.movement import from_first_rank, start_sum
from shardtensor._layout.grid import Grid
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import autograd
from shardtensor._torch.mesh_groups import group_of
from shardtensor._training import sums


def sharded_tensors(module: nn.Module, remove_duplicate: bool = True) -> dict[str, ShardTensor]:
    named = itertools.chain(
        module.named_parameters(remove_duplicate=remove_duplicate),
        module.named_buffers(remove_duplicate=remove_duplicate),
    )
    return {name: tensor for name, tensor in named if isinstance(tensor, ShardTensor)}


def grid_of_group(group: dist.ProcessGroup, device_type: str) -> Grid:
    with local_work():
        return Grid.of(DeviceMesh.from_group(group, device_type))


def on_backward_through(outputs: Any, hook: Callable[[], None]) -> None:
    """Call ``hook`` whenever a backward pass that fills ``grad`` reaches one of the tensors in ``outputs``."""
    for output in leaves(outputs):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: hook() if autograd.is_full_backward() else None)


class Replicas:
    """A module's sharded tensors, and for each, the ranks of the wrapper that hold the same shard."""

    def __init__(
        self, tensors: Mapping[str, ShardTensor], wrapper: Grid, syncs: Callable[[], bool] = lambda: True
    ) -> None:
        #: Asked when backward ends, as FSDP2's switch may be set after forward.
        self._syncs = syncs
        self._peers = [(tensor, _same_piece(name, tensor, wrapper)) for name, tensor in tensors.items()]
        self._is_due = False
        self._hooked: set[int] = set()

    def copy_first(self) -> None:
        with local_work(), torch.no_grad():
            for tensor, peers in self._peers:
                with tensor._shards.writing(tensor.spec) as local:
                    local.copy_(from_first_rank(local, peers))

    def expect_backward(self, outputs: Any) -> None:
        """Average at the end of the next backward pass, even if this replica's sample used none of the tensors."""
        self._is_due = True
        on_backward_through(outputs, self._schedule)
        for tensor, _ in self._peers:
            if tensor.requires_grad and id(tensor) not in self._hooked:
                self._hooked.add(id(tensor))
                tensor.register_post_accumulate_grad_hook(unserializable_hook(lambda _: self._schedule()))

    def _schedule(self) -> None:
        if self._is_due:
            self._is_due = False
            autograd.after_backward(self._average)

    def _average(self) -> None:
        # Replicas have samples of their own, so their backward passes are not compared.
        with local_work(), torch.no_grad(), ledger.separate_step():
            for tensor, peers in self._peers:
                if tensor.requires_grad and peers.size > 1 and self._syncs():
                    _average_gradient(tensor, peers)


def _average_gradient(tensor: ShardTensor, peers: Grid) -> None:
    users = start_sum(torch.full((1,), int(tensor.grad is not None), device=peers.device), peers)()
    if tensor.grad is None:
        if not users.item():
            return
        tensor.grad = torch.zeros_like(tensor)
    assert isinstance(tensor.grad, ShardTensor)
    with tensor.grad._shards.writing(tensor.spec) as local:
        flat = local.reshape(-1)
        sums.average_(flat, peers)
        if not _torch.shares_memory(flat, local):
            local.copy_(flat.view(local.shape))


def _same_piece(name: str, tensor: ShardTensor, wrapper: Grid) -> Grid:
    spec = tensor.spec
    everyone = wrapper.all_objects((spec.grid.rank, (spec.shape, spec.cuts), f"{spec.shape}, {spec.describe()}"))
    if len({layout for _, layout, _ in everyone}) > 1:
        raise ShardingError(
            f"The replicas of {name} differ in shape or cuts: {sorted({words for *_, words in everyone})}. "
            "Scatter it in the same way on every domain."
        )
    ranks = [rank for rank, (at, *_) in zip(wrapper.global_ranks, everyone, strict=True) if at == spec.grid.rank]
    if len(ranks) == wrapper.size:
        return wrapper
    return grid_of_group(group_of(ranks), spec.mesh.device_type)
