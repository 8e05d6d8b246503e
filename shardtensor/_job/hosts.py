"""Which ranks share a sample. Their traffic is the heaviest, so they should share a node too."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence


def group_by_node(nodes: Sequence[str], size: int) -> list[list[int]]:
    """Group the ranks into domain meshes of ``size``, given each rank's node."""

    def split(ranks: Sequence[int]) -> list[list[int]]:
        return sorted(sorted(ranks[start : start + size]) for start in range(0, len(ranks), size))

    def spans(domains: list[list[int]]) -> int:
        return sum(len({nodes[rank] for rank in domain}) for domain in domains)

    hosted: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        hosted.setdefault(node, []).append(rank)
    whole = [rank for ranks in hosted.values() for rank in ranks[: len(ranks) // size * size]]
    left_over = [rank for ranks in hosted.values() for rank in ranks[len(ranks) // size * size :]]
    consecutive, packed = split(range(len(nodes))), split(whole + left_over)
    # A process group numbers its ranks in ascending order, and FSDP takes that for the order of the data axis.
    ascends = all(a < b for first, second in itertools.pairwise(packed) for a, b in zip(first, second, strict=True))
    domains = packed if ascends and spans(packed) < spans(consecutive) else consecutive
    if spans(domains) > len(domains) and size <= max(map(len, hosted.values())):
        counts = sorted({len(ranks) for ranks in hosted.values()})
        warnings.warn(
            f"Some domains of {size} ranks span nodes, which is slower. Nodes have {' or '.join(map(str, counts))} "
            "ranks: choose a domain size that divides that.",
            stacklevel=4,
        )
    return domains
