"""What the library knows about one mesh: its ranks and their process group."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._collectives import transport
from shardtensor._collectives.ledger import Ledger
from shardtensor._layout.cuts import Cut
from shardtensor._layout.domain import current
from shardtensor._torch.mesh_groups import group_of
from shardtensor._torch.meshes import is_plain_slice
from shardtensor._torch.tracing import is_tracing

T = TypeVar("T")

#: Below this many bytes, holding a tensor whole on every rank is not worth a warning or a collective.
LARGE = 2**20

_grids: dict[tuple[DeviceMesh, object, bool], Grid] = {}


class Grid:
    """The library's view of a DeviceMesh. There is one per mesh, and its ranks are numbered row-major."""

    def __init__(self, mesh: DeviceMesh) -> None:
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ShardingError(f"Rank {dist.get_rank()} is not part of {mesh}. Pass the sub-mesh that holds it.")
        self.mesh = mesh
        self.shape = tuple(mesh.shape)
        self.names = mesh.mesh_dim_names or tuple(f"axis {axis}" for axis in range(mesh.ndim))
        self.global_ranks: list[int] = mesh.mesh.flatten().tolist()
        self.coordinates = list(itertools.product(*map(range, self.shape)))
        self.coordinate = tuple(coordinate)
        self.rank = self.coordinates.index(self.coordinate)
        self.size = len(self.coordinates)
        self.ledger = Ledger()

    def __deepcopy__(self, memo: object) -> Grid:
        return self

    @staticmethod
    def of(mesh: DeviceMesh) -> Grid:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"Expected a DeviceMesh, such as init_meshes(...).domain, not {type(mesh).__name__}.")
        # Autograd orders nodes by a counter of the thread that made them. With a thread of its own for the device, the
        # order of collectives would depend on how far each rank's counters, and its host's part of the graph, had got.
        torch.autograd.set_multithreading_enabled(False)
        key = (mesh, dist.group.WORLD, is_plain_slice(mesh))  # Meshes compare equal whatever their roots.
        if key not in _grids:
            for stale in [old for old in _grids if old[1] is not dist.group.WORLD]:
                del _grids[stale]
            with local_work():
                _grids[key] = Grid(mesh)
        return _grids[key]

    @cached_property
    def is_off(self) -> bool:
        """Whether a run must be that of plain PyTorch: on a job's domain mesh of one rank, unless it streams alone."""
        return is_plain_slice(self.mesh)

    @cached_property
    def device(self) -> torch.device:
        return torch.empty(0, device=self.mesh.device_type).device

    @cached_property
    def group(self) -> dist.ProcessGroup:
        if len(self.shape) == 1:
            return self.mesh.get_group(0)
        return group_of(self.global_ranks)  # Other sub-meshes may never get here.

    @cached_property
    def group_order(self) -> list[int]:
        """The mesh's ranks in the order in which the group numbers them."""
        return [self.global_ranks.index(rank) for rank in dist.get_process_group_ranks(self.group)]

    def rank_of(self, global_rank: int, role: str) -> int:
        if global_rank not in self.global_ranks:
            raise ShardingError(f"{role}={global_rank} is not on the mesh. Pass one of {self.global_ranks}.")
        return self.global_ranks.index(global_rank)

    def sides(self, axes: Iterable[int]) -> dict[int, int]:
        return {axis: self.shape[axis] for axis in axes}

    def cut(self, axes: Sequence[int], length: int) -> Cut:
        """The cut for a dim of this length on these axes: that of the block's sample, or else a balanced one."""
        return current.domain.cut(self.sides(axes), length)

    def all_objects(self, ours: T) -> list[T]:
        if self.size == 1:
            return [ours]
        everyone = transport.all_objects(self, ours)
        return [everyone[self.group_order.index(rank)] for rank in range(self.size)]

    def agree(self, work: Callable[[], T]) -> T:
        """Run local work that may fail on some ranks only, and raise the first failure on all."""
        if self.size == 1 or is_tracing():
            return work()
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        with local_work():
            failed = torch.full((self.size,), failure is not None, dtype=torch.uint8, device=self.device)
            if not transport.all_to_all(self, failed, [1] * self.size, [1] * self.size)().any():
                return result
        first = next(error for error in self.all_objects(failure and _portable(failure)) if error)
        raise first from failure


def forget_plain_operands() -> None:
    for grid in _grids.values():
        grid.ledger.forget()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return ShardingError(f"{type(error).__name__}: {error}")
