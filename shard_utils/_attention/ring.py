"""Running a plan. Each block of keys travels while the one before is in use, and so does its gradient on the way back.

A plan without a ring is one step, in which nothing travels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shard_utils._attention.plans import Plan, Step, steps_of
from shard_utils._attention.tiles import Tile, Tiling
from shard_utils._kernels.attention import finite
from shard_utils._kernels.interface import Gradients
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, start_move
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import empty as empty_in_order
from shardtensor._tensor.local import global_indices

_ALL = slice(None)


def _block(spec: ShardTensorSpec, cut: Cut | None) -> ShardTensorSpec:
    return spec.with_parts({len(spec.shape) - 2: cut}) if cut else spec


class Work:
    """This rank's part of one stage. Its shards are the queries, keys, values and terms."""

    def __init__(self, plan: Plan, tiling: Tiling, seed: Tensor, shards: Sequence[Tensor]) -> None:
        self.plan, self.tiling, self.seed, self.wide = plan, tiling, seed, tiling.form.wide
        self.shards = [shard.detach() for shard in shards]

    def _columns(self, term: ShardTensorSpec, keys: ShardTensorSpec) -> slice | Tensor:
        if not self.plan.ring or term.shape[-1] == 1:
            return _ALL
        held, wanted, device = term.box()[-1], keys.box()[-2], self.shards[0].device
        if len(held) == len(wanted) == 1:
            return slice(wanted[0][0] - held[0][0], wanted[0][1] - held[0][0])
        return torch.searchsorted(
            global_indices(term, -1, device).flatten(), global_indices(keys, -2, device).flatten()
        )

    def _steps(self) -> Iterator[tuple[Step, list[slice | Tensor], Iterator[Tile]]]:
        """Each step, the columns of each term that it uses, and its tiles."""
        specs, steps = self.plan.operands, steps_of(self.plan.operands[1], self.plan.ring)

        def send(step: Step) -> list[Callable[[], Tensor]]:
            return [start_move(self.shards[i], specs[i], _block(specs[i], step.visiting)) for i in (1, 2)]

        arriving = send(steps[0])
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            k, v = (wait() for wait in arriving)
            arriving = send(following) if following else []
            keys = _block(specs[1], step.visiting)
            columns = [self._columns(term, keys) for term in specs[3:]]
            terms = [term[..., each] for term, each in zip(self.shards[3:], columns, strict=True)]
            yield step, columns, self.tiling.tiles(keys, [self.shards[0], k, v, *terms], self.seed)

    def forward(self, order: Sequence[int]) -> list[Tensor]:
        """The result, and if it was merged or the backend gives them, each row's largest logit and sum of weights."""
        spec, q = self.plan.out, self.shards[0]
        tiles = (tile for _, _, tiles in self._steps() for tile in tiles)
        if not self.tiling.form.is_partial:
            outputs = [tile.forward() for tile in tiles] or [self.tiling.form.empty_outputs(self.shards, True)]
            return [torch.cat(parts, q.ndim - 2) if parts[1:] else parts[0] for parts in zip(*outputs, strict=True)]
        result = empty_in_order(spec.local_shape, tuple(order), q, self.wide).zero_()
        peak = result.new_full(result.shape[:-1], -math.inf)
        total = torch.zeros_like(peak)
        for tile in tiles:
            _merge(result[..., tile.rows, :], peak[..., tile.rows], total[..., tile.rows], *tile.forward())
        if spec.partial:
            rows = spec.with_dims(spec.dims[:-1])
            highest = move(peak, rows, rows.summed, None, lambda a, b: torch.maximum(a, b, out=a))
            factor, peak = (peak - finite(highest)).exp_(), highest
            total = move(total * factor, rows, rows.summed)
            result = move(result.mul_(factor[..., None]), spec, spec.summed)
        divisor = total.masked_fill(total == 0, 1) if self.tiling.form.is_safe else total
        return [result.div_(divisor[..., None]).to(q.dtype), peak, total]

    def backward(self, grad: Tensor, outputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """This rank's terms of the gradients, by place."""
        specs, needed = self.plan.operands, self.tiling.form.needs_grad
        sums = {i: _Sum(spec, grad) for i, spec in enumerate(specs) if needed[i]}
        returning: list[tuple[int, slice, Callable[[], Tensor]]] = []

        def collect() -> None:
            while returning:
                i, rows, wait = returning.pop(0)
                sums[i].add(wait(), rows)

        for step, columns, tiles in self._steps():
            guests = {i: _Sum(_block(specs[i], step.visiting), grad) for i in (1, 2) if needed[i] and self.plan.ring}
            for tile in tiles:
                _add_gradients(sums | guests, tile, columns, tile.backward(grad, outputs))
            collect()
            for i, terms in guests.items():
                home = _block(specs[i], step.resting)
                returning.append((i, step.rows, start_move(terms.take().to(grad.dtype), terms.spec, home)))
        collect()
        return {i: terms.take() for i, terms in sums.items()}


class _Sum:
    """A shard's gradient. A term that covers all of it is kept as it is, until another comes."""

    def __init__(self, spec: ShardTensorSpec, like: Tensor) -> None:
        self.spec, self._wide = spec, accumulation_dtype(like.dtype)
        self._zeros = functools.partial(like.new_zeros, spec.local_shape, dtype=self._wide)
        self._total: Tensor | None = None

    def add(self, term: Tensor, rows: slice, columns: slice | Tensor = _ALL) -> None:
        shape = self.spec.local_shape
        if term.shape[:-2] != shape[:-2]:
            term = term.to(self._wide).sum_to_size(*shape[:-2], *term.shape[-2:])
        if self._total is None and term.shape == shape:
            self._total = term
        else:
            self._total = self.take().to(self._wide)
            self._total[..., rows, columns] += term

    def take(self) -> Tensor:
        total, self._total = self._total, None
        return self._zeros() if total is None else total


def _merge(result: Tensor, peak: Tensor, total: Tensor, more: Tensor, their_peak: Tensor, their_total: Tensor) -> None:
    highest = torch.maximum(peak, their_peak)
    ours, theirs = ((each - finite(highest)).exp_() for each in (peak, their_peak))
    result.mul_(ours[..., None]).addcmul_(more, theirs[..., None])
    total.mul_(ours).addcmul_(their_total, theirs)
    peak.copy_(highest)


def _add_gradients(sums: dict[int, _Sum], tile: Tile, columns: Sequence[slice | Tensor], grads: Gradients) -> None:
    for i, term in enumerate(grads):
        if term is not None:
            rows = tile.columns if i in (1, 2) else tile.rows
            sums[i].add(term, rows if sums[i].spec.shape[-2] > 1 else _ALL, columns[i - 3] if i > 2 else _ALL)
