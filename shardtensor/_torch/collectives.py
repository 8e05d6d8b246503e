"""The ops behind ``torch.distributed``'s calls, and the boxed objects that those take and return."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.distributed import distributed_c10d


def all_ops() -> list[OpOverload]:
    """Those of the ordinary calls, which return a ``Work``, and those of the functional ones."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return [
        getattr(getattr(torch.ops, namespace), name).default
        for namespace, _, name in names
        if namespace in ("c10d", "_c10d_functional") and name not in _MOVE_NO_DATA
    ]


_MOVE_NO_DATA = ("barrier", "monitored_barrier_", "check_for_nan", "wait_tensor", "_wrap_tensor_autograd")


def group_in(arguments: dict[str, Any]) -> dist.ProcessGroup:
    group: Any = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        return distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)


def work_in(result: Any) -> Any:
    """The ``Work`` in an op's result, or None if the backend has already ordered the call on the current stream."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return boxed if boxed is None else dist.Work.unbox(boxed)


def is_coalescing(group: dist.ProcessGroup) -> bool:
    """Whether the calls' own ``Work`` objects will be dropped for one that stands for them all."""
    return group in distributed_c10d._world.pg_coalesce_state
