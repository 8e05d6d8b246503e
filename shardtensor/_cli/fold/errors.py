"""Failures that the user can put right."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

INSTALL = 'pip install ".[fold]"'


class FoldError(Exception):
    """Shown as one message, with no traceback."""


def require_libraries() -> None:
    """Fail now, not after the fold, if an optional library is missing."""
    missing = [name for name in ("transformers", "gemmi", "matplotlib", "tqdm") if not importlib.util.find_spec(name)]
    if missing:
        raise FoldError(f"Folding needs {' and '.join(missing)}. In a clone of shardtensor, run: {INSTALL}")


def on_all_ranks(action: Callable[[], T]) -> T:
    """Run ``action``; if it fails on any rank, fail on all, so that none waits for a rank that has given up."""
    message = None
    try:
        result = action()
    except FoldError as error:
        message = str(error)
    messages: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    for rank, message in enumerate(messages):
        if message is not None:
            raise FoldError(message if rank == 0 else f"On rank {rank}: {message}")
    return result
