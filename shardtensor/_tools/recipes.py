"""How to compute a fake tensor's values for real, which is done only for the few that a model reads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._torch.tracing import outside_tracing

#: Results up to this many bytes are kept for later reads.
_KEPT = 2**24

_numbers = itertools.count()


class NoValue(Exception):
    """The values depend on weights or on uninitialised memory, or are too large to compute."""


class UnknownValue(ValueError):
    """The model's shapes depend on values that cannot be computed, and the user has not supplied them."""


class Recipe:
    """A call on the results of other recipes. It gives ``size`` bytes of new memory, which nothing writes to later."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], size: int) -> None:
        self.function, self.args, self.kwargs, self.size = function, args, kwargs, size
        self.number = next(_numbers)
        self.value: Any = None

    @functools.cached_property
    def sources(self) -> list[Recipe]:
        found: list[Recipe] = []
        _replaced([self.args, list(self.kwargs.values())], found.append)
        return found


def _replaced(value: Any, result_of: Callable[[Recipe], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, result_of) for item in value)
    return result_of(value) if isinstance(value, Recipe) else value


def given(tensor: Tensor) -> Recipe:
    return Recipe(lambda: tensor, (), {}, 0)


def ancestry(recipes: Sequence[Recipe], enters: Callable[[Recipe], bool]) -> set[Recipe]:
    found, pending = set(recipes), list(recipes)
    while pending:
        recipe = pending.pop()
        new = set(recipe.sources) - found if enters(recipe) else set()
        found |= new
        pending += new
    return found


def compute(recipe: Recipe, most_bytes: int) -> Any:
    """Run a recipe, unless one of its steps would give more than ``most_bytes``."""
    steps = sorted(ancestry([recipe], lambda each: each.value is None), key=lambda each: each.number)
    waiting = [step for step in steps if step.value is None]
    if any(step.size > most_bytes for step in waiting):
        raise NoValue
    results = {step: step.value for step in steps}
    last_uses = {source: step for step in waiting for source in step.sources}
    with outside_tracing(), _torch.no_function_handlers(), _torch.no_autocast(), torch.no_grad():
        for step in waiting:
            kwargs = {name: _replaced(value, results.get) for name, value in step.kwargs.items()}
            try:
                results[step] = step.function(*_replaced(step.args, results.get), **kwargs)
            except (RuntimeError, IndexError) as error:  # Made-up inputs need not be valid ones.
                raise NoValue from error
            if max([step.size, *(source.size for source in step.sources if not step.size)]) <= _KEPT:
                step.value = results[step]
            for source in step.sources:
                if last_uses[source] is step:
                    results[source] = None
    return results[recipe]
