"""Nested samples: dicts, lists, tuples, deques, namespaces, dataclasses and TensorDicts."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

#: The keys and positions that lead to a leaf.
Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _OpenTensorDict:
    """A TensorDict's entries while some are not tensors, which it would not store as they are."""

    #: One of the same kind, batch size and names. It has no device, as the entries may move to another.
    empty: Any
    entries: dict[str, Any]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _is_tensordict(node: Any) -> bool:
    return isinstance(node, Mapping) and hasattr(node, "batch_size") and hasattr(node, "to_tensordict")


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = (), *, keep_open: bool = False) -> Any:
    """A tree of the same types with each leaf replaced. With ``keep_open``, its leaves may be anything."""

    def child(key: Any, value: Any) -> Any:
        return map_leaves(function, value, (*path, key), keep_open=keep_open)

    if _is_tensordict(node):
        node = _OpenTensorDict(node.empty().clear_device_(), {key: node[key] for key in list(node.keys())})
    if isinstance(node, _OpenTensorDict):
        entries = {key: child(key, value) for key, value in node.entries.items()}
        return dataclasses.replace(node, entries=entries) if keep_open else node.empty.empty().update(entries)
    if isinstance(node, Mapping):
        entries = {key: child(key, value) for key, value in node.items()}
        if not hasattr(node, "__setitem__"):
            return entries
        result: Any = copy.copy(node)
        for key, value in entries.items():
            result[key] = value
        return result
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        result = copy.copy(node)
        for field in dataclasses.fields(node):
            object.__setattr__(result, field.name, child(field.name, getattr(node, field.name)))
        return result
    if isinstance(node, SimpleNamespace):
        return type(node)(**map_leaves(function, vars(node), path, keep_open=keep_open))
    if isinstance(node, deque):
        return deque([child(position, value) for position, value in enumerate(node)], node.maxlen)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return type(node)(*map(child, node._fields, node))
    if isinstance(node, list | tuple):
        return type(node)([child(position, value) for position, value in enumerate(node)])
    return function(path, node)


def leaves(node: Any) -> Iterator[Any]:
    """The leaves that ``map_leaves`` visits, without building a tree."""
    if isinstance(node, _OpenTensorDict):
        node = node.entries
    elif isinstance(node, SimpleNamespace):
        node = vars(node)
    if isinstance(node, Mapping):
        node = [node[key] for key in list(node.keys())]
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        node = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    if isinstance(node, list | tuple | deque):
        for child in node:
            yield from leaves(child)
    else:
        yield node
