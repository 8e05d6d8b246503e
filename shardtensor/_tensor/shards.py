"""The data behind a ShardTensor: this rank's shard, or the way to reach it through another tensor's."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from shardtensor._communication.movement import move, move_back, traffic
from shardtensor._layout.domain import current
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import Order, canonical, order_of
from shardtensor._torch.compiling import GraphBreak, is_recording


class View(NamedTuple):
    """One step from a tensor to a view of it."""

    #: The layout of the viewed tensor under which the step is local.
    needs: ShardTensorSpec
    #: The layout of the result.
    spec: ShardTensorSpec
    apply: Callable[[Tensor], Tensor]
    #: For a step that computes its values (conjugation), the way back.
    undo: Callable[[Tensor], Tensor] | None = None


class Form:
    """All that a plan needs to know of a sharded operand. Equal ones are one object, which is quick to look up."""

    _existing: ClassVar[weakref.WeakValueDictionary[Any, Form]] = weakref.WeakValueDictionary()

    def __init__(self, spec: ShardTensorSpec, strides: tuple[int, ...], offset: int, dtype: torch.dtype) -> None:
        self.spec, self.strides, self.offset, self.dtype = spec, strides, offset, dtype

    @classmethod
    def of(cls, *facts: Any) -> Form:
        return cls._existing.get(facts) or cls._existing.setdefault(facts, cls(*facts))


class Shards:
    """Making a view never communicates. A view that no rank can take of its own shard is *indirect*:
    it keeps its parent, fetches from it on every read and sends back on every write.
    """

    #: For a value that nothing has read yet, how to compute the shard.
    compute: Callable[[], Tensor] | None = None
    #: The storage offset that the unsharded tensor would have.
    offset = 0
    #: The owner of the memory, if this is a view. Its ``writes`` counts for all aliases.
    base: Shards | None = None
    writes = 0
    #: Whether the user asked for a pending sum. Those that the library defers are invisible.
    declared_partial = False
    #: Whether this stands, in a graph that is being compiled, for a copy of an indirect view's shard.
    is_copy = False
    #: Whether it was made from plain tensors alone, and is sharded only because a block chose so.
    is_born = False
    #: Snapshots that share this memory until it is written to.
    _snapshots: weakref.WeakSet[Shards] | None = None
    #: For such a snapshot, whose memory it is.
    _lender: Shards | None = None
    _parent: Shards | None = None
    _step: View | None = None
    _kept: dict[ShardTensorSpec, tuple[int, set[Any], Tensor]] | None = None
    _lent: tuple[int, Tensor] | None = None

    def __init__(self, local: Tensor, spec: ShardTensorSpec, strides: tuple[int, ...]) -> None:
        self._local: Tensor | None = local
        self.spec = spec
        #: The strides that the unsharded tensor would have.
        self.strides = strides
        self.dtype, self.device = local.dtype, local.device
        #: The domain of the sample that it belongs to, or of the block that made it.
        self.domain = current.domain

    @cached_property
    def form(self) -> Form:
        return Form.of(self.spec, self.strides, self.offset, self.dtype)

    @property
    def order(self) -> Order:
        return order_of(self.strides)

    @property
    def root(self) -> Shards:
        return self.base or self

    @property
    def is_indirect(self) -> bool:
        return self._parent is not None

    @property
    def is_at_hand(self) -> bool:
        """Whether reading the shard takes neither computing nor communicating."""
        return not self.compute and (not self.is_indirect or bool(self._lent and self._lent[0] == self.root.writes))

    @property
    def stored(self) -> Tensor:
        """The plain tensor that holds the memory."""
        return self._local if self._local is not None else self._link()[0].stored

    @property
    def memory(self) -> list[Tensor]:
        """Every plain tensor from which a later read may be served."""
        return [self.stored, *(self._lent[1:] if self._lent else ()), *(self._parent.memory if self._parent else ())]

    def _link(self) -> tuple[Shards, View]:
        assert self._parent and self._step
        return self._parent, self._step

    def viewed(self, step: View, strides: tuple[int, ...], offset: int, dtype: torch.dtype) -> Shards:
        view = Shards(self.stored, step.spec, strides)
        view.domain = view.domain or self.domain
        view.base, view.offset, view.dtype, view.declared_partial = self.root, offset, dtype, self.declared_partial
        if self._local is not None and not self.compute and not step.undo and _same_shards(self.spec, step.needs):
            try:
                view._local = step.apply(self._local)
                return view
            except RuntimeError:  # Strides that allow a view of the whole need not allow it of a shard.
                pass
        view._local, view._parent, view._step = None, self, step
        if is_recording() and not self.root.compute:
            view.lend()  # If the view is an output, the compiler asks for it only after backward, which is too late.
        return view

    def snapshot(self) -> Shards:
        """The present values, which later writes do not reach. They are only copied if there is such a write."""
        snapshot, root = Shards(self.read(), self.spec, self.strides), self.root._lender or self.root
        snapshot._lender = root
        root._snapshots = root._snapshots or weakref.WeakSet()
        root._snapshots.add(snapshot)
        return snapshot

    def _through(self, staged: Tensor) -> tuple[Tensor, Tensor]:
        step = self._link()[1]
        try:
            return staged, step.apply(staged)
        except RuntimeError:
            staged = staged.clone(memory_format=torch.contiguous_format)
            return staged, step.apply(staged)

    def read(self) -> Tensor:
        """This rank's shard, with any pending sum still pending."""
        if self.compute:
            self._local, self.compute = self.compute(), None
        if self._local is not None:
            return self._local
        if self._lent and self._lent[0] == self.root.writes:
            return self._lent[1]
        parent, step = self._link()
        return self._through(parent.fetch(step.needs))[1]

    def fetch(self, spec: ShardTensorSpec, order: Order | None = None, turn: object = None) -> Tensor:
        """This rank's shard under another layout; only to be read.

        A loop that needs the same thing on every turn passes something that differs between
        turns, and the data moves once. Meeting a turn again means that a new loop has begun.
        """
        if spec is self.spec:
            return self.read()
        if self.spec.partial and not spec.partial and not self.declared_partial and spec.cuts == self.spec.cuts:
            turn = object()  # A deferred sum is done once, however many ops read it.
        if not turn or not (self.is_indirect or traffic(self.spec, spec)):
            return move(self.read(), self.spec, spec, order or self.order)
        writes, turns, kept = (self._kept or {}).get(spec, (-1, set(), None))
        if kept is None or writes != self.root.writes or turn in turns:
            self._kept = None
            turns, kept = set(), move(self.read(), self.spec, spec, order or self.order)
            self._kept = {spec: (self.root.writes, turns, kept)}
        turns.add(turn)
        return kept

    def lend(self) -> Tensor:
        """This rank's shard, for code that may write to it unseen. Asking again does not communicate."""
        if not self.is_indirect:
            self._expect_write()
            self._local = canonical(self.read(), self.order)
            return self._local
        self._lent = self.root.writes, canonical(self.read(), self.order)
        return self._lent[1]

    def _expect_write(self) -> None:
        root = self.root
        if root.is_copy:
            raise GraphBreak("a write through a view whose elements lie on other ranks")
        if root.compute:
            root.read()
        root.writes += 1
        while root._snapshots:
            snapshot = root._snapshots.pop()
            snapshot._local, snapshot._lender = snapshot.read().clone(), None

    @contextmanager
    def writing(self, spec: ShardTensorSpec) -> Iterator[Tensor]:
        """This rank's shard under ``spec``, to change in place. Every alias sees the change."""
        self._expect_write()
        if not _same_shards(self.spec, spec):
            with self.writing(self.spec) as own:
                staged = move(own, self.spec, spec, self.order).clone()
                before = None if spec.is_partition else staged.clone()
                yield staged
                _store(
                    own, move(staged, spec, self.spec) if before is None else self._merged(own, before, staged, spec)
                )
        elif self._local is not None:
            yield self._local
        else:
            parent, step = self._link()
            with parent.writing(step.needs) as theirs:
                staged, ours = self._through(theirs)
                yield ours
                if step.undo:
                    _store(theirs, step.undo(ours))
                elif staged is not theirs:
                    _store(theirs, staged)

    def _merged(self, own: Tensor, before: Tensor, after: Tensor, windows: ShardTensorSpec) -> Tensor:
        """This rank's shard after writes to windows. A copy that no one changed must not undo a change to another."""
        is_changed = (after != before) & ~(after.isnan() & before.isnan())

        def keep_changes(values: Tensor, later: Tensor) -> None:
            values.copy_(later.where(later != 0, values))

        changes = move_back(after.masked_fill(~is_changed, 0), windows, self.spec, None, keep_changes)
        return changes.where(move_back(is_changed, windows, self.spec, None, Tensor.logical_or_), own)


def _store(target: Tensor, values: Tensor) -> None:
    for dim, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[dim] > 1:  # copy_ refuses to write one element several times
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)


def _same_shards(first: ShardTensorSpec, second: ShardTensorSpec) -> bool:
    if first is second or first == second:
        return True
    same_shape = first.local_shape == second.local_shape
    return first.partial == second.partial and same_shape and not traffic(first, second) and not traffic(second, first)
