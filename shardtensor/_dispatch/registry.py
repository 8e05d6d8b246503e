"""What is known about each op. Ops that appear nowhere here are gathered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from shardtensor import _torch
from shardtensor._layout.plans import plans
from shardtensor._tensor.tensor import implements
from shardtensor._torch import OpOverload, OpOverloadPacket

F = TypeVar("F", bound=Callable[..., Any])
#: A constant, or a function of the call's tensors.
MayFail = bool | Callable[[list[Any]], bool]


@dataclass(frozen=True)
class Rule:
    """An op that each rank can run on its own shards, once they line up as ``equation`` says."""

    equation: Callable[..., str | None]
    #: Whether the op of a sum of terms is the sum of the ops, so that a pending sum can stay pending.
    additive: bool = False
    #: Whether the op can fail on some values (an index out of range), so that the ranks must compare notes.
    may_fail: MayFail = False
    #: Whether to make a dim whole by sharding another for the duration of the op, rather than by gathering.
    reshards: bool = False
    #: Whether its kernel starts a block of threads for each position of its first operand, and so takes only so many.
    is_by_rows: bool = False


@dataclass(frozen=True)
class Handler:
    """A distributed algorithm. If the op also has a rule, the handler runs only where the rule would gather."""

    run: Callable[..., Any]
    #: Whether it is needed even if no operand is cut.
    always: bool = False
    #: Whether the shape of the result depends on values, so that it cannot be tried on meta tensors first.
    dynamic: bool = False
    #: Whether it keeps the plain tensors that the op writes to, such as running statistics, equal on all ranks.
    updates_plain: bool = False


rules: dict[OpOverload, Rule] = {}
handlers: dict[OpOverload, Handler] = {}
#: For a call with a lazy operand: a function that may know its result already, and else gives None.
rewrites: dict[OpOverload, Callable[..., Any]] = {}
views: dict[OpOverload, Callable[..., Any]] = {}
user_handlers: dict[OpOverload, Callable[..., Any]] = {}
function_handlers: dict[Callable[..., Any], Callable[..., Any]] = {}
#: For products, ``handler(func, *args, **kwargs)``. Only these see calls that have a sparse operand.
sparse_handlers: dict[Callable[..., Any], Callable[..., Any]] = {}
#: Functions whose handlers are given DTensors as they are.
takes_dtensors: set[Callable[..., Any]] = set()
#: Functions whose handlers bring a backward of their own. Forward mode and ``torch.func`` go through torch's ops.
has_own_backward: set[Callable[..., Any]] = set()
#: The functions that start a backward pass, each with its name for the gradients of the outputs.
BACKWARD_ENTRIES: dict[Any, str] = {
    torch.Tensor.backward: "gradient",
    torch.autograd.backward: "grad_tensors",
    torch.autograd.grad: "grad_outputs",
}


def overloads(*ops: Any) -> Iterator[OpOverload]:
    """The given overloads. A packet stands for all of its overloads except the ``out=`` ones."""
    for op in ops:
        op = getattr(op, "_opoverload", op)  # what torch.library.custom_op returns
        if isinstance(op, OpOverload):
            yield op
        elif isinstance(op, OpOverloadPacket):
            for overload in (getattr(op, name) for name in op.overloads()):
                if not any(argument.is_out for argument in _torch.schema(overload).arguments):
                    yield overload
        else:
            raise TypeError(f"Expected an op such as torch.ops.aten.add or a torch.library.custom_op, not {op!r}.")


def _registrar(table: dict[OpOverload, Any], ops: tuple[Any, ...], entry: Callable[[Any], Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(overloads(*ops), entry(function)))
        plans.clear()
        return function

    return register


def rule(
    *ops: Any, additive: bool = False, may_fail: MayFail = False, reshards: bool = False, is_by_rows: bool = False
) -> Callable[[F], F]:
    """Register a function of an op's arguments that returns its equation, or None."""
    return _registrar(rules, ops, lambda function: Rule(function, additive, may_fail, reshards, is_by_rows))


def handler(*ops: Any, always: bool = False, dynamic: bool = False, updates_plain: bool = False) -> Callable[[F], F]:
    """Register a distributed algorithm. It takes the op's arguments, below autograd, and may return NotImplemented."""
    return _registrar(handlers, ops, lambda function: Handler(function, always, dynamic, updates_plain))


def view(*ops: Any) -> Callable[[F], F]:
    """Register ``function(spec, result, *args)``, which gives the steps from a tensor to its view, or None."""
    return _registrar(views, ops, lambda function: function)


def decompose(*ops: Any) -> None:
    """Use torch's own definitions of these ops in terms of simpler ones."""
    for op in overloads(*ops):
        if definition := _torch.decomposition(op):
            handler(op)(definition)


def _chained(first: Callable[..., Any], earlier: Callable[..., Any] | None) -> Callable[..., Any]:
    """A handler that tries ``first``, and ``earlier`` if that declines."""
    if earlier is None:
        return first

    def run(*args: Any, **kwargs: Any) -> Any:
        result = first(*args, **kwargs)
        return earlier(*args, **kwargs) if result is NotImplemented else result

    return run


@implements("add_function_handler")
def add_function_handler(func: Callable[..., Any], function: Callable[..., Any]) -> None:
    function_handlers[func] = _chained(function, function_handlers.get(func))
    plans.clear()


@implements("add_dispatch_handler")
def add_dispatch_handler(op: Any, function: Callable[..., Any]) -> None:
    for overload in overloads(op):
        user_handlers[overload] = _chained(function, user_handlers.get(overload))
    plans.clear()
