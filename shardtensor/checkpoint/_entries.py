"""From the entries that users give (modules, optimisers, trees) to a checkpoint's flat items, and back.

A tensor is an item under its dotted path. All else is in the entry's outline: its tree, with meta tensors in the
tensors' places. So keys of any type and empty containers come back as they were.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim import Optimizer

from shardtensor._base.trees import Path, _children, _rebuilt, dotted, map_leaves
from shardtensor._torch import checkpoints
from shardtensor.checkpoint._folder import CheckpointError


class Entry:
    """Something that is saved as a tree of tensors and other values."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def tree(self) -> Any:
        return self.value

    def is_strict(self, path: Path) -> bool:
        """Whether the tensor here must have been saved, in the shape that it has now."""
        return True

    def allocate(self, path: Path, saved: Tensor) -> Tensor:
        """Room for a saved tensor that ``tree`` does not have."""
        return torch.empty_like(saved, device="cpu")

    def check(self, saved: Any, key: str) -> None:
        """Raise if the saved tree does not fit, before anything is changed."""

    def restore(self, tree: Any) -> Any:
        return tree


class _Stateful(Entry):
    def is_strict(self, path: Path) -> bool:
        return False

    def tree(self) -> Any:
        return self.value.state_dict()

    def restore(self, tree: Any) -> Any:
        # Release 0.1.0 pickled the object itself if it was inside a list or a dict.
        self.value.load_state_dict(tree.state_dict() if _is_stateful(tree) else tree)
        return self.value


class _Module(Entry):
    def tree(self) -> Any:
        return dict(get_model_state_dict(self.value))

    def allocate(self, path: Path, saved: Tensor) -> Tensor:
        if len(path) == 1:
            raise CheckpointError(f"The checkpoint has the weight {path[0]!r}, which the module does not.")
        return super().allocate(path, saved)

    def restore(self, tree: Any) -> Any:
        set_model_state_dict(self.value, tree)
        return self.value


class _Optimiser(_Stateful):
    """Torch's helper for optimisers makes their state by taking a step, and cannot load one with unused parameters."""

    def __init__(self, value: Optimizer, names: Mapping[int, str]) -> None:
        super().__init__(value)
        listed = [parameter for group in value.param_groups for parameter in group["params"]]
        self._parameters = {names.get(id(each), f"#{place}"): each for place, each in enumerate(listed)}

    def tree(self) -> Any:
        state, names = self.value.state_dict(), list(self._parameters)
        groups = [group | {"params": [names[place] for place in group["params"]]} for group in state["param_groups"]]
        return state | {"state": {names[place]: each for place, each in state["state"].items()}, "param_groups": groups}

    def allocate(self, path: Path, saved: Tensor) -> Tensor:
        parameter = self._parameters.get(path[1]) if path[0] == "state" else None
        if parameter is not None and saved.ndim and saved.shape == parameter.shape:
            return torch.empty_like(parameter.detach(), dtype=saved.dtype)
        return super().allocate(path, saved)

    def check(self, saved: Any, key: str) -> None:
        if not isinstance(saved, Mapping) or "param_groups" not in saved:
            raise CheckpointError(f"What was saved as {key!r} is no optimiser. Order the state as when saving.")
        theirs, ours = ([sorted(group["params"]) for group in tree["param_groups"]] for tree in (saved, self.tree()))
        if theirs != ours:
            odd = sorted({name for group in theirs for name in group} ^ self._parameters.keys())
            raise CheckpointError(
                f"The parameter groups of {key!r} are not those that were saved{f', in {odd[:10]}' if odd else ''}. "
                "Build the optimiser in the same way, and pass its model in the same call, as when saving."
            )

    def restore(self, tree: Any) -> Any:
        places = {name: place for place, name in enumerate(self._parameters)}
        groups = [
            group | {"params": sorted(places[name] for name in group["params"])} for group in tree["param_groups"]
        ]
        state = {places[name]: each for name, each in tree["state"].items()}
        self.value.load_state_dict(tree | {"state": state, "param_groups": groups})
        return self.value


class _Container(Entry):
    """A dict, list, tuple, namespace or dataclass with stateful objects somewhere inside."""

    def __init__(self, value: Any, parts: dict[Any, Entry]) -> None:
        super().__init__(value)
        #: The children that are such objects, or hold some.
        self._parts = parts

    def tree(self) -> Any:
        return _with_children(self.value, {key: part.tree() for key, part in self._parts.items()})

    def is_strict(self, path: Path) -> bool:
        return path[0] not in self._parts or self._parts[path[0]].is_strict(path[1:])

    def allocate(self, path: Path, saved: Tensor) -> Tensor:
        return (
            self._parts[path[0]].allocate(path[1:], saved) if path[0] in self._parts else super().allocate(path, saved)
        )

    def check(self, saved: Any, key: str) -> None:
        children = _children(saved) or {}
        for child, part in self._parts.items():
            if child not in children:
                raise CheckpointError(f"The checkpoint lacks {name_of(key, (child,))}. It has {list(children)} there.")
            part.check(children[child], name_of(key, (child,)))

    def restore(self, tree: Any) -> Any:
        children = _children(tree) or {}
        return _with_children(tree, {key: part.restore(children[key]) for key, part in self._parts.items()})


def _is_stateful(value: Any) -> bool:
    return isinstance(value, Stateful) and not isinstance(value, Mapping | type)


def _with_children(node: Any, changed: dict[Any, Any]) -> Any:
    return _rebuilt(node, (_children(node) or {}) | changed, keep_open=True)


def entries_of(state: Mapping[str, Any]) -> dict[str, Entry]:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f'The state must be a dict with string keys, as in {{"model": model}}, not {state!r:.200}.')

    def entry(value: Any) -> Entry | None:
        if isinstance(value, nn.Module):
            return _Module(value)
        if isinstance(value, Optimizer):
            return _Optimiser(value, _parameter_names(dict(state)))
        if _is_stateful(value):
            return _Stateful(value)
        parts = {key: part for key, child in (_children(value) or {}).items() if (part := entry(child))}
        return _Container(value, parts) if parts else None

    return {key: entry(value) or Entry(value) for key, value in state.items()}


def _parameter_names(state: dict[str, Any]) -> dict[int, str]:
    names: dict[int, str] = {}
    modules: dict[str, nn.Module] = {}
    map_leaves(
        lambda path, leaf: isinstance(leaf, nn.Module) and modules.update({dotted(path): leaf}), state, keep_open=True
    )
    for key, module in sorted(modules.items()):
        if any(isinstance(part, FullyShardedDataParallel) for part in module.modules()):
            raise CheckpointError(
                "The optimiser of a FullyShardedDataParallel model cannot be saved or loaded here. "
                "Use fully_shard, or pass the result of FullyShardedDataParallel.optim_state_dict()."
            )
        for part in module.modules():
            if isinstance(part, FSDPModule):
                part.reshard()  # After a forward pass with no backward, it may show gathered copies.
        for name, parameter in module.named_parameters():
            names.setdefault(id(parameter), f"{key}.{checkpoints.unwrapped_name(module, name)}")
    return names


def split(key: str, tree: Any) -> tuple[Any, dict[str, tuple[Path, Tensor]]]:
    """The tree with meta tensors, and by name, each of its tensors with its path."""
    tensors: dict[str, tuple[Path, Tensor]] = {}

    def take(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, nn.Module | Optimizer):
            raise CheckpointError(f"{name_of(key, path)} is a {type(leaf).__name__}. Put its state_dict() there.")
        if not isinstance(leaf, Tensor):
            return leaf
        if tensors.setdefault(name_of(key, path), (path, leaf))[1] is not leaf:
            raise CheckpointError(f"Two tensors have the dotted name {name_of(key, path)!r}. Rename one.")
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

    return map_leaves(take, tree, keep_open=True), tensors


def name_of(key: str, path: Path) -> str:
    return dotted((key, *path))
