"""The state of the open ``domain_parallel`` blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardtensor._base.context import BlockMode
from shardtensor._layout.grid import Grid


@dataclass(frozen=True)
class Block:
    grid: Grid
    mode: type[BlockMode]
    strict: bool = False
    serial_rng: bool = False


#: Not thread-local: on an accelerator, backward runs on autograd's own threads.
active: list[Block] = []


def current_block() -> Block | None:
    return active[-1] if active else None


@contextmanager
def entered(block: Block) -> Iterator[None]:
    active.append(block)
    try:
        with block.mode():
            yield
    finally:
        active.pop()
