"""FSDP2, which is handed shares of the gradients and so does the domain's sum once for each of its units.

Over all ranks, its own mean finishes them. Over the data axis, the domain's mean is taken just before, on the stream
of FSDP's reduction. That order is safe even if another replica's sample was not sharded at all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._collectives import transport
from shardtensor._layout.grid import Grid
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import modules, wrappers
from shardtensor._torch.wrappers import FsdpUnit
from shardtensor._training import buckets, sums
from shardtensor._training.replicas import Replicas, sharded_tensors

_replicas: weakref.WeakKeyDictionary[nn.Module, Replicas | None] = weakref.WeakKeyDictionary()


class Reducer:
    """The reduction of one unit. It holds the unit weakly, as it lives in a hook on one of the unit's parameters."""

    def __init__(self, unit: FsdpUnit) -> None:
        self._group = weakref.ref(unit.group)
        unit.before_reducing(buckets.add_waiting)
        self._ranks = frozenset(Grid.of(unit.mesh).global_ranks)
        # The flat gradients must hold the same parameters on all ranks of a domain, and be seen before any mean.
        self._can_average_first = not unit.is_tensor_parallel and (unit.scatters or len(self._ranks) == 1)

    def takes_share(self, grid: Grid) -> bool:
        if self._ranks.issuperset(grid.global_ranks):
            return True
        if self._can_average_first:
            unit = FsdpUnit(self._group())
            if not isinstance(unit.reduction_step, _DomainMeanFirst):
                unit.reduction_step = _DomainMeanFirst(unit.reduction_step)
            unit.reduction_step.unfinished = grid
        return self._can_average_first


class _DomainMeanFirst:
    """Stands in for a unit's reduce-scatter, or for the hook that a unit on one rank calls instead."""

    def __init__(self, step: Any) -> None:
        self._step = step
        #: The domain of the shares that the unit holds, if any.
        self.unfinished: Grid | None = None

    def allocate(self, *args: Any, **kwargs: Any) -> Tensor:
        with local_work():
            return self._step.allocate(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.unfinished:
            with local_work():
                sums.average_(kwargs["input_tensor"] if kwargs else args[0], self.unfinished)
            self.unfinished = None
        return self._step and self._step(*args, **kwargs)


def reducer_of(leaf: Tensor) -> Reducer | None:
    unit = FsdpUnit.that_gathers(leaf) if isinstance(leaf, nn.Parameter) else None
    return Reducer(unit) if unit else None


def adopt_all(before_forward: Callable[[nn.Module, Any], None]) -> None:
    """Hook every new FSDP module. ``fully_shard`` has no callback, and may come before or after ``prepare``."""
    for module in wrappers.fsdp_modules():
        if before_forward not in modules.hook_tables(module)[0].values():
            module.register_forward_pre_hook(before_forward)
            module.register_forward_pre_hook(_before_forward)
            module.register_forward_hook(_after_forward)


@wrappers.not_compiled
def _before_forward(module: nn.Module, _: Any) -> None:
    if wrappers.is_fsdp_root(module) and not _torch.in_backward():
        transport.expect_domain(None)


@wrappers.not_compiled
def _after_forward(module: nn.Module, _: Any, outputs: Any) -> None:
    if torch.is_grad_enabled() and wrappers.is_fsdp_root(module):
        if module not in _replicas:
            _replicas[module] = _replicas_of_ignored(module)
        if replicas := _replicas[module]:
            replicas.expect_backward(outputs)


def _replicas_of_ignored(root: nn.Module) -> Replicas | None:
    sharded = {name: tensor for name, tensor in sharded_tensors(root).items() if isinstance(tensor, nn.Parameter)}
    unit = next((unit for part in root.modules() for unit in FsdpUnit.all_of(part)), None)
    if not (sharded and unit):
        return None
    group = weakref.ref(unit.group)
    return Replicas(sharded, Grid.of(unit.mesh), lambda: FsdpUnit(group()).syncs)


wrappers.hide_from_fsdp(ShardTensor)
