"""Wrappers that make a DataLoader yield sharded samples."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, DistributedSampler

from shardtensor._base import random_state as _random_state
from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._domain.outline import Dims, Policy
from shardtensor._domain.scatter import deal_sample, from_root
from shardtensor._layout.grid import Grid
from shardtensor.data._fetching import blaming, finishing, outline_batch, slice_batch
from shardtensor.data._readers import join_slices

_END = object()


class _Loader:
    def __init__(
        self,
        loader: Iterable[Any],
        mesh: DeviceMesh,
        dims: Dims | None = None,
        *,
        min_bytes: int | None = None,
    ) -> None:
        #: The loader that was given.
        self.loader: Any = loader
        self._grid = Grid.of(mesh)
        self._policy = Policy(self._grid.shape, dims, min_bytes)
        self._in_workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def sampler(self) -> Any:
        """The loader's sampler, on which trainers call ``set_epoch``."""
        return getattr(self.loader, "sampler", None)

    def _batches(self, finish: Callable[[Any, str], Any], lazily: bool = False) -> Iterator[Any]:
        """The batches that this rank reads itself. All that can fail happens within ``next``."""
        self._check_sampler()
        if isinstance(self.loader, DataLoader) and self._in_workers is None:  # Kept, for persistent workers.
            self._in_workers = finishing(self.loader, finish, lazily)
        with blaming("the first item of the loader"), local_work():
            in_workers = self._in_workers
            batches = (finish(batch, "") for batch in self.loader) if in_workers is None else iter(in_workers)
        for position in itertools.count():
            with blaming(f"item {position} of the loader"), local_work():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def _check_sampler(self) -> None:
        sampler = self.sampler
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas * self._grid.size > dist.get_world_size():
            raise ShardingError(
                f"The sampler deals the dataset out {sampler.num_replicas} ways, but a domain's {self._grid.size} "
                "ranks share each sample, so some would never be used. Use ReplicaSampler(dataset, meshes.data)."
            )


class ScatterLoader(_Loader):
    """Reads on the first rank of a domain, and scatters each batch as :func:`shardtensor.scatter_sample` does.

    Every rank wraps a ``DataLoader``, or any other iterable, but only the first runs its own, with its workers and
    prefetching. After each read the others take its random state on the host, which reading may have advanced.

    Raises:
        SampleError: On every rank of the domain, if a sample fails to load.
    """

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches(functools.partial(outline_batch, self._policy))
        tensors: list[Tensor] = []

        def read() -> tuple[bytes | None, dict[str, Any]]:
            outline, tensors[:] = next(batches, (None, []))
            return outline, _random_state.capture()

        while True:
            outline, state = from_root(self._grid, 0, read)
            _random_state.restore(state)
            if outline is None:
                return
            yield deal_sample(outline, tensors, self._grid, 0)


class SliceLoader(_Loader):
    """Runs a loader on every rank of a domain, each of which reads only its own slice of each batch.

    The dataset returns arrays that it has opened and not read, as :func:`read_sample` takes them. They are batched
    unread, and sliced in the loader's workers. Each epoch starts from the first rank's random state on the host.

    Raises:
        SampleError: On every rank of the domain, if a sample fails to load on any.
        ShardingError: If the ranks read different indices, shapes or unsharded values.
    """

    def __iter__(self) -> Iterator[Any]:
        grid = self._grid
        _random_state.restore(from_root(grid, 0, _random_state.capture))
        batches = self._batches(functools.partial(slice_batch, self._policy, grid.coordinate), lazily=True)
        while (batch := join_slices(grid, lambda: next(batches, None))) is not None:
            yield batch
