"""Hooks that give each gradient the layout of its tensor: plain for a plain one, the same cuts for a sharded leaf."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.lineage import lineage_of
from shardtensor._tensor.tensor import ShardTensor, implementation
from shardtensor._torch import autograd, wrappers


class Reducer(Protocol):
    """Completes one plain leaf's gradient over the mesh."""

    def put_off(self, leaf: Tensor, grad: ShardTensor) -> Tensor | None:
        """Take an unfinished gradient. Returns what autograd should accumulate, or None to decline."""

    def equalise(self, leaf: Tensor, grad: Tensor, spec: ShardTensorSpec | None, is_observed: bool) -> Tensor:
        """See a finished gradient, which had this layout or was plain, on its way to ``grad`` and the user's hooks."""


#: Each gives the reducer for a leaf, when the leaf is first seen. The training layer registers them.
reducer_factories: list[Callable[[Tensor], Reducer]] = []
#: What to call whenever a tensor that needs a hook meets a sharded one.
watch_hooks: list[Callable[[], None]] = []

_WATCHED, _LAYOUT = "shardtensor.watched", "shardtensor.layout"
#: Ways to dress a weight for use, through whose backward a gradient can stay sharded, and its sum pending.
_REARRANGEMENTS = re.compile(
    "(ToCopy|Clone|Alias|T|Transpose|Permute|View|UnsafeView|Squeeze|Unsqueeze|Expand|Repeat|Slice|Select|Split"
    "|SplitWithSizes|Unbind|Cat|Stack)Backward[0-9]"
)


class _Hook:
    def __init__(self) -> None:
        unserializable_hook(self)


class _Conform(_Hook):
    """Gives the gradient of a sharded leaf its cuts."""

    def __init__(self, leaf: ShardTensor) -> None:
        super().__init__()
        self._spec, self._lineage = leaf.spec.summed, hash((lineage_of(leaf._shards),))

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        conformed = implementation.reshard(grad, self._spec)
        if conformed._shards.is_lazy:  # It would keep activations alive until the optimiser reads it.
            conformed._shards.read()
        conformed._shards.root.lineage = self._lineage
        return None if conformed is grad else conformed


class _FinishLeaf(_Hook):
    """Leaves the sum over ranks to a reducer, unless something would see the gradient before that arrives."""

    def __init__(self, leaf: Tensor) -> None:
        super().__init__()
        self._reducers = [make(leaf) for make in reducer_factories]

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        node = autograd.current_node()
        if isinstance(grad, ShardTensor) and _can_wait(grad) and _only_accumulates(node):
            with _context.local_work(), _torch.no_function_handlers():
                for reducer in self._reducers:
                    if (accumulated := reducer.put_off(node.variable, grad)) is not None:
                        return accumulated
        finished = grad.full_tensor() if isinstance(grad, ShardTensor) else grad
        if finished is not None and _context.defers_sums() and hasattr(node, "variable") and autograd.will_run(node):
            spec = grad._shards.spec if isinstance(grad, ShardTensor) else None
            for reducer in self._reducers:
                finished = reducer.equalise(node.variable, finished, spec, not _only_accumulates(node))
        return None if finished is grad else finished


class _FinishResult(_Hook):
    """Finishes the gradient of a plain result, unless that is only a leaf in another dtype or shape."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self._result = weakref.ref(result)
        #: A weak reference to the table of hooks that this one is in, which outlives the tensor.
        self.hooks: Any = None

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if not isinstance(grad, ShardTensor):
            return None
        result = self._result()
        is_observed = len(self.hooks()) != 1 or (result is not None and result.retains_grad)
        if _can_wait(grad) and not is_observed:
            sources = _rearranged_leaves(autograd.current_node())
            if sources and all(autograd.will_run(node) and node.variable.device == grad.device for node in sources):
                for node in sources:
                    watch(node.variable)
                return None
        return grad.full_tensor()


def _can_wait(grad: ShardTensor) -> bool:
    """Whether finishing a gradient takes work that this backward pass may put off."""
    spec = grad._shards.spec
    is_worthwhile = spec.grid.size > 1 or grad._shards.is_lazy
    return bool(spec.partial or spec.cut_axes) and is_worthwhile and _context.defers_sums()


def _only_accumulates(node: Any) -> bool:
    """Whether a leaf's gradient goes to its ``grad``, and no hook but ours sees it on the way."""
    if not hasattr(node, "variable") or not autograd.will_run(node):
        return False
    leaf = node.variable
    has_hooks = len(_torch.gradient_hooks(leaf)) > 1 or autograd.has_accumulation_hooks(leaf)
    return not (has_hooks or autograd.node_has_hooks(node))


def _rearranged_leaves(node: Any) -> list[Any]:
    """If a node's result only rearranges some leaves, their nodes; or else an empty list."""
    if hasattr(node, "variable"):
        return [node] if type(node.variable) in (Tensor, nn.Parameter) else []
    if node is None or not _REARRANGEMENTS.fullmatch(node.name()):
        return []
    branches = [_rearranged_leaves(earlier) for earlier, _ in node.next_functions if earlier is not None]
    return [leaf for branch in branches for leaf in branch] if all(branches) else []


def note_layout(tensor: Tensor) -> None:
    """Keep a tensor's layout on its autograd node, for ``input_layout`` to find in backward."""
    if isinstance(tensor, ShardTensor) and torch.is_grad_enabled() and (node := tensor.grad_fn) is not None:
        node.metadata[_LAYOUT, tensor.output_nr] = tensor._shards.spec  # type: ignore[index]


def input_layout(grid: Grid, shape: Sequence[int]) -> ShardTensorSpec | None:
    """In backward, the layout of a sharded input of this shape to the op whose gradient is being computed."""
    node = autograd.current_node() if _context.defers_sums() else None
    for source, number in node.next_functions if node else ():
        if hasattr(source, "variable"):
            spec = source.variable._shards.spec if isinstance(source.variable, ShardTensor) else None
        else:
            spec = source and source.metadata.get((_LAYOUT, number))
        if spec and spec.grid is grid and spec.shape == tuple(shape) and spec.cut_axes:
            return spec.summed
    return None


def watch(tensor: Tensor) -> None:
    """Give a tensor its gradient hook, once. Autograd calls that with the sum of all uses, so the ranks reduce once."""
    if not tensor.requires_grad:
        return
    is_sharded = isinstance(tensor, ShardTensor)
    if is_sharded and autograd.may_be_stale(tensor):
        return
    if is_sharded and not tensor.is_leaf:
        note_layout(tensor)
        return
    hook: _Conform | _FinishLeaf | _FinishResult
    for notify in watch_hooks:
        notify()
    if not is_sharded and autograd.may_be_stale(tensor) and not autograd.refresh_view(tensor):
        return
    if tensor.is_leaf:
        for earlier in (_torch.gradient_hooks(tensor) or {}).values():
            if isinstance(earlier, _Hook):
                return
        hook = _Conform(tensor) if isinstance(tensor, ShardTensor) else _FinishLeaf(tensor)
    else:
        # Keyed on the node, because an in-place op gives the same tensor a new one.
        watched = tensor.grad_fn.metadata.setdefault(_WATCHED, set())  # type: ignore[union-attr]
        if tensor.output_nr in watched:
            return
        watched.add(tensor.output_nr)
        hook = _FinishResult(tensor)
    handle = tensor.register_hook(hook)
    if isinstance(hook, _FinishResult):
        hook.hooks = handle.hooks_dict_ref
    hooks = _torch.gradient_hooks(tensor)
    for earlier in [key for key in hooks if key != handle.id]:  # The user's hooks must see the finished gradient.
        hooks[earlier] = hooks.pop(earlier)


@wrappers.not_compiled
def watch_parameters(module: nn.Module, _: object = None) -> None:
    """Give a module's parameters their hooks up front, for code that bypasses dispatch."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            watch(parameter)
