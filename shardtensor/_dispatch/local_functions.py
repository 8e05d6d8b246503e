"""The entry from ``__torch_function__``.

With no gradient to record, a function that is one local op takes a shortcut.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch import functions, ops, registry, shortcuts
from shardtensor._layout.block import active
from shardtensor._layout.plans import plans
from shardtensor._tensor.lazy import is_lazy
from shardtensor._tensor.local import is_born
from shardtensor._tensor.tensor import implements


def _candidates() -> Iterator[Any]:
    names = {op.overloadpacket.__name__ for op in _torch.all_aten_ops() if torch.Tag.pointwise in op.tags}
    for name in {name for name in names if not name.endswith("_")} - {"clone"} | {"layer_norm"}:
        yield from (getattr(owner, name, None) for owner in (torch, Tensor, F))
        yield from (getattr(Tensor, f"__{side}{name}__", None) for side in ("", "r"))


#: Torch's functions that do not look at the lengths of the dims that they leave alone.
CANDIDATES = frozenset(filter(callable, _candidates()))


@implements("dispatch_function")
def dispatch(func: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func not in CANDIDATES:
        return functions.dispatch(func, types, args, kwargs)
    is_recorded = torch.is_grad_enabled() and _torch.any_requires_grad(*args, **kwargs)
    if is_recorded or not _torch.runs_plainly(_context.BlockMode):
        return functions.dispatch(func, types, args, kwargs)
    with _torch.no_function_handlers():
        key, tensors = shortcuts.signature((func, _torch.is_autocasting()), args, kwargs)
        for tensor in tensors:
            if is_lazy(tensor):
                key = None
        if active and is_born(tensors):  # Only the block's mode passes that mark on.
            key = None
        if results := plans.get(key):
            if not active:
                return shortcuts.take(results, func, args, kwargs)
            with _context.local_work():
                return shortcuts.take(results, func, args, kwargs)
    if key is None or key in plans or func in registry.function_handlers:
        return functions.dispatch(func, types, args, kwargs)
    outer, ops.calls.seen = ops.calls.seen, []
    try:
        result, seen = functions.dispatch(func, types, args, kwargs), ops.calls.seen
    finally:
        ops.calls.seen = outer
    is_one_op = len(seen) == 1 and set(map(id, seen[0][1])) == set(map(id, tensors))
    shortcuts.learn(key, result if is_one_op and any(result is each for each in tensors_in(seen[0][2])) else None)
    return result
