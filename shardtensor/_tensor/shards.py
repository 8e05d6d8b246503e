"""The data behind a ShardTensor: this rank's shard, or the way to reach it through another tensor's."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardtensor._communication.movement import move, move_back, traffic
from shardtensor._layout.domain import current
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import Order, canonical, order_of
from shardtensor._lazy import policy
from shardtensor._lazy.evaluation import before_write, computed_once, shard, store
from shardtensor._lazy.nodes import Node, leaf
from shardtensor._lazy.views import Change, Rearranged
from shardtensor._torch.compiling import GraphBreak, is_recording
from shardtensor._torch.tracing import is_tracing, outside_tracing

T = TypeVar("T")

#: A view of a view keeps its parent up to this depth.
_LONGEST_CHAIN = 24
_READ = "an op needs all of it"


class View(NamedTuple):
    """One step from a tensor to a view of it."""

    #: The layout of the viewed tensor under which the step is local.
    needs: ShardTensorSpec
    #: The layout of the result.
    spec: ShardTensorSpec
    apply: Callable[[Tensor], Tensor]
    #: For a step that computes its values (conjugation), the way back.
    undo: Callable[[Tensor], Tensor] | None = None
    #: The same step for the lazy graph, if that can follow it.
    change: Change | None = None


class Form:
    """All that a plan needs to know of a sharded operand. Equal ones are one object, which is quick to look up."""

    _existing: ClassVar[weakref.WeakValueDictionary[Any, Form]] = weakref.WeakValueDictionary()

    def __init__(self, spec: ShardTensorSpec, strides: tuple[int, ...], offset: int, dtype: torch.dtype) -> None:
        self.spec, self.strides, self.offset, self.dtype = spec, strides, offset, dtype

    @classmethod
    def of(cls, *facts: Any) -> Form:
        return cls._existing.get(facts) or cls._existing.setdefault(facts, cls(*facts))


class Shards:
    """A tensor's shard is stored, or it is a node of the lazy graph, or it is a view of another tensor's.

    Making a view never communicates. A view that no rank can take of its own shard is *indirect*: it fetches from its
    parent on every read and sends back on every write.
    """

    #: The storage offset that the unsharded tensor would have.
    offset = 0
    #: The owner of the memory, if this is a view. Its ``writes`` counts for all aliases.
    base: Shards | None = None
    writes = 0
    #: Whether the user asked for a pending sum. Those that the library defers are invisible.
    declared_partial = False
    #: Whether this stands, in a graph that is being compiled, for a copy of an indirect view's shard.
    is_copy = False
    #: Whether other code holds the memory as a plain tensor, and may write to it unseen.
    is_exposed = False
    #: Whether it was made from plain tensors alone, and is sharded only because a block chose so.
    is_born = False
    #: A hash of the calls that made it, equal on all ranks. It is 0 until the call that makes it returns.
    lineage = 0
    #: Whether it is a scalar made with plain values that the ranks have not compared.
    is_unchecked = False
    is_indirect = False
    _is_borrowed = False
    _node: Node | None = None
    _parent: Shards | None = None
    _step: View | None = None
    #: How many views lead from the root to this one, if the lazy graph can follow them all.
    _distance: int | None = 0
    #: The latest copy in another layout, with the count of writes that it is good for.
    _kept: tuple[int, Any, Any] | None = None
    _lent: tuple[int, Tensor] | None = None

    def __init__(self, local: Tensor, spec: ShardTensorSpec, strides: tuple[int, ...]) -> None:
        self._local: Tensor | None = local
        self.spec = spec
        #: The strides that the unsharded tensor would have.
        self.strides = strides
        self.dtype, self.device = local.dtype, local.device
        #: The domain of the sample that it belongs to, or of the block that made it.
        self.domain = current.domain

    @staticmethod
    def of_node(node: Node, strides: tuple[int, ...], is_borrowed: bool = False) -> Shards:
        shards = Shards.__new__(Shards)
        shards.spec, shards.strides, shards.dtype, shards.device = node.spec, strides, node.dtype, node.device
        shards._local, shards._is_borrowed, shards.domain = None, is_borrowed, current.domain
        if is_tracing():  # The compiler tells a fake tensor by what it stores.
            shards._placeholder = torch.empty(0, dtype=node.dtype, device=node.device)
        shards._hold(node)
        return shards

    def _hold(self, node: Node) -> None:
        if not self._is_borrowed:
            if node.is_stored or node.is_fixed or node.consumers or node.holders:  # It needs memory of its own.
                node = Rearranged(node, tuple(range(len(node.shape))), node.spec)
            node.order = self.order
        self._node = node
        node.holders.add(self)

    @cached_property
    def _placeholder(self) -> Tensor:
        with outside_tracing():
            return torch.empty(0, dtype=self.dtype, device=self.device)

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
    def root_size(self) -> int:
        """The bytes of the largest shard of the tensor that this one may be a view of."""
        root = self.base or self
        return root.spec.largest_shard * root.dtype.itemsize

    @property
    def is_lazy(self) -> bool:
        node = (self.base or self)._node
        return node is not None and not node.is_stored

    @property
    def is_deferred(self) -> bool:
        node = self.root._node
        return node is not None and node.is_deferred and self._distance is not None

    @property
    def is_followed(self) -> bool:
        """Whether the lazy graph can refer to the value, and would learn of a write to it."""
        return self._distance is not None and not self.root.is_exposed

    @property
    def is_at_hand(self) -> bool:
        """Whether reading the shard takes neither computing nor communicating."""
        return not self.is_lazy and (not self.is_indirect or bool(self._lent and self._lent[0] == self.root.writes))

    @property
    def stored(self) -> Tensor:
        """The plain tensor that holds the memory. A lazy value has an empty one."""
        if self._local is not None:
            return self._local
        if self._parent:
            return self._parent.stored
        return self._node.value if self._node and self._node.value is not None else self._placeholder

    @property
    def memory(self) -> list[Tensor]:
        """Every plain tensor from which a later read may be served."""
        own = [self.stored, *(self._lent[1:] if self._lent else ())]
        return own + self._parent.memory if self._local is None and self._parent else own

    def _link(self) -> tuple[Shards, View]:
        assert self._parent and self._step
        return self._parent, self._step

    def viewed(self, step: View, strides: tuple[int, ...], offset: int, dtype: torch.dtype) -> Shards:
        view = Shards.__new__(Shards)
        view.spec, view.strides, view.dtype, view.device = step.spec, strides, dtype, self.device
        view.domain = current.domain or self.domain
        view.base, view.offset, view.declared_partial = self.root, offset, self.declared_partial
        view._local, view._parent, view._step = None, self, step
        view.is_indirect = self.is_indirect or bool(step.undo) or not same_shards(self.spec, step.needs)
        can_follow = step.change and not view.is_indirect and self._distance is not None and step.spec.largest_shard
        view._distance = self._distance + 1 if can_follow and self._distance < _LONGEST_CHAIN else None  # type: ignore[operator]
        if self.is_lazy and not view.is_indirect and self._distance in (None, _LONGEST_CHAIN):
            self.root.read()  # A longer chain of views would be too deep to follow.
            self.read()
        view._take_from_parent()
        if view._local is None and is_recording() and not self.is_lazy:
            view.lend()  # If the view is an output, the compiler asks for it only after backward, which is too late.
        return view

    def _take_from_parent(self) -> None:
        parent, step = self._link()
        if parent._local is None or self.is_indirect:
            self.is_indirect |= parent.is_indirect
            return
        try:
            self._local = step.apply(parent._local)
        except RuntimeError:  # Strides that allow a view of the whole need not allow it of a shard.
            self.is_indirect = True
        if self._local is not None and self._distance is None:
            self._parent = None

    def node(self) -> Node:
        """The present value, for a tensor that ``is_followed``."""
        if self.base:
            parent, step = self._link()
            assert step.change
            return step.change.apply(parent.node(), self.spec)
        if self._node is None:
            self._node = leaf(self.read(), self.spec)
            self._node.holders.add(self)
        return self._node

    def settle(self) -> None:
        policy.settle(self.root.node())

    @property
    def can_redefine(self) -> bool:
        """Whether a write may just change how the value is computed."""
        if self._parent is None or self._distance is None:
            return self.is_lazy and self.base is None and not self._is_borrowed
        parent, step = self._link()
        return bool(step.change and step.change.is_reversible(self.spec)) and parent.can_redefine

    def redefine(self, node: Node) -> None:
        if self.base:
            parent, step = self._link()
            assert step.change
            return parent.redefine(step.change.undo(node, parent.node()))
        self.node().holders.discard(self)
        self.writes += 1
        self._hold(node)
        return self.settle()

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """``make()``, or what it gave last time if the tensor has not changed. The turns of a loop move it once."""
        if self._kept is None or self._kept[:2] != (self.root.writes, key):
            self._kept = self.root.writes, key, make()
            if isinstance(self._kept[2], Node):
                self._kept[2].holders.add(self)
        return self._kept[2]

    def _through(self, staged: Tensor) -> tuple[Tensor, Tensor]:
        step = self._link()[1]
        try:
            return staged, step.apply(staged)
        except RuntimeError:
            staged = staged.clone(memory_format=torch.contiguous_format)
            return staged, step.apply(staged)

    def read(self) -> Tensor:
        """This rank's shard, with any pending sum still pending."""
        if self._local is not None:
            return self._local
        if self.base is None:
            if self._is_borrowed:
                return shard(self.node(), _READ)
            # Another tensor object, so that the memory's count of users tells whether anyone still holds it.
            self._local = store(self.node(), _READ).detach()
            return self._local
        if self._lent and self._lent[0] == self.root.writes:
            return self._lent[1]
        if self.is_lazy and self.is_followed and 2 * self.spec.largest_shard < self.root.spec.largest_shard:
            return computed_once(self.node(), may_alias=False)
        parent, step = self._link()
        theirs = parent.fetch(step.needs)
        self._take_from_parent()
        return self._through(theirs)[1] if self._local is None else self._local

    def fetch(self, spec: ShardTensorSpec, order: Order | None = None) -> Tensor:
        """This rank's shard under another layout; only to be read."""
        if spec is self.spec:
            return self.read()
        if self.spec.partial and not spec.partial and not self.declared_partial and spec.cuts == self.spec.cuts:
            # A deferred sum is done once, however many ops read it.
            return self.remembered("sum", lambda: move(self.read(), self.spec, spec, order or self.order))
        return move(self.read(), self.spec, spec, order or self.order)

    def expose(self) -> None:
        """Get ready for writes that will come unseen, at any time."""
        self._expect_write()
        self.root.is_exposed = True

    def lend(self) -> Tensor:
        """This rank's shard, for code that may write to it unseen before it returns. Asking again is free."""
        self.root.read()
        if not self.is_indirect:
            self.read()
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
        root.read()
        root.writes += 1
        if node := root._node:
            root._node = root._kept = None
            node.holders.discard(root)
            before_write(node)

    @contextmanager
    def writing(self, spec: ShardTensorSpec) -> Iterator[Tensor]:
        """This rank's shard under ``spec``, to change in place. Every alias sees the change."""
        self._expect_write()
        if not same_shards(self.spec, spec):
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


def same_shards(first: ShardTensorSpec, second: ShardTensorSpec) -> bool:
    if first is second or first == second:
        return True
    same_shape = first.local_shape == second.local_shape
    return first.partial == second.partial and same_shape and not traffic(first, second) and not traffic(second, first)
