"""Failures that the user can put right, and how they are worded and shown."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

INSTALL = 'pip install ".[fold]"'
_LIBRARIES = ("transformers", "biotite", "bs4", "gemmi", "matplotlib", "rdkit", "scipy", "tqdm", "yaml")


class FoldError(Exception):
    """Shown as one message, with no traceback."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put ``place`` before the message of an error from the block."""
    try:
        yield
    except FoldError as error:
        raise FoldError(f"{place}: {error}") from None


def quoted(text: str) -> str:
    """Text from a file, shortened and escaped for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def printable(text: str) -> str:
    """The text on one line, with a space for each control character."""
    return "".join(character if character.isprintable() else " " for character in text).strip()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def report(message: str) -> None:
    print(printable(message), flush=True)


def complain(message: object, level: str = "error") -> None:
    print(f"shardtensor: {level}: {printable(str(message))}", file=sys.stderr, flush=True)


def require_libraries() -> None:
    """Fail now, not after the fold, if an optional library is missing."""
    missing = [name for name in _LIBRARIES if not importlib.util.find_spec(name)]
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


def on_first_rank(action: Callable[[], T]) -> T | None:
    """Run ``action`` on rank 0 while the others wait. Its failure is theirs too."""
    return on_all_ranks(action if dist.get_rank() == 0 else lambda: None)
