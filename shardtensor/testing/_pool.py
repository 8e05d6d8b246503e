"""Ranks that are started once and run one test after another."""

from __future__ import annotations

import faulthandler
import functools
import importlib
import io
import math
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base.random_state import seed_all
from shardtensor._base.trees import leaves
from shardtensor._collectives.ledger import read_summaries
from shardtensor._job.local_ranks import LocalRanks
from shardtensor._layout.grid import forget_plain_operands
from shardtensor.testing._compare import Sharded, assert_matches_serial

#: Seconds that the other ranks get to finish once one has failed.
_GRACE = 3.0


def _stack_file(folder: str, rank: int) -> Path:
    return Path(folder, f"stack-{rank}")


def _join(size: int, device_type: str | None, rank: int, folder: str) -> torch.device:
    # Under the name "gloo", a DeviceMesh of all ranks would start NCCL for CUDA tensors.
    backend, device = "cpu:gloo,cuda:gloo" if device_type else "gloo", torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # Its rounding would hide faults.
        if torch.cuda.device_count() >= size:
            backend, os.environ["NCCL_SOCKET_IFNAME"] = "nccl", os.environ["GLOO_SOCKET_IFNAME"]
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    return device


def _serve(size: int, device_type: str | None, rank: int, folder: str, pipe: Connection) -> None:
    faulthandler.register(signal.SIGTERM, _stack_file(folder, rank).open("w"), chain=True)
    device = _join(size, device_type, rank, folder)
    meshes: dict[tuple[int, ...], DeviceMesh] = {}
    while True:
        shape, seed, job = pipe.recv()
        if shape not in meshes:
            ranks = torch.arange(math.prod(shape)).view(shape)
            meshes[shape] = DeviceMesh(device.type, ranks, mesh_dim_names=("row", "col", "depth")[: len(shape)])
            dist.new_group(ranks.flatten().tolist())
        seed_all(seed, rank + 1)
        forget_plain_operands()  # One test's must not fail the next.
        try:
            function = _unpickled(job, device) if rank < math.prod(shape) else lambda _: None
            with device if device_type else nullcontext():
                result = function(meshes[shape])
            read_summaries()
            answer = _pickled((True, result))
        except SkipTest as skip:
            answer = _pickled((True, skip))
        except BaseException:
            answer = _pickled((False, traceback.format_exc()))
        pipe.send(answer)


def _unpickled(data: bytes, device: torch.device | str) -> Any:
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)


def _pickled(value: object) -> bytes:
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

    module: Any = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    torch.save(value, buffer := io.BytesIO(), module, pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def _collect(ranks: LocalRanks, timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    pending, results, failures = set(range(len(ranks.pipes))), {}, []
    while pending and time.monotonic() < deadline:
        for rank, answer in ranks.answers(sorted(pending)).items():
            pending.remove(rank)
            succeeded, results[rank] = (False, answer) if isinstance(answer, Exception) else _unpickled(answer, "cpu")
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
    """``size`` processes, joined over loopback, that run functions on meshes of up to that many ranks.

    A failure or a hang raises ``AssertionError`` with the ranks' stacks, and the next call starts fresh processes.
    Use it as a context manager, or call :meth:`close`.

    Args:
        device: ``"cuda"`` or ``"cpu"``. It becomes the ranks' default device, a function's tensors move there, and
            results come back on the CPU. With a GPU for each rank they use NCCL; with fewer they share, over gloo.
    """

    def __init__(self, size: int, timeout: float = 60.0, device: str | None = None) -> None:
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f'device must be "cpu" or "cuda", not {device!r}.')
        if device == "cuda" and not torch.cuda.is_available():
            raise ValueError('device="cuda" needs a GPU, and torch finds none.')
        self.size, self.timeout, self.device = size, timeout, device
        self._ranks: LocalRanks | None = None

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, ranks: LocalRanks) -> None:
        # A process that is forked after any import has asked for the GPUs cannot use them.
        context = multiprocessing.get_context("spawn" if self.device else "forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        ranks.start(context, functools.partial(_serve, self.size, self.device), self.size, threads=1, daemon=True)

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
        If the function raises ``unittest.SkipTest``, so does this.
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
            results = _collect(self._ranks, timeout or self.timeout)[: math.prod(shape)]
        except BaseException:
            self.close()
            raise
        if isinstance(results[0], SkipTest):
            raise results[0]
        return results

    def assert_matches_serial(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        """:func:`assert_matches_serial`, on the mesh that the :class:`Sharded` arguments imply."""
        sides: dict[int, int] = {}
        for arg in leaves(args):
            for axis, cut in enumerate(arg.cuts if isinstance(arg, Sharded) else ()):
                sides[axis] = len(cut[1]) if cut else sides.get(axis, 2)
        self.run(lambda mesh: assert_matches_serial(mesh, function, *args, **options), tuple(sides.values()))
