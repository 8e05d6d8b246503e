"""Private parts of autograd: what the running backward pass will do, and torch's activation checkpoints."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

_SEEN = "shardtensor_seen"
_GRAD: Any = Tensor.grad

#: Whether a ``torch.func`` transform is running, and a scope in which none is.
in_transform = torch._C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack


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


class GradientReads:
    """While one of these is alive, Python code that reads any tensor's ``grad`` calls its function first."""

    _open: ClassVar[list[weakref.ref[GradientReads]]] = []

    def __init__(self, before_read: Callable[[Tensor], None]) -> None:
        self._before_read = before_read
        self._open.append(reference := weakref.ref(self))
        weakref.finalize(self, self._close, reference)
        if len(self._open) == 1:
            Tensor.grad = property(self._read, _GRAD.__set__, _GRAD.__delete__)  # type: ignore[assignment]

    @classmethod
    def _close(cls, reference: weakref.ref[GradientReads]) -> None:
        cls._open.remove(reference)
        if not cls._open:
            del Tensor.grad

    @classmethod
    def _read(cls, tensor: Tensor) -> Tensor | None:
        for reference in cls._open[:]:
            if reads := reference():
                reads._before_read(tensor)
        return _GRAD.__get__(tensor)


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
