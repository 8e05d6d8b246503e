"""CPU ranks that are started once and run one test after another."""

from __future__ import annotations

import faulthandler
import functools
import importlib
import io
import math
import multiprocessing
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base.random_state import seed_all
from shardtensor._base.trees import leaves
from shardtensor._job.local_ranks import LocalRanks
from shardtensor._layout.grid import forget_plain_operands
from shardtensor.testing._compare import Sharded, assert_matches_serial

#: Seconds that the other ranks get to finish once one has failed.
_GRACE = 3.0


def _stack_file(folder: str, rank: int) -> Path:
    return Path(folder, f"stack-{rank}")


def _serve(size: int, rank: int, folder: str, pipe: Connection) -> None:
    faulthandler.register(signal.SIGTERM, _stack_file(folder, rank).open("w"), chain=True)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    meshes: dict[tuple[int, ...], DeviceMesh] = {}
    while True:
        shape, seed, job = pipe.recv()
        if shape not in meshes:
            ranks = torch.arange(math.prod(shape)).view(shape)
            meshes[shape] = DeviceMesh("cpu", ranks, mesh_dim_names=("row", "col", "depth")[: len(shape)])
            dist.new_group(ranks.flatten().tolist())
        seed_all(seed, rank + 1)
        forget_plain_operands()  # One test's must not fail the next.
        try:
            answer = pickle.dumps((True, pickle.loads(job)(meshes[shape]) if rank < math.prod(shape) else None))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send(answer)


def _pickled(job: Callable[..., Any]) -> bytes:
    try:
        import cloudpickle
    except ImportError:
        raise ImportError('RankPool needs cloudpickle: pip install ".[test]" in a clone of shardtensor.') from None

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle does not know modules of a class of their own, such as torch.ops.
            if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
            return super().reducer_override(value)

    Pickler(buffer := io.BytesIO()).dump(job)
    return buffer.getvalue()


def _collect(ranks: LocalRanks, timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    pending, results, failures = set(range(len(ranks.pipes))), {}, []
    while pending and time.monotonic() < deadline:
        for rank, answer in ranks.answers(sorted(pending)).items():
            pending.remove(rank)
            succeeded, results[rank] = (False, answer) if isinstance(answer, Exception) else pickle.loads(answer)
            if not succeeded:
                failures.append(f"Rank {rank} failed:\n{results[rank]}")
                deadline = min(deadline, time.monotonic() + _GRACE)
    if not (failures or pending):
        return [results[rank] for rank in sorted(results)]
    silent = [f"Ranks {sorted(pending)} gave no answer."] * bool(pending)
    raise AssertionError("\n".join(failures[:1] + silent + ([] if failures else _stacks(ranks, sorted(pending)))))


def _stacks(ranks: LocalRanks, stuck: list[int]) -> list[str]:
    """End these ranks, and tell where each was."""
    for rank in stuck:
        ranks.processes[rank].terminate()
    for rank in stuck:
        ranks.processes[rank].join(_GRACE)
    files = {rank: _stack_file(ranks.folder, rank) for rank in stuck}
    return [f"Rank {rank} was at:\n{file.read_text()}" for rank, file in files.items() if file.exists()]


class RankPool:
    """``size`` CPU processes, joined over loopback, that run functions on meshes of up to that many ranks.

    A failure or a hang raises ``AssertionError`` with the ranks' stacks, and the next call starts fresh processes.
    Use it as a context manager, or call :meth:`close`.
    """

    def __init__(self, size: int, timeout: float = 60.0) -> None:
        self.size, self.timeout = size, timeout
        self._ranks: LocalRanks | None = None

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, ranks: LocalRanks) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        ranks.start(context, functools.partial(_serve, self.size), self.size, threads=1, daemon=True)

    def close(self) -> None:
        """End the processes."""
        if self._ranks:
            self._ranks.close()
        self._ranks = None

    def run(
        self, function: Callable[[DeviceMesh], Any], shape: tuple[int, ...], timeout: float | None = None
    ) -> list[Any]:
        """Each rank's ``function(mesh)``, on a mesh of this shape whose axes are "row" and "col".

        Each rank draws random numbers of its own, which the caller's last ``torch.manual_seed`` decides.
        """
        if math.prod(shape) > self.size:
            raise ValueError(f"A {shape} mesh needs more than the pool's {self.size} ranks.")
        job = _pickled(function)
        try:
            if self._ranks is None:
                self._ranks = LocalRanks()
                self._start(self._ranks)
            for pipe in self._ranks.pipes:
                pipe.send((shape, torch.initial_seed(), job))
            return _collect(self._ranks, timeout or self.timeout)[: math.prod(shape)]
        except BaseException:
            self.close()
            raise

    def assert_matches_serial(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        """:func:`assert_matches_serial`, on the mesh that the :class:`Sharded` arguments imply."""
        sides: dict[int, int] = {}
        for arg in leaves(args):
            for axis, cut in enumerate(arg.cuts if isinstance(arg, Sharded) else ()):
                sides[axis] = len(cut[1]) if cut else sides.get(axis, 2)
        self.run(lambda mesh: assert_matches_serial(mesh, function, *args, **options), tuple(sides.values()))
