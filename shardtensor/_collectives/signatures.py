"""Debug mode: what must agree between ranks before a collective runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardtensor._base.errors import ShardingError
from shardtensor._base.sites import Site

SAME_OPS = "Every rank must run the same operations on sharded tensors, in the same order."


class Signature(NamedTuple):
    site: Site
    #: Bytes from and to each rank of the group. Empty if the ranks swap Python objects.
    received: tuple[int, ...]
    sent: tuple[int, ...]


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words: ``rank 3``, or ``ranks 0-2, 5``."""
    listed = sorted(ranks)
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(listed), lambda at: at[1] - at[0]))
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(listed) > 1)} {spans}"


def who_is_where(places: Mapping[int, object]) -> str:
    """An indented line for each place and its ranks. The place with the fewest ranks comes first."""
    ranks: dict[str, list[int]] = {}
    for rank, place in sorted(places.items()):
        ranks.setdefault(str(place), []).append(rank)
    return "".join(f"  {name_ranks(ranks[place])}: {place}\n" for place in sorted(ranks, key=lambda p: len(ranks[p])))


def require_matching(signatures: Mapping[int, Signature]) -> None:
    """Raise unless the ranks agree. ``signatures`` has each global rank's, in the order of the group."""
    sites = {rank: signature.site for rank, signature in signatures.items()}
    if len({(site.signature, len(signatures[rank].sent)) for rank, site in sites.items()}) > 1:
        raise ShardingError(f"The ranks have taken different branches\n{who_is_where(sites)}{SAME_OPS}")
    for i, (sender, ours) in enumerate(signatures.items()):
        for size, (receiver, theirs) in zip(ours.sent, signatures.items(), strict=False):
            if size != theirs.received[i]:
                raise ShardingError(
                    f"Rank {sender} would send {size} bytes to rank {receiver}, which expects {theirs.received[i]}\n"
                    f"{who_is_where(sites)}Shapes, dtypes and the other arguments must be equal on every rank."
                )
