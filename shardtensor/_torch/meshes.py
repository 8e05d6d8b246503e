"""Private parts of ``DeviceMesh``."""

from __future__ import annotations

from torch.distributed.device_mesh import DeviceMesh

_STREAMS_ALONE = "_shardtensor_streams_alone"


def let_stream_alone(root: DeviceMesh) -> None:
    """Mark a root mesh, so that its slices of one rank hold ShardTensors too."""
    setattr(root, _STREAMS_ALONE, True)


def is_plain_slice(mesh: DeviceMesh) -> bool:
    """Whether it is one rank, sliced from an unmarked mesh with more axes."""
    root = mesh._get_root_mesh()
    return mesh.size() == 1 and root.ndim > mesh.ndim and not hasattr(root, _STREAMS_ALONE)
