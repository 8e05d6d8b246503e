"""What the kernel knows about the job's other ranks on this machine. It works on Linux only."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardtensor._job.watch.verdicts import DEAD, STOPPED

# Positions in /proc/PID/stat, counted from after the name.
_STATE, _START_TIME, _VIRTUAL_SIZE = 0, 19, 20


def _status(pid: int | str) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


class Process(NamedTuple):
    #: Equal for processes that can see each other's ids.
    machine: str
    pid: int
    #: Tells it from a later process with the same id.
    start_time: str

    @staticmethod
    def current() -> Process:
        with suppress(OSError):
            machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
            if os.readlink("/proc/self") == str(os.getpid()):
                return Process(machine, os.getpid(), _status("self")[_START_TIME])
        return Process("", os.getpid(), "")

    def fate(self) -> str | None:
        """How the process has stopped or ended; None if it is running or cannot be seen."""
        if not self.machine or self.machine != Process.current().machine:
            return None
        try:
            status = _status(self.pid)
        except OSError:
            return DEAD
        # A dying process gives up its memory before its sockets, and only then becomes a zombie.
        if status[_START_TIME] != self.start_time or status[_VIRTUAL_SIZE] == "0":
            return DEAD
        return STOPPED if status[_STATE] == "T" else None

    def end_if_stopped(self) -> None:
        """Kill the process if it is suspended: it cannot learn that the job is over, and would keep its GPU."""
        if self.fate() == STOPPED:
            with suppress(OSError):
                os.kill(self.pid, signal.SIGTERM)
                os.kill(self.pid, signal.SIGCONT)
