"""Private parts of ``DistributedDataParallel`` and ``fully_shard``."""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

#: Keeps ``torch.compile`` out of a function, without importing the compiler.
not_compiled = torch._disable_dynamo


def running_ddp() -> DistributedDataParallel | None:
    """The DDP whose ``forward`` is running."""
    return DistributedDataParallel._active_ddp_module


def reduced_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def is_tensor_parallel(parameter: Tensor) -> bool:
    """Whether a parameter is the local shard that DDP has put in the place of a DTensor."""
    return isinstance(parameter, DTensor) or hasattr(parameter, "_st_info")


def set_comm_hook(ddp: DistributedDataParallel, hook: Callable[[Any, dist.GradBucket], Any], state: object) -> bool:
    """Give DDP its one communication hook, unless it has one."""
    if ddp._comm_hooks:
        return False
    try:
        dist._register_comm_hook(ddp.reducer, state, hook)
    except RuntimeError:  # It has one of those that are written in C++.
        return False
    return True


def fsdp_modules() -> list[nn.Module]:
    """Every module that ``fully_shard`` has been applied to."""
    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


def hide_from_fsdp(tensor_type: type) -> None:
    """Make ``fully_shard`` treat parameters of this type as ``ignored_params``. It has no hook for that."""

    def without_them(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parameters, buffers = original(*args, **kwargs)
        return [parameter for parameter in parameters if not isinstance(parameter, tensor_type)], buffers

    for name in ("_fsdp_init", "_fully_shard"):  # Which of them makes the call depends on the version.
        home: Any = importlib.import_module(f"torch.distributed.fsdp._fully_shard.{name}")
        if hasattr(home, "_get_managed_states"):
            home._get_managed_states = functools.partial(without_them, home._get_managed_states)


def is_fsdp_root(module: Any) -> bool:
    return bool(module._get_fsdp_state()._is_root)


class FsdpUnit:
    """The parameters that FSDP gathers together, and whose gradients it reduces together."""

    def __init__(self, group: Any) -> None:
        self.group = group

    @staticmethod
    def all_of(module: nn.Module) -> Iterator[FsdpUnit]:
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from map(FsdpUnit, filter(None, groups))

    @staticmethod
    def that_gathers(tensor: Tensor) -> FsdpUnit | None:
        units = [unit for module in fsdp_modules() for unit in FsdpUnit.all_of(module)]
        for unit in sorted(units, key=lambda unit: not unit.group.is_unsharded):
            if any(getattr(each, "_unsharded_param", None) is tensor for each in unit.group.fsdp_params):
                return unit
        return None

    def before_reducing(self, hook: Callable[[], None]) -> None:
        """Call this before the unit reads its parameters' gradients. It replaces an earlier one."""
        reduce = weakref.WeakMethod(type(self.group).post_backward.__get__(self.group))

        def post_backward(*args: Any) -> None:
            hook()
            reduce()(*args)  # type: ignore[misc]

        self.group.post_backward = post_backward

    @property
    def mesh(self) -> DeviceMesh:
        return self.group.mesh_info.mesh

    @property
    def scatters(self) -> bool:
        """Whether its gradients go through a reduce-scatter, which FSDP skips on one rank."""
        return getattr(self.group.mesh_info, "shard_mesh_size", 1) > 1

    @property
    def syncs(self) -> bool:
        """Whether the unit reduces its gradients. It does not while they are accumulated without communication."""
        return self.group.reduce_grads and self.group.all_reduce_grads

    @property
    def is_tensor_parallel(self) -> bool:
        return any(each.is_dtensor for each in self.group.fsdp_params)

    @property
    def reduction_step(self) -> Any:
        """What FSDP calls with the flat gradients, on a stream of its own: the reduce-scatter, or else a hook."""
        return self.group._reduce_scatter_comm if self.scatters else self.group._all_reduce_hook

    @reduction_step.setter
    def reduction_step(self, step: Any) -> None:
        setattr(self.group, "_reduce_scatter_comm" if self.scatters else "_all_reduce_hook", step)
