"""The only collectives that the library runs, and the one place where the tools watch them."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import events as _events
from shardtensor._base.context import local_work
from shardtensor._base.sites import Site, current_site
from shardtensor._collectives import ledger
from shardtensor._collectives.signatures import Signature, require_matching
from shardtensor._torch import autograd, compiling, groups

T = TypeVar("T")


class Ranks(Protocol):
    """What a collective needs to know of a ``Grid``."""

    rank: int
    size: int
    ledger: ledger.Ledger

    @property
    def device(self) -> torch.device: ...

    @property
    def group(self) -> dist.ProcessGroup: ...

    @property
    def group_order(self) -> list[int]: ...


_OBJECTS, _END_OF_BLOCK = 1, 2

#: Gives the grid on which a call on sharded tensors last communicated, or None.
latest_domain: Callable[[], Any] = lambda: None  # noqa: E731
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
    if type(outgoing) is Tensor and _is_first_of_step(grid):
        compare(grid, site, ledger.balance_of(grid.group_order.index(grid.rank), received, sent))
    grid.ledger.collectives += type(outgoing) is Tensor
    incoming = _run(site, "send", _torch.all_to_all, outgoing, received, sent, grid.group)
    return lambda: _run(site, "wait", _torch.wait, incoming)


def all_objects(grid: Ranks, ours: T) -> list[T]:
    """Every rank's object, in the order of the grid's group."""
    if dist.get_backend(grid.group) == "fake":  # One rank stands for all, as in `plan`.
        return [ours] * grid.size
    if _events.listeners:
        _events.emit(_events.COLLECTIVE, 0)
    compare(grid, site := _note(grid, (), ()), purpose=_OBJECTS)
    ledger.read_summaries()
    grid.ledger.collectives += 1
    return _run(site, "compare", _gather, grid, ours)


def expect_domain(grid: Ranks | None) -> None:
    """Forget the mesh of earlier work, some of whose ranks may have no part in what follows."""
    global latest_domain
    latest_domain = weakref.ref(grid) if grid else lambda: None


def finish_block(grid: Ranks) -> None:
    """Raise on all ranks if any has left the others, or used other plain values, since they last communicated."""
    if grid.size > 1:
        compare(grid, _note(grid, (), ()), purpose=_END_OF_BLOCK)
        ledger.read_summaries()


class BackwardPass(ledger.Step):
    """The step of all collectives in a backward pass that no call of the user's leads to."""

    #: By number. Only autograd holds them.
    _running: ClassVar[weakref.WeakValueDictionary[int, BackwardPass]] = weakref.WeakValueDictionary()
    _origin = 0
    has_communicated = False

    @classmethod
    @contextmanager
    def starting_from(cls, lineage: int) -> Iterator[None]:
        """A scope whose passes start from sharded tensors of this lineage."""
        outer, cls._origin = cls._origin, lineage
        try:
            yield
        finally:
            cls._origin = outer

    @classmethod
    def current(cls) -> BackwardPass:
        step = cls._running.get(number := autograd.backward_pass())
        if step is None:
            step = cls._running[number] = cls(cls._origin)
            autograd.after_backward(step._finish)
        return step

    def _finish(self) -> None:
        ledger.read_summaries()


def _is_first_of_step(grid: Ranks) -> bool:
    if (step := ledger.running.step) and step.lineage:
        expect_domain(grid)
    if _torch.in_backward():
        backward = BackwardPass.current()
        backward.has_communicated, step = True, step or backward
    if step is None:
        return True
    is_first = grid.ledger not in step.compared
    step.compared += (grid.ledger,) * is_first
    return is_first


def compare(grid: Ranks, site: Site | None, balance: int = 0, purpose: int = 0) -> None:
    """Swap summaries. Those on the host are read at once, before any data is sent."""
    if grid.size == 1 or dist.get_backend(grid.group) == "fake":
        return
    step = ledger.running.step or (BackwardPass.current() if _torch.in_backward() else None)
    here = site or current_site()
    with _torch.unobserved():
        row, slots = grid.ledger.summary(hash((purpose, step.lineage if step else 0)), balance, grid.device)
        rows = _run(site, "check", _torch.all_gather, row, grid.group)
        summaries = ledger.Summaries(rows, dist.get_process_group_ranks(grid.group), here, slots)
        if ledger.is_on_host(rows):
            summaries.raise_if_different(lambda: _gather(grid, here))
        else:
            ledger.keep_unread(summaries)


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
