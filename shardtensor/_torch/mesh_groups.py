"""The process groups behind device meshes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.distributed_c10d import _world


def mesh_axes() -> list[tuple[str, tuple[int, ...]]]:
    """The name and the ranks of each mesh axis that this rank is on."""
    groups = [(group, _world.pg_group_ranks[group]) for group in _world.pg_map]
    return sorted({(group.group_desc, tuple(ranks)) for group, ranks in groups if group.group_desc.startswith("mesh_")})


def group_of(ranks: Sequence[int]) -> dist.ProcessGroup:
    """The oldest group of exactly these ranks that has the default group's backend, or else a new one.

    Only these ranks need to call it.
    """
    for group, members in _world.pg_group_ranks.items():
        is_group = isinstance(group, dist.ProcessGroup) and sorted(members) == sorted(ranks)
        if is_group and dist.get_backend(group) == dist.get_backend():
            return group
    world: Any = dist.group.WORLD
    # A world that is bound to a device makes groups by splitting its communicator, which waits for every rank.
    device, world.bound_device_id = world.bound_device_id, None
    # Torch's name for the group depends on how many others this rank is in, and the members meet by that name.
    name = distributed_c10d._hash_ranks_to_str
    try:
        distributed_c10d._hash_ranks_to_str = lambda ranks: hashlib.sha256(str(ranks).encode()).hexdigest()[:40]
        return dist.new_group(sorted(ranks), use_local_synchronization=True)
    finally:
        world.bound_device_id, distributed_c10d._hash_ranks_to_str = device, name
