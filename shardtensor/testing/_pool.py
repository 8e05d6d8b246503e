"""CPU ranks that are started once and run one test after another."""

from __future__ import annotations

import faulthandler
import importlib
import io
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base.random_state import seed_all
from shardtensor._base.trees import map_leaves
from shardtensor.testing._compare import Sharded, assert_matches_serial

#: Seconds that the other ranks get to finish once one has failed.
_GRACE = 3.0


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _stack_file(folder: str, rank: int) -> Path:
    return Path(folder, f"stack-{rank}")


def _serve(rank: int, size: int, folder: str, pipe: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    faulthandler.register(signal.SIGTERM, _stack_file(folder, rank).open("w"), chain=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    meshes: dict[tuple[int, ...], DeviceMesh] = {}
    while True:
        shape, seed, job = pipe.recv()
        if shape not in meshes:
            ranks = torch.arange(math.prod(shape)).view(shape)
            meshes[shape] = DeviceMesh("cpu", ranks, mesh_dim_names=("row", "col", "depth")[: len(shape)])
            dist.new_group(ranks.flatten().tolist())
        seed_all(seed, rank + 1)
        try:
            answer = pickle.dumps((True, pickle.loads(job)(meshes[shape]) if rank < math.prod(shape) else None))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)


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


class RankPool:
    """``size`` CPU processes, joined over loopback, that run functions on meshes of up to that many ranks.

    A failure or a hang raises ``AssertionError`` with the ranks' stacks, and the next call starts fresh processes.
    Use it as a context manager, or call :meth:`close`.
    """

    def __init__(self, size: int, timeout: float = 60.0) -> None:
        self.size, self.timeout = size, timeout
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def close(self) -> None:
        """End the processes."""
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._pipes, self._processes = [], []
        if self._folder:
            self._folder.cleanup()

    def run(
        self, function: Callable[[DeviceMesh], Any], shape: tuple[int, ...], timeout: float | None = None
    ) -> list[Any]:
        """Each rank's ``function(mesh)``, on a mesh of this shape whose axes are "row" and "col".

        Each rank draws random numbers of its own, which the caller's last ``torch.manual_seed`` decides.
        """
        if math.prod(shape) > self.size:
            raise ValueError(f"A {shape} mesh needs more than the pool's {self.size} ranks.")
        job = _pickled(function)
        if not self._pipes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((shape, torch.initial_seed(), job))
            return self._collect(timeout or self.timeout)[: math.prod(shape)]
        except BaseException:
            self.close()
            raise

    def _collect(self, timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        pending, results, failures = dict(enumerate(self._pipes)), {}, []
        while pending and (ready := wait(list(pending.values()), max(0.0, deadline - time.monotonic()))):
            for rank in [rank for rank, pipe in pending.items() if pipe in ready]:
                try:
                    succeeded, results[rank] = pickle.loads(pending.pop(rank).recv_bytes())
                except (EOFError, ConnectionError):
                    succeeded, results[rank] = False, "The process died."
                if not succeeded:
                    failures.append(f"Rank {rank} failed:\n{results[rank]}")
                    deadline = min(deadline, time.monotonic() + _GRACE)
        if failures or pending:
            silent = [f"Ranks {sorted(pending)} gave no answer."] * bool(pending)
            raise AssertionError("\n".join(failures[:1] + silent + ([] if failures else self._stacks(list(pending)))))
        return [results[rank] for rank in range(self.size)]

    def _stacks(self, ranks: list[int]) -> list[str]:
        """End these ranks, and tell where each was."""
        assert self._folder is not None
        for rank in ranks:
            self._processes[rank].terminate()
        for rank in ranks:
            self._processes[rank].join(_GRACE)
        files = {rank: _stack_file(self._folder.name, rank) for rank in ranks}
        return [f"Rank {rank} was at:\n{file.read_text()}" for rank, file in files.items() if file.exists()]

    def assert_matches_serial(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        """:func:`assert_matches_serial`, on the mesh that the :class:`Sharded` arguments imply."""
        sides: dict[int, int] = {}

        def note(_: object, arg: Any) -> None:
            for axis, cut in enumerate(arg.cuts if isinstance(arg, Sharded) else ()):
                sides[axis] = len(cut[1]) if cut else sides.get(axis, 2)

        map_leaves(note, args, keep_open=True)
        self.run(lambda mesh: assert_matches_serial(mesh, function, *args, **options), tuple(sides.values()))
