"""What ``run`` itself prints, among the lines of the command that it wraps."""

from __future__ import annotations

import functools
import sys
from typing import NoReturn


def tell(message: object, level: str) -> None:
    print(f"shardtensor: {level}: {message}", file=sys.stderr, flush=True)


@functools.cache
def notice(message: str) -> None:
    """Once, however many inputs there are."""
    tell(message, "note")


def refuse(message: str) -> NoReturn:
    """End the wrapped command. It would take an ordinary exception for one bad input, and go on to the next."""
    raise SystemExit(f"shardtensor: error: {message}")
