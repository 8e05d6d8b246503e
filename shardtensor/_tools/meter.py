"""This process's tensor memory and traffic, read from outside the code under test.

On a CPU, memory comes from the allocator's events and traffic from Linux's TCP counters. NCCL has no such counters,
so on a GPU traffic is the size of the tensors that collectives are given.
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
import resource
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.autograd.profiler import profile

from shardtensor._torch import profiling

# struct tcp_info: tcpi_notsent_bytes at offset 144, tcpi_bytes_sent and tcpi_bytes_retrans at 200.
_TCP_INFO = struct.Struct("=144xI52xQQ")
_MOST_WAITS = 1000


@dataclass
class Reading:
    """Bytes, filled in when the metered block ends. Memory is counted above its level at entry."""

    peak: int = 0
    #: The largest single allocation, on a CPU.
    largest: int = 0
    retained: int = 0
    sent: int = 0
    #: The level at entry, from ``high_water``.
    entry: int = 0


def _bytes_written() -> dict[int, int]:
    """The bytes written to each of this process's TCP sockets, by inode."""
    written = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            status = os.fstat(fd)
            if not stat.S_ISSOCK(status.st_mode):
                continue
            with socket.socket(fileno=os.dup(fd)) as sock:
                info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # Closed since the listing, or not TCP.
            continue
        queued, transmitted, retransmitted = _TCP_INFO.unpack(info)
        written[status.st_ino] = queued + transmitted - retransmitted
    return written


def _gloo_is_working() -> bool:
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has ended since the listing.
            status = Path("/proc/self/task", thread, "stat").read_text()
            if "(pt_gloo_runloop) " in status and "(pt_gloo_runloop) S" not in status:  # S is asleep.
                return True
    return False


def _let_gloo_free_buffers() -> None:
    """Wait for gloo's workers, which hold a collective's buffers for a moment after it has finished."""
    for _ in range(_MOST_WAITS):
        time.sleep(0.001)  # They need the GIL to free them.
        if not _gloo_is_working():
            break


def _probe_level() -> None:
    """Allocate one byte, so that the profiler records the memory in use."""
    _let_gloo_free_buffers()
    torch.UntypedStorage(1, device="cpu")


@contextmanager
def _on_cpu() -> Iterator[Reading]:
    profiling.count_cpu_memory_on_every_thread()
    reading, before = Reading(), _bytes_written()
    with profile(profile_memory=True, use_kineto=True) as profiler:
        _probe_level()
        yield reading
        _probe_level()
    reading.sent = sum(count - before.get(inode, 0) for inode, count in _bytes_written().items())
    first, *inside, last = sorted(profiling.cpu_allocations(profiler))
    entry = first[2] - 1
    reading.retained = last[2] - 1 - entry
    reading.peak = max([0, reading.retained, *(live - entry for _, _, live in inside)])
    reading.largest = max((size for _, size, _ in inside), default=0)


def _peak_resident() -> int:
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def high_water(device_type: str) -> Iterator[Reading]:
    """Only the peak, at no cost however long the block runs. On a CPU it is that of the whole process."""
    highest: Callable[[], int] = _peak_resident if device_type == "cpu" else torch.accelerator.max_memory_allocated
    if device_type == "cpu":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # Freed but resident pages would hide the first allocations.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux restarts the high-water mark.
    else:
        torch.accelerator.reset_peak_memory_stats()
    reading = Reading(entry=highest())
    yield reading
    reading.peak = highest() - reading.entry


@contextmanager
def _on_accelerator(device_type: str) -> Iterator[Reading]:
    with high_water(device_type) as reading, profile(record_shapes=True, use_kineto=True) as profiler:
        yield reading
        torch.accelerator.synchronize()
    reading.retained = torch.accelerator.memory_allocated() - reading.entry
    reading.sent = profiling.bytes_given_to_collectives(profiler)


@contextmanager
def meter(device_type: str = "cpu") -> Iterator[Reading]:
    """Meter a block, which must wait for its sends. It cannot be nested, or used under another profiler."""
    gc.freeze()  # Earlier garbage, if it were freed in the block, would lower the reading.
    try:
        with _on_cpu() if device_type == "cpu" else _on_accelerator(device_type) as reading:
            yield reading
    finally:
        gc.unfreeze()
