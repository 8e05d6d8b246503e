"""Products whose channels are dealt out over the ranks, in stages: while one is multiplied, its neighbours travel.

A stage is a range of the channels, of which every rank takes a part. Operands arrive in the order that a batched
matrix product reads, and results are written straight to their places.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shard_utils._products.schedules import Product, Schedule, stages_for
from shardtensor._communication.movement import start_move, traffic
from shardtensor._layout.cuts import Cut
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import assemble, fetch, spec_of

T = TypeVar("T")
Wait = Callable[[], Tensor]


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Each item, once the next has been made."""
    waiting: list[T] = []
    for item in items:
        waiting.append(item)
        del item
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def start_fetch(tensor: Tensor, spec: ShardTensorSpec, order: Sequence[int], out: Tensor | None = None) -> Wait:
    source = spec_of(tensor, spec.grid)
    return start_move(fetch(tensor, source), source, spec, tuple(order), out=out)


def _empty(shape: Sequence[int], order: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty_permuted(shape, tuple(order), dtype=like.dtype, device=like.device)


class Pipeline(NamedTuple):
    product: Product
    label: str
    #: The range of each stage, and how the ranks share it.
    stages: tuple[tuple[int, int, Cut], ...]
    #: For each operand and the result: its layout outside, and while the ranks multiply.
    homes: tuple[ShardTensorSpec, ...]
    working: tuple[ShardTensorSpec, ...]

    def _dim(self, side: int) -> int:
        return self.product[side].index(self.label)

    def _order(self, side: int) -> list[int]:
        return self.product.order(self.product[side])

    def _spec(self, side: int, stage: int) -> ShardTensorSpec:
        return self.working[side].with_cuts({self._dim(side): self.stages[stage][2]})

    def _kept(self, side: int, stage: int, shard: Tensor) -> Tensor:
        """A stage of a shard in the working layout."""
        lengths = [cut.lengths[cut.slot(self.homes[0].grid.coordinate)] for *_, cut in self.stages[: stage + 1]]
        return shard.narrow(self._dim(side), sum(lengths[:-1]), lengths[-1])

    def _scatter(self, side: int, stage: int, tensor: Tensor, keeper: Tensor | None = None) -> Wait:
        start, stop, _ = self.stages[stage]
        part = tensor if len(self.stages) == 1 else tensor.narrow(self._dim(side), start, stop - start)
        out = None if keeper is None else self._kept(side, stage, keeper)
        return start_fetch(part, self._spec(side, stage), self._order(side), out)

    def _multiply(self, sides: tuple[int, int, int], stage: int, factors: Sequence[Tensor], shard: Tensor) -> Wait:
        """Multiply two of the three terms, and send the product to its place in the third's shard."""
        product, side = Product(*(self.product[side] for side in sides)), sides[2]
        block = torch.einsum("{},{}->{}".format(*product), *factors)
        (start, stop, _), dim, spec = self.stages[stage], self._dim(side), self._spec(side, stage)
        spec = spec.with_partial(set(self.working[2].cut_axes) - set(spec.cut_axes))
        order = tuple(product.out.index(label) for label in product.natural().out)
        home = self.homes[side].sliced(dim, start, stop)
        return start_move(block, spec, home, order, out=shard.narrow(dim, start, stop - start))

    def forward(self, left: Tensor, right: Tensor, keeps: bool = False) -> list[Tensor]:
        """The product, and if asked the operands in their working layouts."""
        kept = [_empty(self.working[side].local_shape, self._order(side), left) for side in range(2 * keeps)]
        result = _empty(self.homes[2].local_shape, self._order(2), left)
        arrivals = (
            [self._scatter(side, stage, x, kept[side] if keeps else None) for side, x in enumerate((left, right))]
            for stage in range(len(self.stages))
        )
        _drain(
            self._multiply((0, 1, 2), stage, finish(waits), result) for stage, waits in enumerate(one_ahead(arrivals))
        )
        moved = (assemble(shard, self.working[side], self._order(side)) for side, shard in enumerate(kept))
        return [assemble(result, self.homes[2]), *moved]

    def backward(self, orders: Sequence[Sequence[int] | None], grad: Tensor, *moved: Tensor) -> list[Tensor | None]:
        """The gradient of each operand that has a memory order."""
        kept = [fetch(tensor, spec) for tensor, spec in zip(moved, self.working, strict=False)]
        grads = {side: _empty(self.homes[side].local_shape, o, grad) for side, o in enumerate(orders) if o is not None}

        def give_back(stage: int, waits: list[Wait]) -> Iterator[Wait]:
            (seed,) = finish(waits)
            for side, shard in grads.items():
                other = self._kept(1 - side, stage, kept[1 - side]).conj()
                yield self._multiply((2, 1 - side, side), stage, (seed, other), shard)

        arrivals = ([self._scatter(2, stage, grad)] for stage in range(len(self.stages)))
        _drain(itertools.chain.from_iterable(itertools.starmap(give_back, enumerate(one_ahead(arrivals)))))
        return [assemble(grads[side], self.homes[side], orders[side]) if side in grads else None for side in (0, 1)]


def _drain(returns: Iterable[Wait]) -> None:
    """Let each block travel while the next is multiplied, and free its buffers before a third is made."""
    for wait in one_ahead(returns):
        wait()
        del wait


def finish(waits: list[Wait]) -> list[Tensor]:
    """Empties the list, as each wait holds its buffers."""
    return [waits.pop(0)() for _ in range(len(waits))]


@cached_plan
def pipeline(product: Product, plan: Schedule, left: ShardTensorSpec, right: ShardTensorSpec) -> Pipeline | None:
    """The schedule in stages, if it cuts a dim that the operands and the result all have whole."""
    homes, specs = (left, right, plan.target), (plan.left, plan.right, plan.out)
    if plan.streamed or plan.turn or plan.out.partial or not (traffic(left, plan.left) or traffic(right, plan.right)):
        return None
    for label in product.batch:
        dims = [labels.index(label) for labels in product]
        cut = plan.out.cuts[dims[2]]
        if cut is None or any(home.cuts[dim] for home, dim in zip(homes, dims, strict=True)):
            continue
        ranks, length = len(cut.parts), sum(cut.lengths)
        count = max(1, min(stages_for(min(spec.largest_shard for spec in specs)), length // ranks))
        # All stages but the last share out evenly, so that no rank gets more channels than it would at once.
        bounds = [*(length // ranks * stage // count * ranks for stage in range(count)), length]
        stages = tuple((a, b, Cut.balanced(cut.extents, b - a)) for a, b in itertools.pairwise(bounds))
        dealt = Cut.build(cut.extents, functools.partial(_dealt, stages))
        working = tuple(spec.with_cuts({dim: dealt}) for spec, dim in zip(specs, dims, strict=True))
        return Pipeline(product, label, stages, homes, working)
    return None


def _dealt(stages: Sequence[tuple[int, int, Cut]], at: Any) -> tuple[tuple[int, int], ...]:
    return tuple((start + low, start + high) for start, _, cut in stages for low, high in cut.part(at))
