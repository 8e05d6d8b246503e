"""Walking trees of dicts, lists, tuples, deques, namespaces, dataclasses, TensorDicts and graphs."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

#: The keys and positions that lead to a leaf.
Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _OpenTensorDict:
    """Stands for a TensorDict while some of its entries are not tensors, which it would convert."""

    #: One of the same kind, batch size and names. It has no device, as the entries may move to another.
    empty: Any
    entries: dict[str, Any]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _is_tensordict(node: Any) -> bool:
    return isinstance(node, Mapping) and hasattr(node, "batch_size") and hasattr(node, "to_tensordict")


def _is_graph(node: Any) -> bool:
    """Whether it is a ``Data``, ``HeteroData`` or ``Batch`` of PyTorch Geometric."""
    return hasattr(type(node), "stores_as") and hasattr(type(node), "stores")


def _graph_entries(graph: Any) -> dict[Any, Any]:
    """Its own attributes, and a dict for each type of node or edge."""
    entries: dict[Any, Any] = {}
    for store in graph.stores:
        entries |= dict(store.items()) if store._key is None else {store._key: dict(store.items())}
    return entries


def _children(node: Any) -> dict[Any, Any] | None:
    """A container's entries by key, field or position; or None for a leaf."""
    if isinstance(node, _OpenTensorDict):
        return node.entries
    if _is_graph(node):
        return _graph_entries(node)
    if isinstance(node, Mapping):
        return {key: node[key] for key in list(node.keys())}
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    if isinstance(node, SimpleNamespace):
        return vars(node)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    return dict(enumerate(node)) if isinstance(node, list | tuple | deque) else None


def _rebuilt(node: Any, children: dict[Any, Any], keep_open: bool) -> Any:
    """A container of the same type with other entries."""
    if _is_tensordict(node):
        node = _OpenTensorDict(node.empty().clear_device_(), children)
    if isinstance(node, _OpenTensorDict):
        return _OpenTensorDict(node.empty, children) if keep_open else node.empty.empty().update(children)
    if _is_graph(node):
        graph = copy.copy(node)
        for store in graph.stores:
            for key in list(store.keys()):
                store[key] = children[key] if store._key is None else children[store._key][key]
        return graph
    if isinstance(node, Mapping):
        if not hasattr(node, "__setitem__"):
            return children
        result: Any = copy.copy(node)
        for key, child in children.items():
            result[key] = child
        return result
    if dataclasses.is_dataclass(node) or isinstance(node, SimpleNamespace):
        result = copy.copy(node)
        for name, child in children.items():
            object.__setattr__(result, name, child)
        return result
    if isinstance(node, deque):
        return deque(children.values(), node.maxlen)
    return type(node)(*children.values()) if hasattr(node, "_fields") else type(node)(list(children.values()))


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = (), *, keep_open: bool = False) -> Any:
    """A tree of the same types with each leaf replaced. With ``keep_open``, its leaves may be anything."""
    children = _children(node)
    if children is None:
        return function(path, node)
    mapped = {key: map_leaves(function, child, (*path, key), keep_open=keep_open) for key, child in children.items()}
    return _rebuilt(node, mapped, keep_open)


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves, by dotted path."""
    return {dotted(path): leaf for path, leaf in _walk(tree, ())}


def named_tensors(tree: Any) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in named_leaves(tree).items() if isinstance(leaf, Tensor)}


def leaves(tree: Any) -> Iterator[Any]:
    return (leaf for _, leaf in _walk(tree, ()))


def _walk(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    children = _children(node)
    if children is None:
        yield path, node
    else:
        for key, child in children.items():
            yield from _walk(child, (*path, key))


# An op's arguments nest only in lists and tuples. These two run for every op, so they look for nothing else.


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found
