"""Ranks as child processes of this one. ``launch`` gives them one function, and ``RankPool`` one after another."""

from __future__ import annotations

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from shardtensor._job.startup import _loopback

#: The life of a rank. It takes the rank, a folder that all the ranks share, and its pipe to the parent.
Serve = Callable[[int, str, Connection], None]

_EXIT_SECONDS = 10.0


class LocalRanks:
    """Each rank has a pipe to this process, talks to the others over loopback, and never outlives this process."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.pipes: list[Connection] = []
        self._folder = tempfile.TemporaryDirectory(prefix="shardtensor-", ignore_cleanup_errors=True)
        self.folder = self._folder.name
        self._starter: threading.Thread | None = None

    def start(self, context: Any, serve: Serve, count: int, threads: int, daemon: bool = False) -> None:
        """Start the processes from a multiprocessing context. Call ``close`` afterwards, even if this raises."""
        failures: list[Exception] = []

        def start_all() -> None:
            try:
                for rank in range(count):
                    ours, theirs = context.Pipe()
                    arguments = serve, rank, threads, self.folder, theirs
                    process = context.Process(target=_run_rank, args=arguments, daemon=daemon)
                    process.start()
                    theirs.close()
                    self.processes.append(process)
                    self.pipes.append(ours)
            except Exception as error:
                failures.append(error)

        # A child forked from a thread that has used OpenMP waits for ever on that thread's lost workers.
        self._starter = threading.Thread(target=start_all)
        self._starter.start()
        self._starter.join()
        if failures:
            raise failures[0]

    def answers(self, ranks: Iterable[int], timeout: float = 1.0) -> dict[int, Any]:
        """What these ranks send within a short time. A ``ChildProcessError`` stands for one that has died."""
        waiting, answers = list(ranks), {}
        # With a timeout, since the workers of a dead rank can hold its pipe open.
        wait([self.pipes[rank] for rank in waiting], timeout)
        for rank in waiting:
            is_alive = self.processes[rank].is_alive()
            try:
                if self.pipes[rank].poll():
                    answers[rank] = self.pipes[rank].recv()
                elif not is_alive:
                    answers[rank] = self.death(rank)
            except (EOFError, OSError):
                answers[rank] = self.death(rank)
        return answers

    def death(self, rank: int) -> ChildProcessError:
        """The error that says how a rank ended."""
        self.processes[rank].join(_EXIT_SECONDS)
        code = self.processes[rank].exitcode or 0
        if code >= 0:
            return ChildProcessError(f"Rank {rank} exited with code {code} before it returned")
        hint = ", as happens when the machine runs out of memory" if -code == signal.SIGKILL else ""
        return ChildProcessError(f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}){hint}")

    def close(self) -> None:
        if self._starter:
            self._starter.join()
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()


def _run_rank(serve: Serve, rank: int, threads: int, folder: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every rank, but is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_follow_parent, args=(folder,), daemon=True).start()
    os.environ["GLOO_SOCKET_IFNAME"] = _loopback()
    torch.set_num_threads(threads)
    serve(rank, folder, pipe)
    if not _parent().is_alive():
        _follow_parent(folder)


def _parent() -> BaseProcess:
    parent = multiprocessing.parent_process()
    assert parent is not None
    return parent


def _follow_parent(folder: str) -> None:
    """End this rank when the parent ends without a chance to do it, even in the middle of a collective."""
    pid = os.getppid()
    # The pipe behind is_alive() stays open while any later fork of the parent lives; the parent's id does not.
    while _parent().is_alive() and os.getppid() == pid:
        _parent().join(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
