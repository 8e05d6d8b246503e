"""Walks of the call stack, for facts that torch does not pass to a handler."""

from __future__ import annotations

import sys
from typing import Any


def called_from(*packages: str, depth: int) -> bool:
    """Whether one of the nearest ``depth`` callers is in one of these packages."""
    frame: Any = sys._getframe(1)
    for _ in range(depth):
        if (frame := frame.f_back) is None:
            break
        if frame.f_globals.get("__name__", "").startswith(packages):
            return True
    return False


def allocates_for_weights() -> bool:
    """Whether FSDP, DDP or DTensor called the factory that is being dispatched. Their buffers differ by rank."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("shardtensor.", "torch._")):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith(("torch.distributed.", "torch.nn.parallel."))
