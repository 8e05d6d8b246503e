"""Private parts of autograd: what the running backward pass will do, and torch's activation checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_SEEN = "shardtensor_seen"


def backward_pass() -> int:
    """A number for the running backward pass. A reentrant checkpoint starts one of its own."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running pass ends. If the pass fails, the callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_full_backward() -> bool:
    """Whether the running pass is a ``backward()`` without ``inputs``, so that every leaf gets its ``grad``."""
    return torch.autograd._is_checkpoint_valid()


def current_node() -> Any:
    return torch._C._current_autograd_node()


def will_run(node: Any) -> bool:
    """Whether the running pass executes this node. ``autograd.grad`` takes a leaf's gradient and does not."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return False


def node_has_hooks(node: Any) -> bool:
    """Whether Python code listens to this node. Registering a hook is the only way to reach the tables."""
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def has_accumulation_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def version(tensor: Tensor) -> int:
    return tensor._version


def enclosing_checkpoints() -> Iterator[tuple[object, str]]:
    """For each checkpoint whose forward is running, the object and attribute that hold what backward will rerun."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
            continue
        if frame.f_code.co_name == "forward" and "ctx" in frame.f_locals:
            yield frame.f_locals["ctx"], "run_function"
        elif (steps := frame.f_locals.get("gen")) and steps.gi_frame and "new_frame" in steps.gi_frame.f_locals:
            yield steps.gi_frame.f_locals["new_frame"], "recompute_fn"


def is_new_checkpoint() -> bool:
    """True the first time that it is asked within a checkpoint that is not reentrant."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not hooks or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint" or _SEEN in vars(hooks[0]):
        return False
    vars(hooks[0])[_SEEN] = True
    return True


def may_be_stale(tensor: Tensor) -> bool:
    """Whether a tensor is a view that was written to. Asking for its ``grad_fn`` or ``is_leaf`` may replay it."""
    return tensor._is_view() and tensor._base.requires_grad and tensor._version > 0  # type: ignore[union-attr]


def refresh_view(tensor: Tensor) -> bool:
    """Bring a view's node up to date, even from below autograd. False if autograd refuses this view."""
    try:
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
            _ = tensor.grad_fn
    except RuntimeError:  # An op that records a gradient would have raised this already.
        return False
    return True
