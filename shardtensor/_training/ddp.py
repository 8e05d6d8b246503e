"""``DistributedDataParallel``, which is handed shares of the gradients and so does the domain's sum in its buckets.

Over all ranks, its own mean finishes them. Over the data axis, a communication hook takes the domain's mean first.
That order is safe even if another replica's sample was not sharded at all.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardtensor._base import context as _context
from shardtensor._base.trees import leaves
from shardtensor._layout.block import current_block
from shardtensor._layout.grid import Grid
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import autograd, wrappers
from shardtensor._training import sums
from shardtensor._training.replicas import Replicas, grid_of_group, on_backward_through, sharded_tensors

_HELD = "_shardtensor_in_ddp"
_known: weakref.WeakKeyDictionary[DistributedDataParallel, Reducer] = weakref.WeakKeyDictionary()


class Reducer:
    """What the library knows about one DDP. It holds no reference to it."""

    def __init__(self, ddp: DistributedDataParallel, module: nn.Module) -> None:
        self._group = ddp.process_group
        self._ranks = frozenset(dist.get_process_group_ranks(self._group))
        parameters = wrappers.reduced_parameters(ddp)
        self.parameter_ids = frozenset(map(id, parameters))
        for parameter in parameters:
            vars(parameter)[_HELD] = True
        #: Whether a bucket holds the same parameters on all ranks of a domain.
        self._is_uniform = not any(map(wrappers.is_tensor_parallel, parameters))
        sharded = sharded_tensors(module)
        self.replicas = Replicas(sharded, grid_of_group(self._group, ddp.device_type)) if sharded else None
        #: A domain whose gradients have come, and whether the hook is in place; None until it has been tried.
        self._domain: Grid | None = None
        self._has_hook: bool | None = None
        #: DDP reduces in the first backward pass after its ``forward``, and in no other.
        self._expects_backward = self._is_in_backward = False
        #: The domain of the shares that the parameters hold, if the hook has yet to average them.
        self._unfinished: Grid | None = None
        self._stream: Any = None

    def takes_share(self, grid: Grid) -> bool:
        self._domain = grid
        if not self._is_in_backward:
            return False
        if self._ranks.issuperset(grid.global_ranks):
            return True
        self._unfinished = grid if self._has_hook else None
        return bool(self._has_hook)

    def after_forward(self, ddp: DistributedDataParallel, inputs: Any, outputs: Any) -> None:
        self._expects_backward, self._is_in_backward = True, False
        # The hook cannot come later: DDP scales the gradients that it copies only if it has none.
        if self._has_hook is None and (grid := self._domain or _domain_of((inputs, outputs))):
            needs_hook = self._is_uniform and not self._ranks.issuperset(grid.global_ranks)
            self._has_hook = needs_hook and wrappers.set_comm_hook(ddp, Reducer._reduce, self)
        on_backward_through(outputs, self._begin_backward)
        if self.replicas and ddp.require_backward_grad_sync:
            self.replicas.expect_backward(outputs)

    def _begin_backward(self) -> None:
        if self._expects_backward:
            self._expects_backward, self._is_in_backward = False, True
            autograd.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._is_in_backward = False

    def _reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        flat, grid = bucket.buffer(), self._unfinished
        if bucket.is_last():
            self._unfinished = None
        if grid is None or flat.is_sparse:
            return allreduce_hook(self._group, bucket)
        # On a stream of its own, so that backward does not wait for the domain's mean.
        device = torch.get_device_module(flat.device)
        self._stream = self._stream or device.Stream()
        self._stream.wait_stream(device.current_stream())
        with device.stream(self._stream), _context.local_work():
            sums.average_(flat, grid)
            return allreduce_hook(self._group, bucket)


def holds(leaf: Tensor) -> bool:
    """Whether a DDP has ever held this leaf. Whether that DDP is still alive can depend on each rank's collector."""
    return _HELD in vars(leaf)


def takes_share(leaf: Tensor, grid: Grid) -> bool:
    return any(reducer.takes_share(grid) for reducer in _known.values() if id(leaf) in reducer.parameter_ids)


def notice_running() -> None:
    """Find a DDP that was built before this library was imported."""
    if (ddp := wrappers.running_ddp()) is not None and ddp not in _known:
        _adopt(ddp, ddp.module)


def _adopt(ddp: DistributedDataParallel, module: nn.Module) -> Reducer:
    reducer = _known[ddp] = Reducer(ddp, module)
    ddp.register_forward_hook(_after_forward, with_kwargs=True)
    return reducer


@wrappers.not_compiled
def _after_forward(ddp: DistributedDataParallel, args: Any, kwargs: Any, outputs: Any) -> None:
    if ddp not in _known:  # A copy has the hook, and parameters of its own.
        _known[ddp] = Reducer(ddp, ddp.module)
    if torch.is_grad_enabled():
        _known[ddp].after_forward(ddp, (args, kwargs), outputs)


def _domain_of(tree: Any) -> Grid | None:
    block = current_block()
    grids = (leaf._shards.spec.grid for leaf in leaves(tree) if isinstance(leaf, ShardTensor))
    return next(grids, block.grid if block else None)


def _on_new_submodule(ddp: nn.Module, name: str, module: nn.Module | None) -> None:
    """Hide sharded parameters from a new DDP, which stores its module just before it reads them."""
    if isinstance(ddp, DistributedDataParallel) and name == "module" and module is not None and ddp not in _known:
        names = list(sharded_tensors(module, remove_duplicate=False))
        # One part of DDP spells the names of the top module's own parameters with a leading dot.
        ddp.parameters_to_ignore.update(names, (f".{name}" for name in names))
        if replicas := _adopt(ddp, module).replicas:
            replicas.copy_first()


register_module_module_registration_hook(_on_new_submodule)
