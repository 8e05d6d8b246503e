"""A statement: a rank's report of where it is, when it leaves the job or when the job is stuck."""

from __future__ import annotations

import bisect
import json
import time
import traceback
from typing import NamedTuple

from shardtensor._base.sites import Site, is_users, main_thread_frame
from shardtensor._collectives import transport
from shardtensor._torch import groups

RUNNING, FINISHED, RAISED = "running", "finished", "raised"

_HISTORY = 64


class Wait(NamedTuple):
    group: str
    number: int
    members: list[int]
    site: Site


class Statement(NamedTuple):
    state: str
    #: For a rank that raised, the error and its line; else the line that it is running.
    detail: str
    time: float
    #: The oldest collective that it has not got out of.
    wait: Wait | None
    #: Its latest collectives, by group and number.
    history: dict[str, dict[int, Site]]

    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    def decode(data: bytes) -> Statement:
        state, detail, moment, wait, history = json.loads(data)
        history = {group: {int(n): Site(*site) for n, site in sites.items()} for group, sites in history.items()}
        return Statement(state, detail, moment, wait and Wait(wait[0], wait[1], wait[2], Site(*wait[3])), history)


def describe_error(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno} in {frames[-1].name}" if frames else ""
    if isinstance(error, KeyboardInterrupt):
        return f"was interrupted{place}"
    message = str(error).partition("\n")[0][:500]
    return f"raised {type(error).__name__}{place}{': ' * bool(message)}{message}"


def make_statement(state: str, since_ns: int, detail: str | None = None, has_failed: bool = False) -> Statement:
    """This rank's statement. ``has_failed`` says that its latest collective raised, and so is no longer pending."""
    frame = main_thread_frame()
    here = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    flights = [flight for flight in groups.flights(frames=True) if flight.started_ns >= since_ns]
    ours = list(transport.history.copy())

    def site_of(flight: groups.Flight) -> Site:
        position = bisect.bisect(ours, flight.started_ns, key=lambda record: record[0])
        if position and any(file == transport.__file__ for file, _, _ in flight.stack):
            return ours[position - 1][1]
        return Site(flight.name, *next((at for at in flight.stack if is_users(at[0])), here), is_explicit=True)

    history: dict[str, dict[int, Site]] = {}
    for flight in reversed(flights):
        if len(sites := history.setdefault(flight.group, {})) < _HISTORY:
            sites[flight.number] = site_of(flight)
    stuck = flights[-1:] if has_failed else []
    waits = (
        Wait(flight.group, flight.number, groups.members(flight), site_of(flight))
        for flight in [flight for flight in flights if flight.is_pending] + stuck
    )
    wait = next(waits, None) if state == RUNNING else None
    return Statement(state, detail or "{}:{} in {}".format(*here), time.time(), wait, history)
