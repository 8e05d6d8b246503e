"""A verdict: the cause of a stuck job, worked out from the ranks' statements and from which ranks gave none."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from shardtensor._base.sites import Site
from shardtensor._collectives.signatures import SAME_OPS, name_ranks, who_is_where
from shardtensor._job.watch.statements import FINISHED, RAISED, Statement, Wait

DEAD, STOPPED, SILENT = "died", "been stopped by a signal", "not answered"

_REMEDIES = {
    DEAD: "Look at the exit status: signal 9 usually means that the machine ran out of memory. "
    "After signal 6, set SHARDTENSOR_DEBUG=1 to see whether the ranks ran different collectives.",
    STOPPED: "Something sent SIGSTOP: a debugger, a scheduler or Ctrl-Z.",
    SILENT: "The process has died or is frozen, or its node is cut off. Look at that node's log.",
}


def judge(statements: Mapping[int, Statement], absent: Mapping[int, str]) -> str:
    """The verdict as text: the cause on the first line, then where the ranks wait, then the remedy."""
    waits = {rank: statement.wait for rank, statement in statements.items() if statement.wait}
    waiting = who_is_where({rank: f"waiting in {wait.site}" for rank, wait in waits.items()})

    if raised := [rank for rank, statement in statements.items() if statement.state == RAISED]:
        first = min(raised, key=lambda rank: statements[rank].time)
        return f"Rank {first} {statements[first].detail}\n{waiting}".rstrip()

    awaited = {rank for wait in waits.values() for rank in wait.members} or set(absent)
    for fate, remedy in _REMEDIES.items():
        if ranks := [rank for rank in absent if absent[rank] == fate and rank in awaited]:
            return f"{name_ranks(ranks).capitalize()} {'have' if len(ranks) > 1 else 'has'} {fate}\n{waiting}{remedy}"

    for wait in {wait.group: wait for wait in waits.values()}.values():
        if sites := _parting(wait, statements):
            return f"The ranks have taken different branches\n{who_is_where(sites)}{SAME_OPS}"

    late = {
        rank
        for wait in waits.values()
        for rank in wait.members
        if rank in statements and max(statements[rank].history.get(wait.group, [0])) < wait.number
    }
    if finished := [rank for rank in late if statements[rank].state == FINISHED]:
        return f"{name_ranks(finished).capitalize()} finished without joining a collective\n{waiting}{SAME_OPS}"
    if stalled := sorted(late - set(waits)):
        others = who_is_where({rank: f"also stalled at {statements[rank].detail}" for rank in stalled[1:]})
        return (
            f"Rank {stalled[0]} has stalled at {statements[stalled[0]].detail}\n{others}{waiting}"
            "If it is only slow, give init_meshes a longer timeout."
        )
    if late:
        return f"The ranks have taken different branches, and wait for each other\n{waiting}{SAME_OPS}"
    return (
        f"A collective has not finished, though no rank is known to be missing from it\n{waiting}"
        "Test the network with `shardtensor doctor`, or set SHARDTENSOR_DEBUG=1 to compare the ranks' sizes."
    )


def _parting(wait: Wait, statements: Mapping[int, Statement]) -> dict[int, Site] | None:
    """Where the group's ranks went different ways, unless they were back in step by the collective in question."""
    histories = {rank: statements[rank].history.get(wait.group, {}) for rank in wait.members if rank in statements}
    common = (n for n in range(wait.number, 0, -1) if all(n in history for history in histories.values()))
    rows = ({rank: history[n] for rank, history in histories.items()} for n in common)
    differing = list(itertools.takewhile(lambda row: len({site.signature for site in row.values()}) > 1, rows))
    return differing[-1] if differing else None
