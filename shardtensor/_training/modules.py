"""Making a module ready for sharded inputs."""

from __future__ import annotations

import hashlib
import itertools
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardtensor._base.context import local_work, set_up
from shardtensor._base.errors import ShardingError
from shardtensor._collectives import transport
from shardtensor._layout.grid import Grid
from shardtensor._tensor.gradients import watch_parameters
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._training import activations  # noqa: F401  (it adapts save_on_cpu)
from shardtensor._training.sharded_weights import adopt

M = TypeVar("M", bound=nn.Module)

#: Weights are read and sent in parts of this many bytes, so that a large one needs no second copy.
_PART = 2**24


def sync_module_over_mesh(module: M, mesh: DeviceMesh) -> M:
    """Give every rank of the mesh the parameters and buffers of its first rank, in place.

    The ranks compare digests, and only tensors that differ are sent. Of those that are themselves sharded,
    each rank keeps its own piece. Modules that differ in structure raise on every rank.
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
    if grid.size == 1 or dist.get_backend(grid.group) == "fake":  # In `plan`, one rank stands for all.
        return module
    with torch.no_grad(), local_work():
        pieces = _repeated_pieces({name: t for name, t in tensors.items() if not t.is_meta}, grid)
        stored = [piece.data[tuple(slice(None if step else 1) for step in piece.stride())] for piece in pieces]
        digests = grid.all_objects([_digest(tensor) for tensor in stored])
        for tensor, each_rank in zip(stored, zip(*digests, strict=True), strict=True):
            if stale := [rank for rank, digest in enumerate(each_rank) if digest != each_rank[0]]:
                _spread(tensor, stale, grid)
    return module


def _bytes_of(tensor: Tensor) -> Tensor:
    """The elements in order, as bytes. It is a view if the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for part in _bytes_of(tensor).split(_PART):
        digest.update(part.cpu().numpy().data)
    return digest.digest()


def _spread(tensor: Tensor, stale: list[int], grid: Grid) -> None:
    """Overwrite the tensor on the stale ranks. In each round, every rank that has it serves one that has not."""
    data = _bytes_of(tensor)
    holders, waiting = [rank for rank in range(grid.size) if rank not in stale], stale
    while waiting:
        served, waiting = waiting[: len(holders)], waiting[len(holders) :]
        links = list(zip(holders, served, strict=False))
        for part in data.split(_PART):
            sent = [len(part) * ((grid.rank, peer) in links) for peer in grid.group_order]
            received = [len(part) * ((peer, grid.rank) in links) for peer in grid.group_order]
            arrived = transport.all_to_all(grid, part[: sum(sent)].to(grid.device), received, sent)()
            if any(received):
                part.copy_(arrived)
        holders += served
    if grid.rank in stale and data.data_ptr() != tensor.data_ptr():
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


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
            mixed[name] = _digest(local)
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
    transport.expect_domain(Grid.of(mesh))
    set_up()
    watch_parameters(module)
    return module
