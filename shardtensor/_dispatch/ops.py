"""The aten level, below autograd: find the way to run a call, cache it, and run it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._base.trees import map_tensors, tensors_in
from shardtensor._dispatch import registry, shortcuts, variants, viewing
from shardtensor._dispatch.aligned import AlignedPlan
from shardtensor._dispatch.call import Call, is_strided, to_meta
from shardtensor._dispatch.fallback import check_overlap, run_gathered
from shardtensor._dispatch.streaming import StreamedPlan, with_streaming
from shardtensor._layout import strides
from shardtensor._layout.grid import LARGE
from shardtensor._layout.plans import keep, plans
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor import lazy
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.local import owned
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor, implements
from shardtensor._torch import OpOverload
from shardtensor._torch.tracing import is_tracing, outside_tracing

Plan = Callable[[Call], Any]

_FILLS = frozenset(registry.overloads(torch.ops.aten.fill_, torch.ops.aten.zero_, torch.ops.aten.masked_fill_))


class _Calls(threading.local):
    #: While it is a list, it gets each op that is dispatched, its tensors, and its result if it took a shortcut.
    seen: list[tuple[OpOverload, list[Tensor], Any]] | None = None


calls = _Calls()


@implements("dispatch_op")
def dispatch(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _torch.no_function_handlers(), local_work():
        key, tensors = shortcuts.signature(op, args, kwargs)
        shortcut = plans.get(key)
        has_lazy = type(shortcut) is not viewing.ViewPlan and any(map(lazy.is_lazy, tensors))
        if shortcut and not has_lazy:
            for tensor in tensors:
                if tensor.requires_grad:
                    watch(tensor)
            if type(shortcut) is viewing.ViewPlan:
                result, is_direct = shortcut.of(args[0]), False
            else:
                result, is_direct = shortcuts.take(shortcut, op, args, kwargs), True
        elif op not in registry.user_handlers:
            result, plan = _run_planned(op, args, kwargs)
            is_direct = isinstance(plan, AlignedPlan | StreamedPlan) and plan.is_direct and not has_lazy
            if key and is_direct:
                shortcuts.learn(key, result)
            elif key and isinstance(plan, viewing.ViewPlan):
                keep(key, plan)
        else:
            result, is_direct = NotImplemented, False
    if result is NotImplemented:
        result = _run_user_handler(op, args, kwargs)
    if calls.seen is not None:
        calls.seen.append((op, tensors, result if is_direct else None))
    return result


def _run_user_handler(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if all(map(is_strided, tensors := tensors_in(args))):
        with _torch.no_function_handlers():
            for tensor in tensors:
                watch(tensor)
        with torch.no_grad():
            result = registry.user_handlers[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
    with _torch.no_function_handlers(), local_work():
        return _run_planned(op, args, kwargs)[0]


def _run_planned(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Plan | None]:
    """The result, and the plan if it holds for every call with the same signature."""
    call = Call(op, args, kwargs)
    for tensor in call.tensors:
        if tensor.requires_grad:
            watch(tensor)
    plan = plans.pop(call.key, None)
    if plan is None:
        with outside_tracing() if is_tracing() else nullcontext():
            plan = _with_conjugation(_plan(call), call)
    keep(call.key, plan)
    is_sharded = any(isinstance(tensor, ShardTensor) for tensor in call.tensors)
    return plan(call), plan if is_sharded else None


def _with_conjugation(plan: Plan, call: Call) -> Plan:
    return _torch.lazy_conjugation()(plan) if any(tensor.is_complex() for tensor in call.tensors) else plan


def _plan(call: Call) -> Plan:
    op = call.op
    if not all(map(is_strided, call.tensors)):
        return run_gathered
    if torch.Tag.inplace_view in op.tags:
        return variants.change_geometry
    is_known = op in registry.rules or op in registry.handlers or op in registry.views
    # Autograd has usually decomposed these already, but not under inference_mode.
    if not is_known and (composite := _torch.composite_kernel(op)):
        return lambda call: composite(*call.args, **call.kwargs)
    if op.is_view or op in registry.views:
        return viewing.plan(call)
    plan = _plan_computation(call)
    if not call.written or op in _FILLS:
        return plan

    def checked(call: Call) -> Any:
        check_overlap(call)
        return plan(call)

    return checked


def _plan_computation(call: Call) -> Plan:
    rule, handler = registry.rules.get(call.op), registry.handlers.get(call.op)
    if not (handler and handler.updates_plain) and not all(isinstance(each, ShardTensor) for each in call.written):
        # Where a large operand is pooled into a small plain target, only the result need be gathered.
        shrinks = call.written[0].nbytes < LARGE <= max(tensor.nbytes for tensor in call.tensors)
        is_in_place = len(call.written) == 1 and call.written[0] is call.args[0]
        return (shrinks and is_in_place and variants.through_functional_op(call)) or run_gathered
    if handler and not handler.always and not any(spec.cut_axes and 0 not in spec.shape for spec in call.specs):
        handler = None
    otherwise = variants.through_functional_op(call) or run_gathered
    if not (rule or handler):
        return otherwise
    if handler and handler.dynamic and not rule:
        return functools.partial(_run_handler, handler.run, None, otherwise)
    try:
        meta = call.on_meta()
    except Exception as error:
        if handler and handler.dynamic:
            return functools.partial(_run_handler, handler.run, None, otherwise)
        if isinstance(error, NotImplementedError):
            return otherwise
        if any(tensor.nbytes >= LARGE for tensor in call.tensors):
            raise
        # The real kernel has the last word on whether the arguments are bad, and on the type of the error.
        return functools.partial(run_gathered, quietly=True)
    if rule:
        args, kwargs = call.substituted(map(to_meta, call.tensors))
        if equation := rule.equation(*args, **kwargs):
            aligned = AlignedPlan(call, rule, equation, meta)
            if not aligned.lost:
                return with_streaming(call, aligned, meta)
            otherwise = otherwise if aligned.in_place else aligned
    return (
        with_streaming(call, functools.partial(_run_handler, handler.run, meta, otherwise), meta)
        if handler
        else otherwise
    )


def _run_handler(run: Callable[..., Any], meta: Any, otherwise: Plan, call: Call) -> Any:
    result = run(*call.args, **call.kwargs)
    if result is NotImplemented:
        return otherwise(call)
    if meta is None or call.written:
        return result
    metas = iter(tensors_in(meta))
    if len(tensors_in(result)) != len(tensors_in(meta)):
        return result
    return map_tensors(lambda tensor: _like_serial(tensor, next(metas), call), result)


def _like_serial(result: Tensor, meta: Tensor, call: Call) -> Tensor:
    """A handler's result with its own memory, and the dtype and strides that the unsharded op gives."""
    if not isinstance(result, ShardTensor):
        result = ShardTensor(Shards(result, ShardTensorSpec.whole(call.grid, result.shape), result.stride()))
    if result.shape != meta.shape:
        return result
    if result._shards.is_lazy and result._shards.is_followed:
        return lazy.settled(lazy.cast(result._shards.node(), meta.dtype), meta.stride())
    local = owned(result._shards.read().to(meta.dtype), *call.tensors)
    local = strides.in_order(local, strides.order_of(meta.stride()))
    return ShardTensor(Shards(local, result._shards.spec, meta.stride()))
