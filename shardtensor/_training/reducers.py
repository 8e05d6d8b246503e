"""Who sums the gradient of a plain parameter over the domain: FSDP2, DDP, or else the library's own buckets."""

from __future__ import annotations

from torch import Tensor

from shardtensor._base.context import set_up_hooks
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor import gradients
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.tracing import is_tracing
from shardtensor._training import buckets, ddp, drift, fsdp, sums


class _Reducer:
    def __init__(self, leaf: Tensor) -> None:
        _watch_fsdp_modules()
        self._unit = fsdp.reducer_of(leaf)

    def put_off(self, leaf: Tensor, grad: ShardTensor) -> Tensor | None:
        spec = grad._shards.spec
        if unit := self._unit:
            if not unit.takes_share(spec.grid):
                return None
            return buckets.add_share_later(leaf, grad) if grad._shards.is_lazy else sums.own_share(grad)
        if ddp.holds(leaf):
            return sums.own_share(grad) if ddp.takes_share(leaf, spec.grid) else None
        # A large gradient with no pending sum is gathered instead, with half the traffic.
        return buckets.add_later(leaf, grad) if spec.partial or grad.nbytes < LARGE else None

    def equalise(self, leaf: Tensor, grad: Tensor, spec: ShardTensorSpec | None, is_observed: bool) -> Tensor:
        if is_observed:  # The hook may read other parameters' gradients, and perhaps on one rank only.
            buckets.finish_all()
        is_summed = spec is not None and len({*spec.partial, *spec.cut_axes}) == len(spec.grid.shape)
        if is_summed or type(grad) is not Tensor or grad.is_sparse or is_tracing():
            return grad
        is_wrapped = self._unit is not None or ddp.holds(leaf)
        grid = spec.grid if spec else drift.domain_of_backward(is_on_all_ranks=is_wrapped)
        if not (is_wrapped or is_observed):
            drift.equalise_later(leaf, grid)
            return grad
        if grid is None or grid.size == 1:
            return grad
        if is_wrapped and not is_observed:  # A finished gradient is its own share, so the wrapper's mean will do.
            is_taken = self._unit.takes_share(grid) if self._unit else ddp.takes_share(leaf, grid)
            return grad if is_taken else drift.averaged(grad, grid)
        return drift.averaged(grad, grid)


def _watch_fsdp_modules() -> None:
    """FSDP makes the parameters that autograd sees at a module's first call."""
    fsdp.adopt_all(gradients.watch_parameters)


gradients.reducer_factories.append(_Reducer)
gradients.watch_hooks.append(ddp.notice_running)
set_up_hooks.append(_watch_fsdp_modules)
