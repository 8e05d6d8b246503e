"""The open ``domain_parallel`` blocks, and how each learns its domain.

A scattered tensor carries the domain of its sample, and a tensor made in a block carries that block's. A block takes
its domain from the tensors that it uses. Until it has used one, it guesses that the sample scattered last is meant.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from shardtensor import _torch
from shardtensor._base import random_state
from shardtensor._base.context import BlockMode
from shardtensor._layout.domain import NO_DOMAIN, Domain, current
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._torch import autograd
from shardtensor._torch.tracing import is_tracing


@dataclass(eq=False)
class Block:
    """One ``domain_parallel`` block. Every rank changes its domain at the same ops."""

    grid: Grid
    #: The dispatch mode that makes tensors born sharded.
    mode: type[BlockMode]
    domain: Domain
    strict: bool = False
    serial_rng: bool = False
    #: Whether the ranks have taken the first one's random state since a sample, which one may have read alone, came.
    generators_agree: bool = False
    #: The tensors that have been taken into the domain, by their own domain and layout.
    _met: set[tuple[Domain, ShardTensorSpec]] = field(default_factory=set, init=False)

    def meet(self, carried: Domain, spec: ShardTensorSpec) -> None:
        """Take in the domain of a tensor that an op uses. One made outside any block has only its cuts to tell."""
        if carried.is_guess or (carried, spec) in self._met or spec.grid is not self.grid:
            return
        self._met.add((carried, spec))
        if theirs := carried.of_shape(spec.shape) if carried else Domain.of(spec.cuts):
            self._set_domain(theirs if self.domain.is_guess else self.domain | theirs)

    def expect(self, sample: Domain) -> None:
        """Start afresh, as a block around a whole loop must for each sample. Tensors in use bring theirs back."""
        self._met.clear()
        self._set_domain(sample.as_guess())
        self.generators_agree = False

    def share_generators(self) -> None:
        """Give every rank the states of the first one's generators, unless they have them."""
        grid = self.grid
        if self.generators_agree or grid.size == 1 or is_tracing():
            return
        state = random_state.capture(grid.device)
        # After the first block the ranks are usually in step, and then a digest is all that travels.
        if len(set(grid.all_objects(random_state.digest(state)))) > 1:
            random_state.restore(grid.all_objects({} if grid.rank else state)[0], grid.device)
        self.generators_agree = True

    def _set_domain(self, domain: Domain) -> None:
        if domain is not self.domain:
            self.pin_checkpoints()
            self.domain = current.domain = domain

    def pin_checkpoints(self) -> None:
        """Make the activation checkpoints that are running recompute in this block, as it was when they began."""
        for holder, name in autograd.enclosing_checkpoints():
            if not isinstance(function := getattr(holder, name), _InBlock):
                setattr(holder, name, _InBlock(function, replace(self)))

    def notice_checkpoint(self) -> None:
        """As ``pin_checkpoints``, but quick enough for every op. It misses reentrant ones, which may change layouts."""
        if autograd.is_new_checkpoint() and not is_tracing():
            self.pin_checkpoints()


@dataclass(frozen=True)
class _InBlock:
    """A checkpoint's function, which runs in a copy of its block even if backward comes after the block's end."""

    function: Callable[..., Any]
    block: Block

    def __call__(self, *args: Any) -> Any:
        with entered(replace(self.block)):
            return self.function(*args)


#: Innermost last. Not thread-local: on an accelerator, backward runs on autograd's own threads.
active: list[Block] = []

_scattered_last: weakref.WeakKeyDictionary[Grid, Domain] = weakref.WeakKeyDictionary()


def current_block() -> Block | None:
    return active[-1] if active else None


def in_domain_parallel() -> bool:
    """Whether a block is open, in which plain operands may give sharded results."""
    return bool(active)


def replays_serial_rng() -> bool:
    """Whether random numbers must be those of an unsharded run."""
    return bool(active) and active[-1].serial_rng


@contextmanager
def entered(block: Block) -> Iterator[None]:
    active.append(block)
    current.domain = block.domain
    try:
        with nullcontext() if _torch.has_mode(BlockMode) else block.mode():
            yield
    finally:
        active.pop()
        current.domain = active[-1].domain if active else NO_DOMAIN


def announce(grid: Grid, sample: Domain) -> None:
    """Note that a sample has been scattered. Every rank must make the same calls."""
    if sample:
        _scattered_last[grid] = sample
        if active and active[-1].grid is grid:
            active[-1].expect(sample)


def first_guess(grid: Grid) -> Domain:
    """The domain with which a new block starts: that of the block around it, or else of the sample scattered last."""
    if active and active[-1].grid is grid:
        return active[-1].domain.as_guess()
    return _scattered_last.get(grid, NO_DOMAIN).as_guess()


def domain_for(specs: Iterable[ShardTensorSpec]) -> Domain:
    """The domain of an op with these operands: the block's, or outside any block, what their own cuts show."""
    return current.domain if active else Domain.of(cut for spec in specs for cut in spec.cuts)
