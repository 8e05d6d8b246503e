"""Who sums the gradient of a plain parameter over the domain: FSDP2, DDP, or else the library's own buckets."""

from __future__ import annotations

import functools

from torch import Tensor

from shardtensor._base.context import set_up_hooks
from shardtensor._layout.grid import LARGE
from shardtensor._tensor import gradients
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._training import buckets, ddp, fsdp, sums


def _reduce(unit: fsdp.Reducer | None, leaf: Tensor, grad: ShardTensor) -> Tensor | None:
    spec = grad._shards.spec
    if unit:
        if not unit.takes_share(spec.grid):
            return None
        return buckets.add_share_later(leaf, grad) if grad._shards.is_lazy else sums.own_share(grad)
    if ddp.holds(leaf):
        return sums.own_share(grad) if ddp.takes_share(leaf, spec.grid) else None
    # A large gradient with no pending sum is gathered instead, with half the traffic.
    return buckets.add_later(leaf, grad) if spec.partial or grad.nbytes < LARGE else None


def _reducer_for(leaf: Tensor) -> gradients.Reducer:
    _watch_fsdp_modules()
    return functools.partial(_reduce, fsdp.reducer_of(leaf))


def _watch_fsdp_modules() -> None:
    """FSDP makes the parameters that autograd sees at a module's first call."""
    fsdp.adopt_all(gradients.watch_parameters)


gradients.reducer_factories.append(_reducer_for)
gradients.watch_hooks.append(ddp.notice_running)
set_up_hooks.append(_watch_fsdp_modules)
