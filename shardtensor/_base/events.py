"""Events that the library reports to ``trace`` and ``plan``. With no listener, callers do not even build them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

COLLECTIVE, GATHER, MISSED_FUSION, PLAIN_TENSOR = "collective", "gather", "missed fusion", "plain tensor"
STORED = "stored"

#: Takes the kind of event, its bytes, and a few words on it.
Listener = Callable[[str, int, str], None]

listeners: list[Listener] = []


def emit(kind: str, size: int, detail: str = "") -> None:
    for listener in listeners:
        listener(kind, size, detail)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
