"""Walks of the call stack, for facts that torch does not pass to a handler."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

_RUNS_MODULE = nn.Module._call_impl.__code__
_BUILDERS = frozenset(("__init__", "reset_parameters", "initialize_parameters", "apply", "_apply"))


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


def builds_module() -> bool:
    """Whether the caller creates or initialises a module's weights, rather than running a module."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not _RUNS_MODULE:
        if frame.f_globals.get("__name__") in ("torch.nn.parameter", "torch.serialization"):
            return True
        if frame.f_code.co_name in _BUILDERS and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False
