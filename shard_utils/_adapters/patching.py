"""Putting a wrapper in place of another library's helper, and taking it out again."""

from __future__ import annotations

import ast
import hashlib
import inspect
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType
from typing import Any

import wrapt

from shardtensor._tensor.tensor import ShardTensor


class FoundSharded(Exception):
    """Raised through a helper that was given plain arguments and met a sharded tensor before it changed anything."""


@dataclass(frozen=True)
class Adapter:
    """One helper of one library, and what runs instead when an argument is sharded."""

    module: str
    #: A function of the module, or ``Class.method``.
    name: str
    #: Takes the helper's arguments, by the helper's names for them.
    replacement: Callable[..., Any]
    tested_version: str
    #: Of the helper's code in that version.
    fingerprint: str
    #: Calls the helper on plain arguments, if those can lead to a sharded result. May raise ``FoundSharded``.
    watch: Callable[..., Any] | None = None

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def is_sharded(tree: Any) -> bool:
    if isinstance(tree, dict):
        tree = list(tree.values())
    return any(map(is_sharded, tree)) if isinstance(tree, list | tuple) else isinstance(tree, ShardTensor)


def fingerprint(function: Callable[..., Any]) -> str | None:
    """A digest of a function's syntax tree that ignores comments, docstrings, layout and the version of Python."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:12]


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield f"{type(node).__name__}("
        for field, value in sorted(ast.iter_fields(node)):
            if value is not None and value != []:  # Newer versions of Python add fields, which old code leaves empty.
                yield field
                yield from _words(value)
        yield ")"


def patch(adapter: Adapter, module: ModuleType) -> Callable[[], None] | None:
    """Wrap the helper wherever it is bound. Returns how to undo that, or None if the adapter does not fit."""
    class_name, _, name = adapter.name.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    helper: Any = getattr(owner, name, None)
    if not _fits(helper, adapter.replacement):
        _warn(adapter, "is missing or takes other arguments, so it is not adapted and may reject sharded tensors")
        return None
    if fingerprint(helper) != adapter.fingerprint:
        _warn(adapter, "has changed. It is adapted all the same, so compare a sharded run with an unsharded one")
    signature = inspect.signature(helper)

    def route(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sharded = is_sharded((args, kwargs))
        if not (sharded or adapter.watch):
            return wrapped(*args, **kwargs)
        bound = signature.bind(*(args if instance is None else (instance, *args)), **kwargs)
        bound.apply_defaults()
        if adapter.watch and not sharded:
            try:
                return adapter.watch(helper, **bound.arguments)
            except FoundSharded:
                pass
        return adapter.replacement(**bound.arguments)

    def swap(old: Any, new: Any) -> None:
        if class_name:
            setattr(owner, name, new)
        else:
            _rebind(old, new)

    wrapper = wrapt.FunctionWrapper(helper, route)
    swap(helper, wrapper)
    return lambda: swap(wrapper, helper)


def _fits(helper: Any, replacement: Callable[..., Any]) -> bool:
    try:
        inspect.signature(replacement).bind(**dict.fromkeys(inspect.signature(helper).parameters))
    except (TypeError, ValueError):
        return False
    return True


def _rebind(old: Any, new: Any) -> None:
    """In every module, because ``from x import helper`` copies the binding."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # Ordinary access would load a lazy module.
            names.update({name: new for name, value in list(names.items()) if value is old})


def _warn(adapter: Adapter, problem: str) -> None:
    try:
        installed = metadata.version(adapter.package)
    except metadata.PackageNotFoundError:
        installed = getattr(sys.modules.get(adapter.package), "__version__", "an unknown version")
    warnings.warn(
        f"shardtensor was tested with {adapter.package} {adapter.tested_version}, and {installed} is installed. "
        f"{adapter.module}.{adapter.name} {problem}.",
        stacklevel=2,
    )
