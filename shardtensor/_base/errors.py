"""The library's errors and warnings, and the user's line that they point to."""

from __future__ import annotations

import warnings

from shardtensor._base import events as _events
from shardtensor._base.sites import current_site, user_frame


class ShardingError(RuntimeError):
    """A request that cannot be met on these layouts. Every rank raises it, and the mesh stays usable."""


class RankError(RuntimeError):
    """Another rank has died, raised, stalled or taken another branch. The process group cannot be used again."""


class GatherWarning(UserWarning):
    """A large sharded tensor was gathered on every rank. The result is right, but memory is not saved."""


class FusionWarning(UserWarning):
    """A large product was computed in full, as what followed it could not be fused with it. The result is right."""


def user_line() -> str:
    return current_site().place


def warn_user(message: str, category: type[Warning], size: int = 0) -> None:
    """Warn at the user's line. ``size`` is the bytes that the cause takes on each rank, for traces."""
    if _events.listeners and category is FusionWarning:
        _events.emit(_events.MISSED_FUSION, size, message.partition(" is ")[0])
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, registry=registry)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
