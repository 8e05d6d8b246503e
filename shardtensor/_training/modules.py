"""Making a module ready for sharded inputs."""

from __future__ import annotations

import itertools
import zlib
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardtensor._base.context import local_work, set_up
from shardtensor._base.errors import ShardingError
from shardtensor._communication.movement import from_first_rank
from shardtensor._dispatch.gradients import watch_parameters
from shardtensor._layout.grid import Grid
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._training import activations  # noqa: F401  (it adapts save_on_cpu)
from shardtensor._training.sharded_weights import adopt

M = TypeVar("M", bound=nn.Module)


def sync_module_over_mesh(module: M, mesh: DeviceMesh) -> M:
    """Give every rank of the mesh the parameters and buffers of its first rank, in place.

    Of those that are themselves sharded, each rank keeps its own piece. Modules that differ in
    structure raise on every rank.
    """
    grid = Grid.of(mesh)
    named = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    tensors = {name: tensor for name, tensor in named.items() if not isinstance(tensor, ShardTensor)}
    outlines = grid.all_objects(
        [(name, tuple(t.shape), t.dtype, t.requires_grad, t.is_meta) for name, t in tensors.items()]
    )
    for rank, outline in zip(grid.global_ranks, outlines, strict=True):
        for first, theirs in itertools.zip_longest(outlines[0], outline):
            if first != theirs:
                raise ShardingError(
                    f"The module differs between ranks: (name, shape, dtype, requires_grad, is_meta) is {first} on "
                    f"rank {grid.global_ranks[0]} and {theirs} on rank {rank}. Build it in the same way on all of them."
                )
    with torch.no_grad(), local_work():
        for tensor in _repeated_pieces({name: t for name, t in tensors.items() if not t.is_meta}, grid):
            stored = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]  # if expanded
            stored.copy_(from_first_rank(stored, grid))
    return module


def _repeated_pieces(tensors: dict[str, Tensor], grid: Grid) -> list[Tensor]:
    """The local tensors that stand for the same values on every rank, as with FSDP over the data axis."""
    places = grid.all_objects({name: _place(tensor) for name, tensor in tensors.items()})
    repeated, mixed = [], {}
    for name, tensor in tensors.items():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        distinct = len({theirs[name] for theirs in places})
        if distinct == grid.size:
            continue
        if distinct == 1:
            repeated.append(local)
        else:
            mixed[name] = zlib.crc32(local.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    checksums = grid.all_objects(mixed) if mixed else []
    for name in mixed:
        pieces = {(place[name], checksum[name]) for place, checksum in zip(places, checksums, strict=True)}
        if len(pieces) > len({place for place, _ in pieces}):
            raise ShardingError(
                f"Ranks that hold the same piece of {name} have different values. "
                "Call sync_module_over_mesh before sharding the weights."
            )
    return repeated


def _place(tensor: Tensor) -> tuple[int, ...]:
    """Which piece of the tensor this rank holds."""
    if not isinstance(tensor, DTensor):
        return ()
    coordinate = tensor.device_mesh.get_coordinate() or ()
    return tuple(i for i, placement in zip(coordinate, tensor.placements, strict=False) if not placement.is_replicate())


def prepare(module: M, mesh: DeviceMesh) -> M:
    """Make a module ready for inputs that are sharded on ``mesh``, in place, and return it.

    Its weights become equal on the mesh, and each parameter gets a hook that makes its gradient
    plain and complete. No class or source is changed. Calling it again is harmless.

    It may come before or after ``fully_shard`` and ``DistributedDataParallel``.

    Call it after ``parallelize_module``: those layers then gather their weights for each call, and
    take and return whole features, as in the unsharded model.
    """
    sync_module_over_mesh(module, mesh)
    adopt(module, Grid.of(mesh))
    set_up()
    watch_parameters(module)
    return module
