"""Saving and loading."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base.context import local_work
from shardtensor._base.trees import map_leaves
from shardtensor._domain.scatter import from_root
from shardtensor._layout.grid import Grid
from shardtensor._torch.mesh_groups import mesh_axes
from shardtensor._training.replicas import grid_of_group
from shardtensor.checkpoint import _folder
from shardtensor.checkpoint._entries import Entry, entries_of, name_of, split
from shardtensor.checkpoint._folder import CheckpointError
from shardtensor.checkpoint._own_values import RANKS, Differences, differences, fingerprints, is_plain, own_name
from shardtensor.checkpoint._random import RandomState
from shardtensor.checkpoint._reader import Planner, Reader

T = TypeVar("T")

#: The item that lists the entries, each as its tree with meta tensors.
_OUTLINES = "shardtensor.outlines"


class _Ranks:
    """The ranks that take part: a mesh's, the whole job's, or this process alone."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.grid = None if mesh is None else Grid.of(mesh)
        if mesh is None and dist.is_initialized():
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            on_host = accelerator is None or "gloo" in dist.get_backend()
            self.grid = grid_of_group(dist.group.WORLD, "cpu" if on_host else accelerator.type)  # type: ignore
        self.rank = self.grid.rank if self.grid else 0

    def layout(self) -> tuple[Any, ...]:
        """What must be as it was, for a rank to play the part that it did. Else a domain might mix replicas' values."""
        return (self.grid.size, self.on_first(mesh_axes)) if self.grid else (1, [])

    def agree(self, work: Callable[[], T]) -> T:
        return self.grid.agree(work) if self.grid else work()

    def on_first(self, work: Callable[[], T]) -> T:
        return from_root(self.grid, 0, work) if self.grid else work()


@contextmanager
def _plain_errors(doing: str) -> Iterator[None]:
    """Torch wraps the ranks' failures in an exception that ``except Exception`` does not catch."""
    try:
        with warnings.catch_warnings(), local_work():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as wrapped:
        error = wrapped.failures[min(wrapped.failures)][0]
        if isinstance(error, CheckpointError | KeyboardInterrupt):
            raise error from None
        raise CheckpointError(f"{doing} failed: {type(error).__name__}: {error}") from wrapped


def save(path: str | os.PathLike[str], state: Mapping[str, Any], *, mesh: DeviceMesh | None = None) -> None:
    """Save to a folder that all ranks can reach. Each rank writes its own tiles, and nothing is gathered.

    An earlier checkpoint in that folder stays whole until this one is, and is then removed.

    Args:
        state: Under string keys: modules, optimisers, other objects with ``state_dict`` and ``load_state_dict``,
            tensors (plain, DTensors or ShardTensors), picklable values, and trees of all these. What is equal on
            all ranks is saved once, and what differs is saved for each.
        mesh: The ranks that call this, by default all. Pass the domain to save one replica's own outputs.
    """
    ranks, path = _Ranks(mesh), Path(path)
    with _plain_errors(f"Saving {path}"):
        trees = {key: entry.tree() for key, entry in ranks.agree(lambda: entries_of(state)).items()}
        items = ranks.agree(lambda: _items(trees))
        items |= _own_items(ranks, state, items)
        name = ranks.on_first(lambda: _folder.begin(path))
        ranks.agree(lambda: _require_shared(path / name))
        dcp.save(
            items,
            storage_writer=dcp.FileSystemWriter(path / name),
            planner=dcp.DefaultSavePlanner(
                flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
            ),
            process_group=ranks.grid.group if ranks.grid else None,
        )
        ranks.on_first(lambda: _folder.commit(path, name))


def _items(trees: Mapping[str, Any]) -> dict[str, Any]:
    items: dict[str, Any] = {_OUTLINES: {}}
    for key, tree in trees.items():
        items[_OUTLINES][key], tensors = split(key, tree)
        if twice := sorted(items.keys() & tensors.keys()):
            raise CheckpointError(f"Two tensors have the dotted name {twice[0]!r}. Rename one.")
        items |= {name: tensor for name, (_, tensor) in tensors.items()}
    return items


def _own_items(ranks: _Ranks, state: Mapping[str, Any], items: Mapping[str, Any]) -> dict[str, Any]:
    """The items that keep what this rank holds and the first does not."""
    if not ranks.grid or ranks.grid.size == 1:
        return {}
    # A RandomState gathers the replicas itself, and gives a whole domain one state.
    outlines = {key: each for key, each in items[_OUTLINES].items() if not isinstance(state[key], RandomState)}
    prints = ranks.agree(lambda: fingerprints(outlines, items))
    ours = differences(prints, ranks.on_first(lambda: prints))
    everyone = [tuple(theirs) for theirs in ranks.grid.all_objects(ours)]
    if not any(map(any, everyone)):
        return {}
    own = {name: items[name] for name in ours.tensors} | {_OUTLINES: {key: outlines[key] for key in ours.outlines}}
    return {own_name(ranks.rank, name): item for name, item in own.items()} | {RANKS: (ranks.layout(), everyone)}


def _require_shared(folder: Path) -> None:
    os.listdir(folder.parent)  # On a network file system, this refreshes what the node believes to exist.
    if not folder.is_dir():
        raise CheckpointError(f"Rank {dist.get_rank()} does not see {folder}. Save to one folder that all ranks share.")


def read_items(reader: Reader, items: dict[str, Any], planner: dcp.LoadPlanner | None = None) -> dict[str, Any]:
    """Load in this process alone, as no rank needs anything that another one reads."""
    with _plain_errors(f"Loading {reader.path}"):
        dcp.load(items, storage_reader=reader, planner=planner or Planner(), no_dist=True)
    return items


def _check_items(reader: Reader, items: dict[str, Any]) -> None:
    planner = Planner()
    planner.set_up_planner(items, reader.index)
    try:
        plan = planner.create_local_plan()
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(f"Loading {reader.path} failed: {error}") from error
    reader.check(plan)


def load(
    path: str | os.PathLike[str], state: Mapping[str, Any] | None = None, *, mesh: DeviceMesh | None = None
) -> dict[str, Any]:
    """Load what :func:`save` wrote, on any mesh or in one process. Each rank reads only the tiles that it needs.

    Args:
        state: The entries to load, which may be fewer than were saved. Modules, optimisers, objects with
            ``load_state_dict`` and tensors are loaded in place. Without it, every entry is loaded whole, on the CPU.
        mesh: The ranks that call this, by default all.

    Returns:
        The same keys with their loaded values, which is how a number such as the step comes back.

    Raises:
        CheckpointError: If a file is missing or damaged, which it names, or if an entry does not fit.
    """
    ranks = _Ranks(mesh)
    reader = ranks.agree(lambda: Reader(Path(path)))
    outlines = ranks.agree(lambda: _outlines(reader))
    with local_work():
        own_outlines, own_tensors = _own_values(ranks, reader, list(outlines if state is None else state))
        outlines |= own_outlines
        entries = ranks.agree(lambda: entries_of(dict.fromkeys(outlines) if state is None else state))
        present = {key: entry.tree() for key, entry in entries.items()}
        items: dict[str, Tensor] = {}
        trees = ranks.agree(lambda: {key: _room(key, entries[key], present[key], outlines, items) for key in entries})
        items = {
            own_name(ranks.rank, name) if name in own_tensors and is_plain(item) else name: item
            for name, item in items.items()
        }
        ranks.agree(lambda: _check_items(reader, items))  # Damage that one rank finds must stop all from loading.
        ranks.agree(lambda: read_items(reader, items))
        return {key: entry.restore(trees[key]) for key, entry in entries.items()}


def _outlines(reader: Reader) -> dict[str, Any]:
    if _OUTLINES not in reader.index.state_dict_metadata:
        raise CheckpointError(f"{reader.path} was not written by shardtensor.checkpoint.save. Load it with dcp.load.")
    return read_items(reader, {_OUTLINES: None})[_OUTLINES]


def _own_values(ranks: _Ranks, reader: Reader, keys: list[Any]) -> tuple[dict[str, Any], set[str]]:
    """The outlines that this rank saved for itself, and the names of such tensors."""
    if RANKS not in reader.index.state_dict_metadata:
        return {}, set()
    layout, everyone = ranks.agree(lambda: read_items(reader, {RANKS: None})[RANKS])
    if layout == ranks.layout():
        name = own_name(ranks.rank, _OUTLINES)
        outlines = ranks.agree(lambda: read_items(reader, {name: None})[name])
        return outlines, set(Differences(*everyone[ranks.rank]).tensors)
    names = {name for theirs in everyone for kind in theirs for name in kind}
    if asked := sorted(name for name in names if any(f"{name}.".startswith(f"{key}.") for key in keys)):
        warnings.warn(
            f"The {layout[0]} ranks that saved {reader.path} held different values of {asked[:10]}. These ranks are "
            "laid out otherwise, so all get the first one's. Load on the same meshes to give each rank its own.",
            stacklevel=3,
        )
    return {}, set()


def _room(key: str, entry: Entry, present: Any, outlines: Mapping[str, Any], items: dict[str, Tensor]) -> Any:
    """The saved tree, around the tensors to load into. Those are added to ``items``."""
    if key not in outlines:
        raise CheckpointError(f"The checkpoint has no entry {key!r}. It has {list(outlines)}.")
    entry.check(outlines[key], key)
    _, ours = split(key, present)

    def place(path: tuple[Any, ...], saved: Any) -> Any:
        if not isinstance(saved, Tensor):
            return saved
        _, tensor = ours.pop(name := name_of(key, path), (None, None))
        if tensor is not None and entry.is_strict(path) and (tensor.shape != saved.shape or tensor.is_meta):
            raise CheckpointError(
                f"{name} was saved with shape {tuple(saved.shape)}, and cannot be loaded into a tensor of shape "
                f"{tuple(tensor.shape)} on {tensor.device}."
            )
        items[name] = entry.allocate(path, saved) if tensor is None or tensor.shape != saved.shape else tensor
        return items[name]

    tree = map_leaves(place, outlines[key])
    if lacking := sorted(name for name, (path, _) in ours.items() if entry.is_strict(path)):
        raise CheckpointError(f"The checkpoint lacks {lacking[:10]}.")
    return tree
