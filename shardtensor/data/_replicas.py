"""What differs between replicas and not within a domain: the order of samples, and the noise."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler

from shardtensor._base import random_state as _random_state
from shardtensor._base.context import local_work
from shardtensor._layout.grid import Grid


def seed_replica(seed: int, data_mesh: DeviceMesh) -> None:
    """Seed Python, NumPy and torch alike on a domain's ranks, and differently on each replica.

    The first replica gets ``seed`` itself, so it draws what one process would. Call it after building the model.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}.")
    _random_state.seed_all(seed, Grid.of(data_mesh).rank)


class ReplicaSampler(DistributedSampler[int]):
    """Deals a dataset's indices out to the replicas, so that a domain's ranks all get the same ones.

    An epoch's order depends on ``seed`` and the epoch, and not on the mesh. Every replica gets as many indices:
    the last round is filled up from the start of the epoch, or dropped with ``drop_last``.
    """

    def __init__(
        self, dataset: Sized, data_mesh: DeviceMesh, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False
    ) -> None:
        grid = Grid.of(data_mesh)
        indexed: Any = dataset
        super().__init__(indexed, grid.size, grid.rank, shuffle, seed, drop_last)
        self._length, self._start = len(dataset), 0

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch. To resume within it, ``start`` is how many samples all replicas together have used."""
        if not 0 <= start <= self._length:
            raise ValueError(f"start={start} is not within an epoch, which has {self._length} samples.")
        self.epoch, self._start = epoch, start

    def __len__(self) -> int:
        rounds, rest = divmod(self._length - self._start, self.num_replicas)
        return rounds + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[int]:
        order: Any = range(self._length)
        if self.shuffle:
            with local_work():
                generator = torch.Generator().manual_seed(self.seed + self.epoch)
                order = torch.randperm(self._length, generator=generator, device="cpu").tolist()
        places = (self._start + self.rank + turn * self.num_replicas for turn in range(len(self)))
        return iter([order[place % self._length] for place in places])
