"""A light set of weak references."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakGroup(Generic[T]):
    """Like ``weakref.WeakSet``, which is eight objects. With two for each node, the garbage collector would keep
    stopping the host to walk the whole heap.
    """

    __slots__ = ("_limit", "_references")

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[T]] = {}
        self._limit = 16

    def add(self, member: T) -> None:
        if len(self._references) >= self._limit:
            self._references = {id(each): weakref.ref(each) for each in self}
            self._limit = 16 + 2 * len(self._references)
        self._references[id(member)] = weakref.ref(member)

    def discard(self, member: T) -> None:
        self._references.pop(id(member), None)

    def __iter__(self) -> Iterator[T]:
        return iter([member for reference in self._references.values() if (member := reference()) is not None])

    def __bool__(self) -> bool:
        return bool(self._references) and any(reference() is not None for reference in self._references.values())
