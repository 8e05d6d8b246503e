"""``trace``: what a block of code sent, gathered, stored and held whole, by source line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base import events as _events
from shardtensor._base.errors import format_bytes
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch import ops
from shardtensor._dispatch.call import is_strided
from shardtensor._layout.grid import LARGE
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.origins import Origins
from shardtensor._tools.tables import outline, table
from shardtensor._torch.compiling import never_compiled

#: Faults first.
_KINDS = (_events.GATHER, _events.MISSED_FUSION, _events.PLAIN_TENSOR, _events.STORED, _events.COLLECTIVE)
_NOUNS = {kind: kind for kind in _KINDS} | {_events.STORED: "stored value"}


class Row(NamedTuple):
    #: "gather", "missed fusion", "plain tensor", "stored" or "collective".
    kind: str
    #: ``file:line in function``.
    line: str
    op: str
    calls: int
    #: For collectives, the total that this rank sent; else the size of the largest tensor on it.
    bytes: int
    #: That tensor; or for a stored value, why streaming stored it.
    detail: str


class Trace:
    """What :func:`trace` saw on this rank. Print it for a table."""

    def __init__(self, large: int = LARGE) -> None:
        self._large = large
        self._rows: dict[tuple[str, ...], Row] = {}
        self._short_places: dict[str, str] = {}
        self._origins = Origins()

    @property
    def rows(self) -> list[Row]:
        """Named tuples ``(kind, line, op, calls, bytes, detail)``, by kind and then largest first."""
        return sorted(self._rows.values(), key=lambda row: (_KINDS.index(row.kind), -row.bytes))

    @property
    def sent(self) -> int:
        """The bytes that this rank sent."""
        return sum(row.bytes for row in self._rows.values() if row.kind == _events.COLLECTIVE)

    def _record(self, kind: str, size: int, detail: str) -> None:
        if kind == _events.STORED and size < self._large:
            return
        site = self._origins.site()
        self._short_places[site.place] = site.short_place
        # One op may store several values, each for its own reason.
        key = kind, site.place, site.op, detail if kind == _events.STORED else ""
        old = self._rows.get(key) or Row(kind, site.place, site.op, 0, 0, detail)
        size, detail = (old.bytes + size, "") if kind == _events.COLLECTIVE else max(old[-2:], (size, detail))
        self._rows[key] = old._replace(calls=old.calls + 1, bytes=size, detail=detail)

    def __repr__(self) -> str:
        rows = self.rows
        calls = {kind: sum(row.calls for row in rows if row.kind == kind) for kind in _KINDS}
        totals = ", ".join(f"{count} {_NOUNS[kind]}{'s' * (count != 1)}" for kind, count in calls.items())
        cells = (
            (row.kind, self._short_places[row.line], row.op, row.calls, format_bytes(row.bytes), row.detail)
            for row in rows
        )
        header = ("Kind", "Line", "Op", "Calls", "Bytes", "Detail")
        return f"{totals}, {format_bytes(self.sent)} sent" + f"\n{table(header, cells, numbers=(3, 4))}" * bool(rows)


@contextmanager
def trace(*, large: int = LARGE) -> Iterator[Trace]:
    """Record this rank's collectives, gathers, missed fusions, large plain tensors and stored values, by source line.

    It never communicates, so one rank may trace alone. Work in backward counts for the line that ran its forward.
    A value that streaming stored is listed at the line that had it computed, with the reason.

    Args:
        large: The bytes from which a stored shard is listed, or a new plain tensor, which every rank holds whole.
    """
    report = Trace(large)
    with _events.listening(report._record), _TraceMode(report):
        yield report


class _TraceMode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, report: Trace) -> None:
        super().__init__()
        self._report = report

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep ``torch.compile`` on under this mode."""
        return True

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._report._origins.note_op()
        if not isinstance(func, _torch.OpOverload):
            return func(*args, **(kwargs or {}))
        if ShardTensor in types:
            return ops.dispatch(func, args, kwargs or {})
        with _torch.lazy_conjugation():
            result = func(*args, **(kwargs or {}))
        if not _context.thread.working_locally and not func.is_view and not _torch.schema(func).is_mutable:
            for tensor in tensors_in(result):
                if self._is_large(tensor) and not any(_torch.shares_memory(tensor, t) for t in tensors_in(args)):
                    self._report._record(_events.PLAIN_TENSOR, tensor.nbytes, outline(tensor))
        return result

    def _is_large(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and not tensor.is_meta and is_strided(tensor)
        return is_plain and tensor.nbytes >= self._report._large
