"""A notice board in the job's key-value store, which still works when collectives do not.

Readers block until there is a notice, so a healthy job sends nothing.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta

import torch.distributed as dist

from shardtensor._job.watch.processes import Process
from shardtensor._job.watch.statements import Statement
from shardtensor._torch import groups

_boards = itertools.count()
_LONGEST_WAIT = timedelta(days=20)  # fits the milliseconds of poll()


class Board:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Holding the store keeps its server up until the other ranks have signed off.
        self._store = innermost = groups.default_store()
        while isinstance(innermost, dist.PrefixStore):
            innermost = innermost.underlying_store
        by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        #: The rank that takes the store with it when it ends, if any.
        self.host = 0 if isinstance(innermost, dist.TCPStore) and not by_agent else None
        prefix = f"shardtensor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_boards)}"
        # A connection serves one call at a time, and the reader's is blocked nearly always.
        self._reader, self._writer = (dist.PrefixStore(prefix, self._store.clone()) for _ in range(2))
        self._writer.set(f"process/{self.rank}", json.dumps(Process.current()))
        keys = [f"process/{rank}" for rank in range(self.size)]
        self.processes = [Process(*json.loads(data)) for data in self._writer.multi_get(keys)]

    def post(self, kind: str) -> None:
        self._writer.set(f"notice/{self._writer.add('notices', 1)}", f"{kind} {self.rank}")

    def notices(self) -> Iterator[tuple[str, int]]:
        """Yield each notice's kind and sender as it comes. It raises if the store is lost."""
        for number in itertools.count(1):
            while not self._has_come(key := f"notice/{number}"):
                pass
            kind, sender = self._reader.get(key).decode().split()
            yield kind, int(sender)

    def _has_come(self, key: str) -> bool:
        start = time.monotonic()
        try:
            self._reader.wait([key], _LONGEST_WAIT)
        except RuntimeError:
            if time.monotonic() - start < _LONGEST_WAIT.total_seconds() / 2:
                raise
            return False
        return True

    def publish(self, statement: Statement) -> None:
        self._writer.set(f"statement/{self.rank}", statement.encode())

    def statements(self, ranks: Iterable[int]) -> dict[int, Statement]:
        """The statements of those of these ranks that have made one."""
        keys = {rank: f"statement/{rank}" for rank in ranks}
        return {rank: Statement.decode(self._writer.get(k)) for rank, k in keys.items() if self._writer.check([k])}

    def is_first_to(self, action: str) -> bool:
        return self._writer.add(action, 1) == 1

    def verdict(self) -> str | None:
        return self._writer.get("verdict").decode() if self._writer.check(["verdict"]) else None

    def propose(self, verdict: str) -> str:
        """Propose a verdict, and return the one that holds: the first that any rank proposed."""
        return self._writer.compare_set("verdict", "", verdict).decode()

    def sign_off(self) -> None:
        self._writer.add("signed off", 1)

    def wait_for_sign_offs(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._writer.add("signed off", 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.01)
