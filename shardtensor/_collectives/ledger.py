"""What the ranks of a mesh must agree on: the step that they are at, and the plain values that they have used.

Before a call first communicates, each rank sends the others a *summary* of both. Summaries have one size, so any two
pair up; data of the wrong size would crash gloo and pass unseen over NCCL. A summary on an accelerator is only read
once the host waits anyway.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.errors import ShardingError
from shardtensor._base.sites import Site
from shardtensor._collectives import checksums
from shardtensor._collectives.signatures import SAME_OPS, name_ranks, who_is_where
from shardtensor._torch import autograd

#: A summary has this many checksums. If there are more operands, neighbours share one.
_SLOTS = 16
#: The most operands, and unread summaries, that are kept.
_KEPT = 1024
#: Hashes are cut to what a float64 holds exactly, even when those of all ranks are added.
_HASHES = 2**36


class Step:
    """One call of the user's, or one backward pass."""

    __slots__ = ("compared", "lineage")

    def __init__(self, lineage: int) -> None:
        #: A hash of the call and of how its operands were made.
        self.lineage = lineage
        #: The ledgers whose ranks have swapped summaries during this step.
        self.compared: tuple[Ledger, ...] = ()


class _Running(threading.local):
    step: Step | None = None
    #: The lineage of the inputs of the latest compiled graph, and then of each of its results in turn.
    graph = 0


running = _Running()


@contextmanager
def separate_step() -> Iterator[None]:
    """Collectives on which the ranks agree whatever each was doing."""
    outer, running.step = running.step, Step(0)
    try:
        yield
    finally:
        running.step = outer


class Operand(NamedTuple):
    """A plain tensor or a float that has met a sharded tensor."""

    checksum: tuple[Tensor, Tensor] | float
    rounding: float
    #: The op, the user's file, line and function, and the tensor's shape.
    where: tuple[str, str, int, str, Sequence[int] | None]

    def __str__(self) -> str:
        *site, shape = self.where
        return f"{'a number' if shape is None else f'a tensor of shape {tuple(shape)}'} in {Site(*site)}"  # type: ignore[arg-type]


class Summaries(NamedTuple):
    """Every rank's summary at one step, and what this rank needs to explain a difference."""

    rows: Tensor
    #: The global ranks, in the order of the rows.
    ranks: list[int]
    site: Site
    slots: list[list[Operand]]

    def raise_if_different(self, all_sites: Callable[[], list[Site]] | None = None) -> None:
        """``all_sites`` asks the other ranks where they are. That is only safe if they all read this now."""
        first, *others = rows = self.rows.tolist()
        if any(row[:2] != first[:2] for row in others) or sum(row[2] for row in rows) % _HASHES:
            if all_sites:
                places = who_is_where(dict(zip(self.ranks, all_sites(), strict=True)))
            else:
                places = f"  this rank: {self.site}\n"
            raise ShardingError(
                f"The ranks have taken different branches, or passed different tensors or arguments\n{places}"
                f"{SAME_OPS} Look for code that only some ranks run, a skipped batch, or a loop over a set."
            )
        if all(row[3:] == first[3:] for row in others):
            return
        for at in range(3, 3 + 2 * len(self.slots)):
            operands = self.slots[(at - 3) // 2]
            limit = math.hypot(*(operand.rounding for operand in operands))
            if apart := [rank for rank, row in zip(self.ranks, rows, strict=True) if abs(row[at] - first[at]) > limit]:
                suspects = "\n  or ".join(list(dict.fromkeys(map(str, operands)))[:8])
                raise ShardingError(
                    f"A plain value differs between rank {self.ranks[0]} and {name_ranks(apart)}\n  {suspects}\n"
                    "What meets a sharded tensor must be equal on all ranks. Call shardtensor.prepare on the model, "
                    "draw random numbers inside domain_parallel, on all ranks and from one seed, and send other "
                    "values with scatter_sample. If rounding errors have grown this far, "
                    "use torch.use_deterministic_algorithms(True)."
                )


#: Summaries that are still on an accelerator, oldest first.
unread: list[Summaries] = []


def read_summaries() -> None:
    """Wait for the summaries that have been sent, and raise if the ranks differ. It does not communicate."""
    waiting, unread[:] = unread[:], []
    with _torch.unobserved():
        for summaries in waiting:
            summaries.raise_if_different()


def is_on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def keep_unread(summaries: Summaries) -> None:
    unread.append(summaries)
    if len(unread) > _KEPT:
        oldest, unread[:] = unread[: _KEPT // 2], unread[_KEPT // 2 :]
        for each in oldest:
            each.raise_if_different()


class Ledger:
    """One rank's record, for one mesh, since it last sent a summary."""

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        #: The checksums of older operands, added up, and one operand that stands for them.
        self._folded: tuple[Tensor, Operand] | None = None
        #: The weights that a loop over rows has used, by id, with their versions.
        self._in_loop: dict[int, tuple[Tensor, int]] = {}
        #: How many collectives have run. It tells apart the tensors that are put on the mesh.
        self.collectives = 0
        #: Off while ``verify`` runs, which reports a plain value that differs in its own way.
        self.takes_operands = True

    def note(self, operand: Operand, device: torch.device) -> None:
        if self.takes_operands:
            self._operands.append(operand)
        if len(self._operands) >= _KEPT:
            with _torch.unobserved():
                earlier = self._folded[1].rounding if self._folded else 0.0
                rounding = earlier + math.hypot(*(each.rounding for each in self._operands))
                values, operands = self._take(device)
                self._folded = values.sum(0, keepdim=True), operands[0]._replace(rounding=rounding)

    def is_new_in_loop(self, weight: Tensor) -> bool:
        """A loop over rows uses the same weights at each turn, and one checksum of each will do."""
        earlier, version = self._in_loop.get(id(weight)), 0 if weight.is_inference() else autograd.version(weight)
        self._in_loop[id(weight)] = weight, version
        return earlier is None or earlier[1] != version

    def forget(self) -> None:
        self._operands, self._folded, self._in_loop = [], None, {}

    def _take(self, device: torch.device) -> tuple[Tensor, list[Operand]]:
        operands, folded = self._operands, self._folded
        self.forget()
        numbers = _on_device([operand.checksum for operand in operands], device)
        values = [checksums.scale_free(torch.stack(numbers).view(-1, 2).double())] if numbers else []
        if folded:
            values, operands = [folded[0], *values], [folded[1], *operands]
        return torch.cat(values), operands

    def summary(self, lineage: int, balance: int, device: torch.device) -> tuple[Tensor, list[list[Operand]]]:
        """The row to send, and the operands behind each of its checksums. All ranks' ``balance`` must add up to 0."""
        head = [lineage % _HASHES, len(self._operands), balance % _HASHES]
        row = torch.tensor(head + [0] * (2 * _SLOTS), dtype=torch.float64, device="cpu").to(device, non_blocking=True)
        if not (self._operands or self._folded):
            return row, []
        values, operands = self._take(device)
        width = -(-len(operands) // _SLOTS)
        if width > 1:
            values = torch.nn.functional.pad(values, (0, 0, 0, -len(operands) % width)).view(-1, width, 2).sum(1)
        row[3 : 3 + values.numel()] = values.view(-1)
        return row, [operands[start : start + width] for start in range(0, len(operands), width)]


def _on_device(pairs: list[tuple[Tensor, Tensor] | float], device: torch.device) -> list[Tensor]:
    """The sum and the norm of each operand in turn. All floats are uploaded at once."""
    floats = [3.0 if math.isnan(each) else max(-1e30, min(each, 1e30)) for each in pairs if isinstance(each, float)]
    both = [value for each in floats for value in (each, abs(each))]
    uploaded = iter(torch.tensor(both, dtype=torch.float32, device="cpu").to(device, non_blocking=True) if both else ())
    numbers = (number for each in pairs for number in (islice(uploaded, 2) if isinstance(each, float) else each))
    return [number if number.device == device else number.to(device, non_blocking=True) for number in numbers]


def balance_of(rank: int, received: Sequence[int], sent: Sequence[int]) -> int:
    """A number whose sum over the ranks is 0 if each expects what the others send it."""
    pairs = enumerate(zip(received, sent, strict=True))
    return sum(hash((rank, peer, ours)) - hash((peer, rank, theirs)) for peer, (theirs, ours) in pairs)
