"""The random state of every replica, as an entry of a checkpoint."""

from __future__ import annotations

import pickle
import zlib
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base import random_state as _random_state
from shardtensor._layout.grid import Grid


class RandomState:
    """Saves and restores the global generators of Python, NumPy and torch, for each replica of the data mesh.

    Every rank of a domain gets its replica's state, so the domain's shape may change. A replica that the saved
    run did not have is seeded from the saved states. With no mesh, this process is the only replica.
    """

    def __init__(self, data_mesh: DeviceMesh | None = None) -> None:
        self._grid = None if data_mesh is None else Grid.of(data_mesh)

    def state_dict(self) -> dict[str, Any]:
        """Every rank of the data mesh must call it."""
        ours = _random_state.capture(self._device())
        return {"replicas": pickle.dumps(self._grid.all_objects(ours) if self._grid else [ours])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        replicas, replica = pickle.loads(state["replicas"]), self._grid.rank if self._grid else 0
        # This also seeds a device that the saved run did not have.
        _random_state.seed_all(zlib.crc32(state["replicas"]), replica)
        if replica < len(replicas):
            _random_state.restore(replicas[replica], self._device())

    def _device(self) -> Any:
        if self._grid:
            return self._grid.device
        return torch.accelerator.current_accelerator(check_available=True)
