"""A dispatch mode that counts the memory which fake tensors would take, and answers for their missing values."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base import events as _events
from shardtensor._base.sites import Site, current_site
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch.call import is_strided
from shardtensor._tools.origins import Origins
from shardtensor._tools.recipes import NoValue, UnknownValue
from shardtensor._tools.tables import outline
from shardtensor._tools.values import Values
from shardtensor._torch import fakes

#: Ops by which the user reads a sharded value. A read inside any other is the library's own.
_READS = {"item", "tolist", "is_nonzero", "equal", "allclose", "__format__", "__contains__"}
_READS |= {"__bool__", "__int__", "__index__", "__float__", "__complex__"}

_composite = functools.cache(_torch.composite_kernel)


@dataclass
class Cost:
    """What a stretch of work took: its most memory above that at its start, and its traffic."""

    memory: int = 0
    sent: int = 0
    collectives: int = 0


class Simulation(fakes.FastMode):
    """The mode that counts memory. Enter it before ``domain_parallel``, so that it sees each rank's own tensors."""

    def __init__(self, assumed: Mapping[str, Any]) -> None:
        super().__init__()
        self._assumed, self._origins = assumed, Origins()
        self._storages: dict[int, weakref.ref[Any]] = {}
        self._held: Counter[Site | None] = Counter()
        self._is_at_peak = self._is_counting = False
        self.live = self.peak = self.base = 0
        #: The most memory since the innermost ``costing`` began.
        self._high = 0
        self.sent = self.collectives = 0
        #: The outermost module that is running, and the one that ran at the peak.
        self._stage = self.stage_at_peak = ""
        self.values = Values(lambda: bool(assumed) and self._key(self._origins.site()) is not None)
        self._held_at_peak: Counter[Site | None] = Counter()
        #: The size and outline of the largest tensor that each site made.
        self.largest: dict[Site, tuple[int, str]] = {}
        self.guesses = self.values.guesses

    @property
    def held_at_peak(self) -> Counter[Site | None]:
        return self._held.copy() if self._is_at_peak else self._held_at_peak

    def start_counting(self) -> None:
        """From here on, the results of ops take memory. Making the sample takes none."""
        self._is_counting, self.base = True, self.live

    def count(self, tensors: Iterable[Tensor], find_site: Callable[[], Site | None] = lambda: None) -> int:
        """Start counting these tensors' memory, and return how much of it is new."""
        before = self.live
        for tensor in tensors:
            is_fake = isinstance(tensor, fakes.FakeTensor) and tensor.device.type != "meta" and is_strided(tensor)
            if is_fake and id(storage := tensor.untyped_storage()) not in self._storages:
                self._add(storage, find_site(), tensor)
        return self.live - before

    def _add(self, storage: Any, site: Site | None, tensor: Tensor) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            del self._storages[key]
            self._shrink(size, site)

        self._storages[key] = weakref.ref(storage, release)
        self._grow(size, site)
        if site and size > self.largest.get(site, (0, ""))[0]:
            self.largest[site] = size, outline(tensor)

    def _grow(self, size: int, site: Site | None) -> None:
        self.live += size
        self._held[site] += size
        self._high = max(self._high, self.live)
        if self.live > self.peak:
            self.peak, self.stage_at_peak, self._is_at_peak = self.live, self._stage, True

    def _shrink(self, size: int, site: Site | None) -> None:
        self._held_at_peak, self._is_at_peak = self.held_at_peak, False
        self.live -= size
        self._held[site] -= size

    def note_event(self, kind: str, size: int, _: str) -> None:
        if kind == _events.COLLECTIVE:
            self.sent += size
            self.collectives += 1

    @contextmanager
    def in_stage(self, name: str) -> Iterator[None]:
        outer, self._stage = self._stage, self._stage or name
        try:
            yield
        finally:
            self._stage = outer

    @contextmanager
    def costing(self) -> Iterator[Cost]:
        """The cost of a block, filled in when it ends."""
        cost, start, outer = Cost(), (self.live, self.sent, self.collectives), self._high
        self._high = self.live
        try:
            yield cost
        finally:
            ends = self._high, self.sent, self.collectives
            cost.memory, cost.sent, cost.collectives = (end - first for end, first in zip(ends, start, strict=True))
            self._high = max(self._high, outer)

    def repeat(self, cost: Cost) -> None:
        """Count work that is not run again."""
        self._grow(cost.memory, None)
        self._shrink(cost.memory, None)
        self.sent += cost.sent
        self.collectives += cost.collectives

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is fakes.DEVICE and type(args[0]) is fakes.FakeTensor:
            return args[0].fake_device
        self._origins.note_op()
        if any(kind is not fakes.FakeTensor for kind in types):
            return NotImplemented  # The subclass runs it, and its local ops come back here.
        if composite := _composite(func):  # As under inference_mode. Its intermediate results count too.
            with self:
                return composite(*args, **(kwargs or {}))
        try:
            result = self.run(func, args, kwargs or {})
        except fakes.DataDependentOutputException:
            return self._value(args[0].dtype if func is torch.ops.aten._local_scalar_dense.default else torch.bool)
        except fakes.DynamicOutputShapeException:
            result = fakes.with_unknown_length(func, args, kwargs or {}, self.supplied_length())
        if self._is_counting and not func.is_view:
            self.count(tensors_in(result), self._origins.site)
        return result

    def supplied_length(self) -> int:
        with suppress(NoValue):
            return self.values.length()
        site = self._origins.site()  # Backward must get the length that forward got.
        if (selection := self.values.running_mask()) and self._key(site) is None:
            # All of a list, or one pair in each row: masks of pairs that a model computes, as of clashes, are sparse.
            self.guesses[site.place] = count = max(selection[1], default=1) if all(selection[1]) else 0
            return count
        return self._supplied(site, "gives a shape that depends on values", "the unknown length")

    def _key(self, site: Site) -> str | None:
        return next((key for key in self._assumed if f"/{site.file}:{site.line}".endswith(f"/{key}")), None)

    def _supplied(self, site: Site, problem: str, wanted: str) -> Any:
        if (key := self._key(site)) is None:
            raise UnknownValue(
                f"{site.op} {problem}, which a plan cannot compute\n  at {site.place}\n"
                "They come from weights, from torch.empty, or from a tensor that is too large. "
                f'Supply {wanted} with assume={{"{site.short_place}": N}}, where N may be a function of the length.'
            )
        return self._assumed[key]

    def _value(self, dtype: torch.dtype) -> Any:
        site, is_flag = current_site(), dtype in (torch.bool, torch.uint8)
        is_users = not _context.thread.working_locally or site.op in _READS
        if not is_users and is_flag:
            return False  # The library asks whether some rank has failed.
        if not is_users and not dtype.is_floating_point:
            raise UnknownValue(
                f"{site.op} lays its result out by the values of a sharded tensor, and a plan has no values\n"
                f"  at {site.place}\nFor the plan, put an op with a result of the expected shape in its place."
            )
        if self._key(site) is None and (is_flag or dtype.is_floating_point):
            return self.guesses.setdefault(site.place, False if is_flag else 0.0)
        return self._supplied(site._replace(op="The model"), "reads integers", "the number")
