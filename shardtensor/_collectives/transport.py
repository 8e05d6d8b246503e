"""The only collectives that the library runs, and the one place where the tools watch them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import events as _events
from shardtensor._base.context import local_work
from shardtensor._base.sites import Site, current_site
from shardtensor._collectives.signatures import Signature, require_matching
from shardtensor._torch import compiling, groups

T = TypeVar("T")


class Ranks(Protocol):
    """What a collective needs to know of a ``Grid``."""

    rank: int
    size: int

    @property
    def group(self) -> dist.ProcessGroup: ...

    @property
    def group_order(self) -> list[int]: ...


#: Debug mode.
compares_signatures = False
#: Set by the watchdog: given a backend's error, the one that names the rank at fault, if it can tell.
explain: Callable[[Exception], Exception | None] | None = None
#: While it is set, when each of the latest collectives began and for which op. The flight recorder has the rest.
history: deque[tuple[int, Site]] = deque(maxlen=2048)


def all_to_all(grid: Ranks, outgoing: Tensor, received: Sequence[int], sent: Sequence[int]) -> Callable[[], Tensor]:
    """Start sending bytes, counted per rank of the grid's group. Call the result to wait for those that arrive."""
    if _events.listeners and not compiling.is_compiling():
        _events.emit(_events.COLLECTIVE, sum(sent) - sent[grid.group_order.index(grid.rank)])
    # A tracer's tensors are subclasses, and nothing is sent until its graph runs.
    site = _note(grid, received, sent) if type(outgoing) is Tensor else None
    incoming = _run(site, "send", _torch.all_to_all, outgoing, received, sent, grid.group)
    return lambda: _run(site, "wait", _torch.wait, incoming)


def all_objects(grid: Ranks, ours: T) -> list[T]:
    """Every rank's object, in the order of the grid's group."""
    if dist.get_backend(grid.group) == "fake":  # One rank stands for all, as in `plan`.
        return [ours] * grid.size
    if _events.listeners:
        _events.emit(_events.COLLECTIVE, 0)
    return _run(_note(grid, (), ()), "compare", _gather, grid, ours)


def _gather(grid: Ranks, ours: T) -> list[T]:
    everyone: list[Any] = [None] * grid.size
    with local_work():
        dist.all_gather_object(everyone, ours, grid.group)
    return everyone


def _note(grid: Ranks, received: Sequence[int], sent: Sequence[int]) -> Site | None:
    if not (explain or compares_signatures or groups.is_profiling()):
        return None
    site = current_site()
    history.append((time.time_ns(), site))
    if compares_signatures:
        signatures = _run(site, "compare", _gather, grid, Signature(site, tuple(received), tuple(sent)))
        require_matching(dict(zip(dist.get_process_group_ranks(grid.group), signatures, strict=True)))
    return site


def _run(site: Site | None, stage: str, function: Callable[..., T], *args: Any) -> T:
    try:
        # The compiler's Python dispatcher would keep the GIL while this blocks, and gloo's threads need it to go on.
        with compiling.no_python_rewrites():
            if site is None or not groups.is_profiling():
                return function(*args)
            with groups.profiler_range(f"shardtensor::{stage} {site.op} at {site.short_place}"):
                return function(*args)
    except RuntimeError as error:
        if site and explain and (cause := explain(error)):
            raise cause from None
        raise
