"""Stand-ins for lengths that depend on values, while ``plan`` runs a model on tensors that have no values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_suppliers: list[Callable[[], int]] = []


def is_planning() -> bool:
    return bool(_suppliers)


def supplied_length() -> int:
    """The length that the user has given for the present line. If there is none, the error asks for it."""
    return _suppliers[-1]()


def ends_if_planning(turns: Iterable[T]) -> Iterable[T]:
    """For a loop whose turns are alike, send nothing and leave nothing behind: a plan takes the first and the last."""
    if not is_planning():
        return turns
    every = list(turns)
    return every[:1] + every[1:][-1:]


def even_shares(total: int, parts: int) -> list[int]:
    return [total * (part + 1) // parts - total * part // parts for part in range(parts)]


@contextmanager
def planning(supplier: Callable[[], int]) -> Iterator[None]:
    _suppliers.append(supplier)
    try:
        yield
    finally:
        _suppliers.pop()
