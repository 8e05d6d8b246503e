"""Skipping a module's call when an equal one has run, so that a plan's time does not grow with layers and loops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.trees import leaves, map_leaves, named_leaves
from shardtensor._layout import strides
from shardtensor._lazy.nodes import Node
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.recipes import Recipe, ancestry
from shardtensor._tools.simulation import Cost, Simulation
from shardtensor._tools.workload import stages_of

#: Memory below this share of the peak so far is not followed exactly.
_NEGLIGIBLE = 1 / 500
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_REGISTERS = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}


def _graph(value: Any, negligible: int) -> Node | None:
    """The node of a lazy tensor, unless its memory is too little to matter whether it is stored."""
    if not (isinstance(value, ShardTensor) and value._shards.is_lazy):
        return None
    node = value._shards.root.node()
    return node if node.is_deferred or node.size + node.pinned > negligible else None


def _outline(value: Any, negligible: int = 0) -> Any:
    """All about an argument or a result that the memory of a call depends on."""
    if not isinstance(value, Tensor):
        return value if isinstance(value, _PLAIN) else type(value)
    if not isinstance(value, ShardTensor):
        return value.shape, value.dtype, value.stride() if value.layout == torch.strided else value.layout
    shards, node = value._shards, _graph(value, negligible)
    graph = node and (node.depth, node.pinned, node.widest, node.is_deferred)
    return shards.spec, shards.strides, shards.dtype, shards.is_indirect, graph


def _structure(module: nn.Module, position: int | None, found: dict[nn.Module, int], kinds: dict[Any, int]) -> int:
    """Number the module and those in it, alike if they differ only in their weights and their place in a stack."""
    settings = named_leaves({name: value for name, value in vars(module).items() if name not in _REGISTERS})
    own = [(name, "position" if type(v) is int and v == position else _outline(v)) for name, v in settings.items()]
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    children = [
        _structure(child, place if is_stack else position, found, kinds)
        for place, child in enumerate(module.children())
    ]
    found[module] = kinds.setdefault((type(module), *own, *children), len(kinds))
    return found[module]


class _Make(NamedTuple):
    """How to get one result of a call that is skipped, from the call's arguments."""

    run: Callable[[list[Any]], Any]
    #: The bytes that it allocates, or None if an argument stands in for a lazy result.
    size: int | None = 0


class _Call(NamedTuple):
    cost: Cost
    results: Any
    #: If arguments stand in for results, the memory in use at the start. Only if it has not grown are they alike.
    level: int | None
    #: The arguments whose values it read, by position.
    read: dict[int, Recipe]


class Repeats:
    """Wraps the ``forward`` of every module of a model that a plan owns. Calls that record gradients always run."""

    def __init__(self, model: nn.Module, simulation: Simulation) -> None:
        self._simulation, self._values = simulation, simulation.values
        self._calls: dict[Hashable, _Call] = {}
        kinds: dict[nn.Module, int] = {}
        _structure(model, None, kinds, {})
        stages = stages_of(model)
        for name, module in model.named_modules():
            if module is not model and next(module.children(), None) and not isinstance(module, torch.jit.ScriptModule):
                wrapper = functools.partial(self._forward, module.forward, kinds[module], name * (name in stages))
                module.forward = functools.update_wrapper(wrapper, module.forward)

    @property
    def _negligible(self) -> int:
        return int((self._simulation.peak - self._simulation.base) * _NEGLIGIBLE)

    def _forward(self, forward: Callable[..., Any], kind: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._simulation.in_stage(name):
            if torch.is_grad_enabled() or _torch.in_backward():
                return forward(*args, **kwargs)
            with _torch.no_function_handlers():
                arguments = named_leaves((args, kwargs))
                outlines = [_outline(value, self._negligible) for value in arguments.values()]
            key = kind, *arguments, *outlines, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
            given, earlier = list(arguments.values()), self._calls.get(key)
            if earlier and self._is_like(earlier, given):
                self._simulation.repeat(earlier.cost)
                self._values.reads += earlier.read.values()
                with _context.local_work(), _torch.no_function_handlers():
                    return map_leaves(lambda _, make: make(given), earlier.results)
            start, first_read = self._simulation.live, len(self._values.reads)
            with self._simulation.costing() as cost:
                result = forward(*args, **kwargs)
            with _torch.no_function_handlers():
                if list(map(id, leaves((args, kwargs)))) == list(map(id, given)):  # It has not changed its containers.
                    self._remember(key, cost, start, given, outlines, result, self._values.reads[first_read:])
            return result

    def _is_like(self, earlier: _Call, given: list[Any]) -> bool:
        same_values = all(self._values.state(given[place]) is recipe for place, recipe in earlier.read.items())
        return same_values and earlier.level in (None, self._simulation.live)

    def _remember(
        self, key: Hashable, cost: Cost, start: int, given: list[Any], outlines: list[Any], result: Any, reads: Any
    ) -> None:
        makes = {id(value): self._way_to_make(value, given, outlines) for value in leaves(result)}
        ways = [make for make in makes.values() if make]
        has_stand_ins = any(make.size is None for make in ways)
        left_behind = self._simulation.live - start - sum(make.size or 0 for make in ways)
        has_stored_argument = [_outline(value, self._negligible) for value in given] != outlines
        if len(ways) < len(makes) or (
            not has_stand_ins and (has_stored_argument or abs(left_behind) > self._negligible)
        ):
            return
        states = {place: self._values.state(value) for place, value in enumerate(given) if isinstance(value, Tensor)}
        sources = ancestry(reads, lambda recipe: recipe not in states.values())
        read = {place: recipe for place, recipe in states.items() if recipe and recipe in sources}
        runs = dict(zip(makes, (make.run for make in ways), strict=True))
        results = map_leaves(lambda _, value: runs[id(value)], result)
        self._calls[key] = _Call(cost, results, start if has_stand_ins else None, read)

    def _way_to_make(self, value: Any, given: list[Any], outlines: list[Any]) -> _Make | None:
        if not isinstance(value, Tensor):
            return _Make(lambda _: value) if isinstance(value, _PLAIN) else None
        if self._values.state(value):  # Later lines may read it.
            return None
        outline, is_lazy = _outline(value, self._negligible), bool(_graph(value, self._negligible))
        for place, argument in enumerate(given):
            if outlines[place] == outline and (argument is value or is_lazy):
                return _Make(operator.itemgetter(place), None if is_lazy else 0)
        if is_lazy or value.layout != torch.strided:
            return None
        if not isinstance(value, ShardTensor):
            make = functools.partial(torch.empty_strided, value.shape, value.stride(), dtype=value.dtype)
            return _Make(lambda _: make(), value.nbytes)
        shards = value._shards
        facts = shards.spec, shards.strides, shards.dtype, shards.is_born
        return _Make(lambda _: _empty(*facts), math.prod(shards.spec.local_shape) * value.itemsize)


def _empty(spec: Any, global_strides: tuple[int, ...], dtype: torch.dtype, is_born: bool) -> ShardTensor:
    local = torch.empty_permuted(spec.local_shape, strides.order_of(global_strides), dtype=dtype)
    shards = Shards(local, spec, global_strides)
    shards.is_born = is_born
    return ShardTensor(shards)
