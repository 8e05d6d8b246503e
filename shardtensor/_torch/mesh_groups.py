"""The process groups that torch has made for device meshes."""

from __future__ import annotations

from torch.distributed.distributed_c10d import _world


def mesh_axes() -> list[tuple[str, tuple[int, ...]]]:
    """The name and the ranks of each mesh axis that this rank is on."""
    groups = [(group, _world.pg_group_ranks[group]) for group in _world.pg_map]
    return sorted({(group.group_desc, tuple(ranks)) for group, ranks in groups if group.group_desc.startswith("mesh_")})
