"""Run a function on several local ranks, for demos, tests and notebooks.

``torch.multiprocessing.spawn`` returns no results, loses the type of an error, often blames a rank that only
lost its peer, and cannot interrupt a rank that waits in a collective when the parent is killed. Hence this module.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import io
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardtensor._base.errors import RankError
from shardtensor._job.local_ranks import LocalRanks
from shardtensor._job.startup import _accelerator, _claim_device, _Job, _start_group
from shardtensor._job.watch import watchdog

__all__ = ["launch"]

T = TypeVar("T")

# How long a finished rank stays connected. Its peers may still be reading what it sent; but if they
# wait for more, only its leaving turns their wait into an error.
_LINGER_SECONDS = 10.0


def launch(function: Callable[[], T], ranks: int) -> list[T]:
    """Call ``function()`` in ``ranks`` new processes on this machine, and return their results in rank order.

    Each process has the default process group, its own GPU if there are any, and a share of the CPU threads.
    Returned tensors arrive on the CPU. The first error on any rank ends all of them and is raised here, with
    its rank and traceback in a note. No rank outlives this call or this process.

    On Linux without a GPU the ranks are forked, so any callable works. Elsewhere, and from a process that has
    a process group, they are new interpreters: a script must then call this under
    ``if __name__ == "__main__":``, and lambdas, closures and a notebook's functions need ``cloudpickle``.
    """
    _check_ranks(ranks)
    if not callable(function):
        raise TypeError(f"launch needs a function that takes no arguments, not {type(function).__name__}")
    forked = _can_fork()
    context: Any = multiprocessing.get_context("fork" if forked else "spawn")
    work = function if forked else _pack_function(function)
    threads = max(1, torch.get_num_threads() // ranks)
    with closing(LocalRanks()) as local:
        local.start(context, functools.partial(_serve, work, ranks), ranks, threads)
        results = _collect(local)
        for pipe in local.pipes:
            with suppress(OSError):  # It has stopped lingering.
                pipe.send_bytes(b"leave")
        for process in local.processes:
            process.join(_LINGER_SECONDS)
        return results


def _check_ranks(ranks: int) -> None:
    if not isinstance(ranks, int) or isinstance(ranks, bool) or ranks < 1:
        raise ValueError(f"ranks must be a whole number, 1 or more, not {ranks!r}")
    accelerator = _accelerator()
    if accelerator is not None and ranks > (count := torch.accelerator.device_count()):
        raise ValueError(
            f"{ranks} ranks need {ranks} {accelerator.type} devices, but this machine shows {count}. "
            "Ask for fewer ranks, or hide the devices (CUDA_VISIBLE_DEVICES=) to run on the CPU."
        )


def _can_fork() -> bool:
    """Whether forking is safe. A GPU driver, a process group and macOS's system libraries do not survive it."""
    return sys.platform == "linux" and not torch.accelerator.is_available() and not dist.is_initialized()


def _pack(value: object) -> bytes:
    """Pickle by value. Torch's own transport between processes shares memory with a sender that must stay alive."""
    pickler = importlib.import_module("cloudpickle") if importlib.util.find_spec("cloudpickle") else pickle
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=pickler)
    return buffer.getvalue()


def _unpack(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _pack_function(function: Callable[[], object]) -> bytes:
    advice = "Define it at the top level of a module, or run `pip install cloudpickle`."
    by_name_only = importlib.util.find_spec("cloudpickle") is None
    in_notebook = getattr(function, "__module__", "") == "__main__" and not hasattr(sys.modules["__main__"], "__file__")
    if by_name_only and in_notebook:
        raise TypeError(f"New ranks cannot import {function!r}, which has no source file. {advice}")
    try:
        return _pack(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"Cannot send {function!r} to new ranks: {error}. {advice * by_name_only}".strip()) from error


def _collect(local: LocalRanks) -> list[Any]:
    results: dict[int, Any] = {}
    processes = local.processes
    while waiting := [rank for rank in range(len(processes)) if rank not in results]:
        for rank, answer in local.answers(waiting).items():
            if isinstance(answer, ChildProcessError):
                raise answer
            data, trace = answer
            if trace is None:
                results[rank] = _unpack(data)
                continue
            # A failed rank stays connected, so this error is the first, unless it is the echo of a peer's death.
            ended = wait([processes[peer].sentinel for peer in waiting], timeout=0.2)
            for peer in waiting:
                if processes[peer].sentinel in ended:
                    processes[peer].join()
                    if processes[peer].exitcode:
                        raise local.death(peer)
            raise _rebuild_error(rank, data, trace)
    return [results[rank] for rank in range(len(processes))]


def _rebuild_error(rank: int, data: bytes, trace: str) -> Exception:
    error = None
    with suppress(Exception):  # not every exception survives pickling
        error = _unpack(data)
    if not isinstance(error, Exception):
        error = RuntimeError(trace.strip().splitlines()[-1])
    if trace:
        error.add_note(f"Raised on rank {rank}:\n{trace.rstrip()}")
    return error


def _serve(work: Callable[[], object] | bytes, size: int, rank: int, folder: str, pipe: Connection) -> None:
    """Run the function on one rank, and send the parent its result or error."""
    job = _Job(rank, size, rank)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    answered = threading.Lock()

    def answer(data: bytes, trace: str | None) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(OSError):  # the parent is gone
            if answered.acquire(blocking=False):
                pipe.send((data, trace))
            pipe.poll(_LINGER_SECONDS if trace is None else None)

    watchdog.announce = lambda verdict: answer(_pack(RankError(verdict)), "")
    data, trace = b"", None
    try:
        _start_group(dist.FileStore(os.path.join(folder, "store"), job.size), job, _claim_device(job))
        function = _unpack(work) if isinstance(work, bytes) else work
        data = _pack(function())
        watchdog.stop()
    except BaseException as error:
        trace = traceback.format_exc()
        with suppress(Exception):
            data = _pack(watchdog.explain(error))
    answer(data, trace)
    if trace is None and dist.is_initialized():
        dist.destroy_process_group()
