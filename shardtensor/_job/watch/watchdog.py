"""Two threads on each rank: one watches its collectives in the flight recorder, and one answers the other ranks.

A rank whose collective fails or is about to time out starts a diagnosis. Every rank says where it is, the first verdict
holds for all, and all of them stop.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

import torch.distributed as dist

from shardtensor._base.errors import RankError
from shardtensor._collectives import transport
from shardtensor._job.watch.board import Board
from shardtensor._job.watch.statements import FINISHED, RAISED, RUNNING, Statement, describe_error, make_statement
from shardtensor._job.watch.verdicts import SILENT, judge
from shardtensor._torch import groups

#: Seconds that ranks get to answer a notice. The store gets twice as long.
_ANSWER = 4.0
#: Seconds for which a collective may still be pending once some rank has raised.
_AFTER_ERROR = 2.0
_DIAGNOSIS, _VERDICT = "diagnosis", "verdict"
_LOST_PEER = re.compile(
    r"gloo.*(Timed out|Connection|Read error|pair closure|Socket|Broken pipe)"
    r"|ncclRemoteError|NCCL communicator was aborted|collective operation timeout"
)


def announce(verdict: str) -> None:
    """Called once on each rank, as soon as the cause is known. ``launch`` replaces it."""
    os.write(2, f"shardtensor: error: {verdict}\n".encode())


def _lead(timeout: float) -> float:
    """Seconds before the backend's timeout at which the diagnosis begins, since NCCL's timeout ends the process."""
    return min(timeout / 4, 2 * _ANSWER)


def _in_thread(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with suppress(RuntimeError):  # the store is lost
            work()

    thread = threading.Thread(target=run, name="shardtensor-watchdog", daemon=True)
    thread.start()
    return thread


class Watchdog:
    def __init__(self) -> None:
        self.timeout = groups.default_timeout()
        self._board, self._pid, self._since = Board(), os.getpid(), time.time_ns()
        self._statements: dict[int, Statement] = {}
        self._verdict: str | None = None
        self._has_board, self._has_failed, self._peer_raised, self.has_left = True, False, False, False
        self._inquiring, self._deciding = threading.Lock(), threading.Lock()
        self._news, self._is_handled = threading.Event(), threading.Event()
        self._threads = [_in_thread(self._answer_notices), _in_thread(self._watch_collectives)]

    def wake(self) -> None:
        self._news.set()

    def explain(self, error: BaseException) -> RankError | None:
        """For a backend's error that only echoes a fault elsewhere, the one to raise instead."""
        is_echo = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
        if not is_echo or isinstance(error, RankError) or self.has_left or os.getpid() != self._pid:
            return None
        self._has_failed = True
        self._inquire()
        self._is_handled.set()
        cause = RankError(self._verdict)
        cause.add_note(f"The backend on rank {self._board.rank} said: {error}")
        return cause

    def leave(self, error: BaseException | None = None) -> None:
        """Tell the others how this rank ended, and stop watching."""
        if self.has_left or os.getpid() != self._pid:
            return
        self.has_left = True
        self._is_handled.set()
        self.wake()
        state, detail = (FINISHED, None) if isinstance(error, SystemExit | None) else (RAISED, describe_error(error))

        def say_goodbye() -> None:
            if self._verdict is None:
                self._board.publish(make_statement(state, self._since, detail))
                self._board.post(state)
            for thread in self._threads:
                thread.join(_ANSWER / 2)
            if self._board.rank == self._board.host:
                self._board.wait_for_sign_offs(_ANSWER / 2)

        if self._has_board:
            _in_thread(say_goodbye).join(2 * _ANSWER)

    def _statement(self) -> Statement:
        return make_statement(RUNNING, self._since, has_failed=self._has_failed)

    def _answer_notices(self) -> None:
        board, verdict = self._board, None
        for kind, sender in board.notices():
            if kind == _DIAGNOSIS and not self.has_left:
                board.publish(self._statement())
            elif kind == _VERDICT:
                verdict = board.verdict()
                break
            elif kind in (RAISED, FINISHED):
                self._peer_raised |= kind == RAISED
                if sender == board.rank:
                    break
                if sender == board.host:
                    self._statements |= board.statements([sender])
                    self._has_board = False
                    break
                self.wake()
        board.sign_off()
        if verdict:
            self._accept(verdict)
        self.wake()

    def _watch_collectives(self) -> None:
        while self._verdict is None and not self.has_left:
            if (seconds := self._time_left()) <= 0:
                self._inquire()
            elif self._news.wait(seconds):
                self._news.clear()
        # Gloo's timeout raises in the thread that waits. A rank that is stuck anywhere else has to be ended from here.
        if not self._is_handled.wait(_lead(self.timeout) + 1):
            self._threads.remove(threading.current_thread())
            self.leave()
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(1)

    def _time_left(self) -> float:
        """Seconds until a collective, pending or yet to start, can be overdue."""

        def patience(timeout: float) -> float:
            return min(timeout - _lead(timeout), _AFTER_ERROR if self._peer_raised else timeout)

        flights = groups.flights(frames=False) if groups.may_be_waiting() else []
        pending = (flight for flight in flights if flight.is_pending and flight.started_ns >= self._since)
        ends = (flight.started_ns / 1e9 + patience(flight.timeout) for flight in pending)
        return min([patience(self.timeout), *(end - time.time() for end in ends)])

    def _absent(self) -> dict[int, str]:
        processes = enumerate(self._board.processes)
        return {rank: fate for rank, process in processes if rank not in self._statements and (fate := process.fate())}

    def _inquire(self) -> None:
        with self._inquiring:
            if self._verdict is not None:
                return
            board = self._board
            self._statements[board.rank] = self._statement()
            # Looked at first: a launcher that has seen one rank die soon ends the others.
            absent, outcome = self._absent(), list[str]()
            if self._has_board and board.host not in absent:
                _in_thread(lambda: outcome.append(self._diagnose(absent))).join(2 * _ANSWER)
            if not outcome:
                self._has_board = False
                lost = {} if absent or (board.host or 0) in self._statements else {board.host or 0: SILENT}
                outcome.append(judge(dict(self._statements), absent | lost))
            self._accept(outcome[0])

    def _diagnose(self, absent: dict[int, str]) -> str:
        board, deadline = self._board, time.monotonic() + _ANSWER
        if board.is_first_to(_DIAGNOSIS):
            board.post(_DIAGNOSIS)
        while not (verdict := board.verdict()):
            self._statements |= board.statements(set(range(board.size)) - set(self._statements))
            missing = set(range(board.size)) - set(self._statements)
            if missing <= set(absent) or time.monotonic() > deadline:
                fates = absent or self._absent()
                verdict = board.propose(judge(self._statements, {rank: fates.get(rank, SILENT) for rank in missing}))
                board.post(_VERDICT)
                break
            time.sleep(0.02)
        return verdict

    def _accept(self, verdict: str) -> None:
        with self._deciding:
            if self._verdict is None:
                announce(verdict)
                self._verdict = verdict
                for process in self._board.processes:
                    process.end_if_stopped()
        self.wake()


_current: Watchdog | None = None
_world: Callable[[], object] | None = None


def start() -> None:
    """Watch the default process group. Every rank must call it."""
    global _current, _world
    if _current and _world and _world() is dist.group.WORLD and not _current.has_left:
        _current.timeout = groups.default_timeout()
        _current.wake()
        return
    stop()
    if dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return
    _current, _world = Watchdog(), weakref.ref(dist.group.WORLD, lambda _: stop())
    transport.explain = _current.explain
    # Unlike atexit, this also runs in the children of multiprocessing, while their error is still being raised.
    multiprocessing.util.Finalize(None, lambda: stop(sys.exception()), exitpriority=0)
    _report_uncaught_errors()


def stop(error: BaseException | None = None) -> None:
    global _current
    if _current:
        _current.leave(error)
    _current = transport.explain = None


def explain(error: BaseException) -> BaseException:
    """The error itself, or its true cause if it only says that a peer was lost."""
    return (_current and _current.explain(error)) or error


@functools.cache
def _report_uncaught_errors() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt) and _current:
            # A rank that was waiting hears of Ctrl-C only once a peer has gone, which is not the cause.
            error.__suppress_context__ = True
            announce(f"Rank {dist.get_rank()} {describe_error(error)}")
        error = explain(error).with_traceback(trace)
        previous(type(error), error, trace)
        if not hasattr(sys, "ps1"):  # An interactive session goes on.
            stop(error)

    sys.excepthook = hook
