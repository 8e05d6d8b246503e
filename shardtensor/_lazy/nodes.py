"""The nodes of the lazy graph. A node is a value that never changes, and it can compute any box of its shard.

Ranks must take the same collectives, so every decision that leads to one reads only facts that all ranks share:
layouts, ``is_stored`` and the summaries of a node's graph. ``value`` is each rank's own affair.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor._base.sites import user_frame
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._layout import strides
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy.weak import WeakGroup

#: A range of each dim of a shard.
Box = tuple[tuple[int, int], ...]
#: For each dim of one tensor, the dim of another that it corresponds to, if any.
Dims = tuple[int | None, ...]

LOST = "A lazy value is lost, since an earlier attempt to compute it failed half-way. Run the step again."

_numbers = itertools.count(1)
_NONE: dict[int, int] = {}


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, length) for length in shape)


def shape_of(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def narrowed(tensor: Tensor, box: Box) -> Tensor:
    shape = tensor.shape
    for dim, (start, stop) in enumerate(box):
        if stop - start != shape[dim]:
            tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def followed(box: Box, dims: Dims, shape: Sequence[int]) -> Box:
    """The box of a tensor whose dims follow those of ``box``, and are whole where they follow none."""
    return tuple([(0, shape[own]) if dim is None else box[dim] for own, dim in enumerate(dims)])


class Recorded(NamedTuple):
    """The op that made a node, for rewrites to recognise. Its tensors are the node's inputs, and are not kept here."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: Any = None
    requires_grad: tuple[bool, ...] = ()


class Node:
    """A value on a mesh. This class itself serves for leaves, which are stored from the start."""

    #: Whether a block of it shares the memory of its input's block.
    is_view = False
    #: Whether its kernel is pure, and has a ``repr`` that says all that it does.
    is_fusable = False
    call: Recorded | None = None
    #: What a rewrite has left here for a later one.
    note: Any = None
    #: The memory order in which to store it.
    order: strides.Order | None = None
    value: Tensor | None = None
    #: Whether every rank has the value, and whether some rank may have computed it alone.
    is_stored = is_fixed = False
    #: Whether ``value`` is memory that the evaluator allocated, and may use again once nothing can reach it.
    owns_value = False
    #: Whether it is the input of a normalisation.
    is_normalised = False

    # Summaries of the graph below the node.
    depth: int
    #: The bytes of each stored shard that it keeps alive, by its node's number. Nodes share these dicts.
    leaves: dict[int, int]
    #: Those of them that are copies which only this graph holds.
    copies: dict[int, int]
    #: The bytes of the largest part of a leaf that it reads, and of its largest value.
    reads: int
    widest: int
    #: The number of the latest sum over positions that it waits for, or zero.
    latest_sum: int
    #: The most linear layers on one path through it.
    projections: int
    #: Whether it holds a product or a collective that a rewrite may still replace.
    is_deferred: bool
    #: Whether it reads memory that can change unseen.
    is_volatile: bool
    #: Whether it is a sum, however rearranged, with a stored term of about its size: a residual stream.
    adds_to_stored: bool
    #: What to warn of if the value has to be stored.
    warning: str | None

    def __init__(
        self, spec: ShardTensorSpec, dtype: torch.dtype, device: torch.device, inputs: Sequence[Node] = ()
    ) -> None:
        self.spec, self.dtype, self.device, self.inputs = spec, dtype, device, tuple(inputs)
        self.shape, self.number = spec.local_shape, next(_numbers)
        #: Equal for nodes that are the same view of the same value.
        self.key: Hashable = self.number
        #: The bytes of the largest shard.
        self.size = spec.largest_shard * dtype.itemsize
        self.consumers: WeakGroup[Node] = WeakGroup()
        #: The tensors whose value this is.
        self.holders: WeakGroup[Any] = WeakGroup()
        self._summarise()
        for source in inputs:
            source.consumers.add(self)

    def _count_leaves(self) -> None:
        depth, leaves, copies = 0, _NONE, _NONE
        for source in self.inputs:
            depth = source.depth if source.depth > depth else depth
            leaves = leaves | source.leaves if leaves else source.leaves
            copies = copies | source.copies if copies else source.copies
        self.depth, self.leaves, self.copies = depth + 1, leaves, copies

    def _summarise(self) -> None:
        """Every lazy op runs this several times, hence the one flat loop."""
        self._count_leaves()
        self.reads = self.latest_sum = self.projections = stored_terms = 0
        self.widest, self.is_deferred, self.is_volatile, self.warning = self.size, False, False, None
        for source in self.inputs:
            if source.reads > self.reads:
                self.reads = source.reads
            if source.widest > self.widest:
                self.widest = source.widest
            if source.latest_sum > self.latest_sum:
                self.latest_sum = source.latest_sum
            if source.projections > self.projections:
                self.projections = source.projections
            if source.warning and not self.warning and 2 * self.size >= source.size:
                self.warning = source.warning
            self.is_deferred |= source.is_deferred
            self.is_volatile |= source.is_volatile
            stored_terms += source.size * source.adds_to_stored
        self.adds_to_stored = self.is_stored or 2 * stored_terms >= self.size

    @property
    def pinned(self) -> int:
        return sum(self.leaves.values())

    @property
    def is_open(self) -> bool:
        """Whether every rank still has the inputs."""
        return not self.is_stored and (self.is_deferred or not self.is_fixed)

    def dependants(self, counts: Callable[[Node], bool] = bool) -> list[Node]:
        """The nodes that are computed from this one through nodes that count, oldest first."""
        found: set[Node] = set()
        pending = [self]
        while pending:
            for consumer in pending.pop().consumers:
                if consumer not in found and counts(consumer):
                    found.add(consumer)
                    pending.append(consumer)
        return sorted(found, key=lambda each: each.number)

    def keep(self, value: Tensor) -> None:
        """Hold the value, and let go of what it was computed from."""
        for source in self.inputs:
            source.consumers.discard(self)
        self.value, self.inputs = value, ()

    def mark_stored(self) -> None:
        """Note that every rank has the value."""
        self.is_stored = True
        self._summarise()
        self.depth, self.leaves, self.reads = 0, {self.number: self.size}, self.size
        for each in self.dependants(lambda node: node.is_open):
            each._count_leaves()

    def widened(self, box: Box) -> Box:
        """The smallest box around this one that can be computed."""
        return box

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        """The blocks from which a box is computed."""
        raise NotImplementedError

    def kernel(self, box: Box, count: int) -> Callable[..., Any] | None:
        """The function that makes a box of the ``count`` blocks that it needs, or None if it is the first of them."""
        raise NotImplementedError

    def bytes_of(self, box: Box) -> int:
        size = self.dtype.itemsize
        for start, stop in box:
            size *= stop - start
        return size

    def input_dims(self) -> Sequence[Dims] | None:
        """For each input, the dim of this node that each of its dims follows index by index."""
        return None

    def moved(self, spec: ShardTensorSpec) -> Node | None:
        """The same value in another layout, if that costs nothing."""
        return None

    def followed_by(self, other: Node, dim: int, spec: ShardTensorSpec) -> Node | None:
        """One node for this and the next piece of a concatenation, if there is one."""
        return None

    def plus(self, other: Node) -> Node | None:
        """A node for the sum that is simpler than an addition, if there is one."""
        return None


def leaf(local: Tensor, spec: ShardTensorSpec, is_volatile: bool = False) -> Node:
    node = Node(spec, local.dtype, local.device)
    node.keep(local)
    node.mark_stored()
    node.is_volatile = is_volatile
    if is_volatile and not spec.cut_axes:
        node.leaves, node.reads = {}, 0  # Storing a value would not free its weights.
    return node


class Constant(Node):
    """One number everywhere, or with ``None`` uninitialised memory."""

    def __init__(self, fill: Any, spec: ShardTensorSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(spec, dtype, device)
        self.fill = fill

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        return []

    def kernel(self, box: Box, count: int) -> Callable[..., Any]:
        return functools.partial(self._block, box)

    def _block(self, box: Box) -> Tensor:
        block = torch.empty(shape_of(box), dtype=self.dtype, device=self.device)
        return block if self.fill is None else block.fill_(self.fill)

    def input_dims(self) -> Sequence[Dims]:
        return ()

    def moved(self, spec: ShardTensorSpec) -> Node | None:
        is_term = self.fill and (spec.partial or self.spec.partial)
        return None if is_term else Constant(self.fill, spec, self.dtype, self.device)


class Op(Node):
    """A function of plain blocks that treats each index of the followed dims on its own."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Node],
        dims: Sequence[Dims],
        spec: ShardTensorSpec,
        dtype: torch.dtype,
        call: Recorded | None = None,
        is_fusable: bool = False,
    ) -> None:
        device = next((source.device for source in inputs if source.shape), inputs[0].device)
        super().__init__(spec, dtype, device, inputs)
        self.function, self.dims, self.call, self.is_fusable = function, dims, call, is_fusable
        self.adds_to_stored &= call is not None and call.op is torch.ops.aten.add.Tensor
        separable = {dim for each in dims for dim in each}
        self._separable = None if separable.issuperset(range(len(self.shape))) else separable
        self._same = tuple(range(len(self.shape)))
        frame = user_frame()
        self._line = frame.f_code, frame.f_lineno

    @property
    def place(self) -> str:
        code, line = self._line
        return f"{code.co_filename}:{line} in {code.co_name}"

    def widened(self, box: Box) -> Box:
        if self._separable is None:
            return box
        return tuple(part if dim in self._separable else (0, self.shape[dim]) for dim, part in enumerate(box))

    def needs(self, box: Box) -> list[tuple[Node, Box]]:
        return [
            (node, box if dims == self._same else followed(box, dims, node.shape))
            for node, dims in zip(self.inputs, self.dims, strict=False)
        ]

    def kernel(self, box: Box, count: int) -> Callable[..., Any]:
        return self.function

    def input_dims(self) -> Sequence[Dims]:
        return self.dims


class Term(Op):
    """An op whose blocks lack the dims that are summed over. Its own dims are all that the sum visits."""

    def bytes_of(self, box: Box) -> int:
        return 0


class Sum(Node):
    """The sum of a term's blocks, which any pass over the term's first input adds to on its way.

    So the gradients of weights cost no pass of their own.
    """

    def __init__(self, term: Term, dims: Dims, spec: ShardTensorSpec, dtype: torch.dtype) -> None:
        super().__init__(spec, dtype, term.device, [term])
        self.dims = dims
        self.depth, self.leaves, self.widest = 1, {}, self.size
        self.latest_sum, self.is_fixed = self.number, True
        self._total: Tensor | None = None
        self._boxes: list[Box] = []
        self._missing = math.prod(term.shape)

    def lacks(self, box: Box) -> bool:
        """Whether no part of this box of the term has been added."""
        return self.value is None and not any(
            all(a < d and c < b for (a, b), (c, d) in zip(box, other, strict=True)) for other in self._boxes
        )

    def add(self, box: Box, block: Tensor) -> None:
        self._total = self.added(self._total, box, block)
        self._boxes.append(box)
        self._missing -= math.prod(shape_of(box))
        if not self._missing:
            self.finish(self._total)

    def added(self, total: Tensor | None, box: Box, block: Tensor) -> Tensor:
        if total is None and block.shape == self.shape:
            return block.to(accumulation_dtype(self.dtype))
        total = self._zeros() if total is None else total
        narrowed(total, followed(box, self.dims, self.shape)).add_(block)
        return total

    def _zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=accumulation_dtype(self.dtype), device=self.device)

    def finish(self, total: Tensor | None = None) -> None:
        total = self._zeros() if total is None else total
        self.keep(strides.in_order(total.to(self.dtype), self.order or tuple(range(len(self.shape)))))
        self._total, self._boxes = None, []


class Collective(Node):
    """A value that the ranks compute together, and whole. Until then a rewrite may find a way round it."""

    def __init__(self, inputs: Sequence[Node], spec: ShardTensorSpec, dtype: torch.dtype, call: Recorded) -> None:
        super().__init__(spec, dtype, inputs[0].device, inputs)
        self.call, self.is_deferred, self.adds_to_stored = call, True, False

    def compute(self) -> Tensor:
        """This rank's shard, in memory of its own."""
        raise NotImplementedError

    def compute_with(self, other: Collective) -> Sequence[Tensor] | None:
        """The shards of both, if computing them together is cheaper."""
        return None
