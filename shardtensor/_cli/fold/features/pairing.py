"""Lay the alignments of a complex's chains side by side, by Biohub's rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

MAX_PAIRED_ROWS = 8_192
MAX_ROWS = 16_384
NO_ROW = -1


def pair_rows(keys: Sequence[Sequence[str | None]]) -> np.ndarray:
    """For each row of the complex and each chain, the row of that chain's alignment, or ``NO_ROW``.

    ``keys`` holds each chain's keys. The queries come first. Then come the rows that share a key, those of most
    chains first. Each chain's other rows fill its free places from the top.
    """
    groups: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for chain, chain_keys in enumerate(keys):
        for row, key in enumerate(chain_keys):
            if row and key is not None:
                groups[key][chain].append(row)
    shared = {key: group for key, group in groups.items() if sum(map(len, group.values())) > 1}

    table = np.full((MAX_ROWS, len(keys)), NO_ROW, dtype=np.int32)
    table[0], depth = 0, 1
    for group in sorted(shared.values(), key=len, reverse=True):
        count = min(max(map(len, group.values())), MAX_PAIRED_ROWS - depth)
        if not count:
            break
        for chain, rows in group.items():
            table[depth : depth + count, chain] = np.resize(rows, count)  # A chain with fewer repeats its rows.
        depth += count
    for chain, chain_keys in enumerate(keys):
        others = [row for row, key in enumerate(chain_keys) if row and key not in shared]
        free = np.flatnonzero(table[:, chain] == NO_ROW)[: len(others)]
        table[free, chain] = others[: len(free)]
    return table[(table != NO_ROW).any(axis=1)]
