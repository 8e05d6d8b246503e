"""Peak memory of one rank over a stretch of work."""

from __future__ import annotations

import ctypes
import re
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Peak:
    """Bytes in use at the worst moment, and how many of those came after the start."""

    total: int
    growth: int
    meaning: str


class MemoryMeter:
    """Measures from its construction: tensors on an accelerator, the whole process on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats(device)
            self._start = torch.accelerator.memory_allocated(device)
            return
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # freed but resident pages would hide the first allocations
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux: restart the high-water mark
        self._start = _peak_resident()

    def read(self) -> Peak:
        if self._device.type == "cpu":
            total, meaning = _peak_resident(), "resident memory of the process"
        else:
            total = torch.accelerator.max_memory_allocated(self._device)
            meaning = f"tensors on the {self._device.type} device"
        return Peak(total, total - self._start, meaning)


def _peak_resident() -> int:
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe(peaks: Sequence[Peak]) -> str:
    lines = [f"Peak memory per rank ({peaks[0].meaning}, weights included):"]
    for rank, peak in enumerate(peaks):
        lines.append(f"  rank {rank}: {mebibytes(peak.total)}, of which the fold added {mebibytes(peak.growth)}")
    return "\n".join(lines)


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
