"""A tensor's layout, drawn in text."""

from __future__ import annotations

from torch import Tensor

from shardtensor._collectives.signatures import name_ranks
from shardtensor._layout.cuts import Cut
from shardtensor._layout.runs import Runs
from shardtensor._tensor.local import describe
from shardtensor._tensor.tensor import ShardTensor

_SHOWN_RUNS = 3


def draw_layout(tensor: Tensor) -> str:
    """A picture of which ranks hold which indices. It never communicates.

    The first sharded dim runs down the page and the second across it. Any further ones give a picture each.
    """
    if not isinstance(tensor, ShardTensor) or not tensor.spec.cut_axes:
        return describe(tensor)
    spec, grid = tensor.spec, tensor.spec.grid
    cuts: list[tuple[int, Cut]] = [(dim, cut) for dim, cut in enumerate(spec.cuts) if cut]
    pages: dict[str, dict[tuple[int, ...], list[int]]] = {}
    for rank, at in zip(grid.global_ranks, grid.coordinates, strict=True):
        title = "".join(f"dim {dim} = {_indices(cut.part(at))}\n" for dim, cut in cuts[2:])
        cell = (cuts[0][1].slot(at), cuts[1][1].slot(at) if cuts[1:] else 0)
        pages.setdefault(title, {}).setdefault(cell, []).append(rank)
    down = [f"dim {cuts[0][0]} = {_indices(part)}" for part in cuts[0][1].parts]
    across = [f"dim {cuts[1][0]} = {_indices(part)}" for part in cuts[1][1].parts] if cuts[1:] else [""]
    return "\n".join([describe(tensor), *(title + _boxes(down, across, cells) for title, cells in pages.items())])


def _indices(part: Runs) -> str:
    shown = [f"{start}:{stop}" for start, stop in part[:_SHOWN_RUNS]]
    return ", ".join(shown + ["..."] * (len(part) > _SHOWN_RUNS)) or "none"


def _boxes(down: list[str], across: list[str], cells: dict[tuple[int, ...], list[int]]) -> str:
    names = {cell: name_ranks(ranks) for cell, ranks in cells.items()}
    margin, width = max(map(len, down)) + 1, max(map(len, [*across, *names.values()])) + 2
    rule = " " * margin + "+" + f"{'-' * width}+" * len(across)
    lines = [" " * margin + "".join(f" {label:^{width}}" for label in across).rstrip(), rule][not across[0] :]
    for row, label in enumerate(down):
        boxes = "".join(f"{names.get((row, column), ''):^{width}}|" for column in range(len(across)))
        lines += [f"{label:<{margin}}|{boxes}", rule]
    return "\n".join(lines)
