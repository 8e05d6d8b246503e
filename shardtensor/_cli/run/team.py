"""The ranks of a run. The leader runs the command, and the followers wait until it has a model and an input for them.

They wait on the job's key-value store, not in a collective, so the leader may search for alignments for days.
"""

from __future__ import annotations

import gc
import os
import re
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardtensor._base.errors import RankError, ShardingError
from shardtensor._cli.run import shipping
from shardtensor._cli.run.integrations.interface import Call
from shardtensor._cli.run.messages import refuse
from shardtensor._cli.run.results import collect_on_host
from shardtensor._cli.run.torch_settings import TorchSettings
from shardtensor._domain.block import domain_parallel
from shardtensor._domain.scatter import scatter_sample
from shardtensor._job.startup import Meshes
from shardtensor._job.watch import watchdog
from shardtensor._layout.grid import Grid
from shardtensor._torch import groups

_LONGEST_WAIT = timedelta(days=20)
#: Seconds for which a rank that has failed waits to hear whether all the others have failed with it.
_PATIENCE = 10.0
_CALL, _SKIP = "call", "skip"


class Team:
    def __init__(self, meshes: Meshes, serial_rng: bool) -> None:
        self._mesh, self._device, self._serial_rng = meshes.domain, meshes.device, serial_rng
        self._grid = Grid.of(self._mesh)
        # A connection serves one call at a time, and NCCL's monitor uses the default one.
        self._store = dist.PrefixStore("run", groups.default_store().clone())
        self.is_leader = self._grid.rank == 0
        #: How many calls have begun.
        self.calls = 0
        self._announce, watchdog.announce = watchdog.announce, self._announce_unless_told

    def lead(self, call: Call) -> Any:
        """Run the call on all ranks, and return its results on the host. An error that all ranks have is raised."""
        if (device := next(call.model.parameters()).device) != self._device:
            refuse(
                f"The command has put its model on {device}, but the first rank computes on {self._device}. "
                "Leave out its choice of device, and choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        self._store.set(f"order/{self.calls}", _CALL)
        return self._work(call)

    def dismiss(self, status: int) -> int:
        self._store.set(f"order/{self.calls}", str(status))
        dist.barrier()  # The store may live in this process.
        return status

    def follow(self) -> int:
        """Take part in each call, and return the command's exit status."""
        while (order := self._next_order()) == _CALL:
            with suppress(Exception):  # The leader has it too, and hands it to the command.
                self._work(None)
            gc.collect()
        dist.barrier()
        return int(order)

    def _next_order(self) -> str:
        try:
            self._store.wait([key := f"order/{self.calls}"], _LONGEST_WAIT)
            return self._store.get(key).decode()
        except RuntimeError as error:
            self._stop(error, "Rank 0, which runs the command, has ended or cannot be reached. Look at its log.")

    def _work(self, call: Call | None) -> Any:
        self.calls += 1
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._compute(call)
        except RankError as error:
            self._stop(error, None)  # The watchdog has named the cause.
        except Exception as error:
            outcome = self._settle(error)
            if outcome != _SKIP:
                self._stop(error, self._describe(error) if outcome == str(self._grid.rank) else None)
            self._grid.ledger.forget()
            raise

    def _compute(self, call: Call | None) -> Any:
        work = call and (replace(call, batch=None), TorchSettings.current(self._device))
        shared, settings = shipping.broadcast(work, self._device)
        batch = scatter_sample(call and call.batch, 0, self._mesh, shared.dims)
        with settings.applied(), domain_parallel(self._mesh, serial_rng=self._serial_rng):
            results = shared.step(shared.model, batch)
        del batch
        return collect_on_host(results, self.is_leader)

    def _settle(self, error: Exception) -> str:
        """``_SKIP`` if every rank has failed after the same collectives, or else the rank that reports its error."""
        begun = [groups.collectives_begun(group) for group in (dist.group.WORLD, self._grid.group)]
        keys = [f"failure/{self.calls}/{rank}" for rank in range(self._grid.size)]
        self._store.set(keys[self._grid.rank], str([*begun, self._grid.ledger.collectives]))
        deadline = time.monotonic() + _PATIENCE
        while not (have_all_failed := self._store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.05)
        are_in_step = have_all_failed and len(set(self._store.multi_get(keys))) == 1
        # The library's own error is not the input's fault, and the command must not pass over it.
        proposal = _SKIP if are_in_step and not isinstance(error, ShardingError) else str(self._grid.rank)
        return self._store.compare_set(f"outcome/{self.calls}", "", proposal).decode()

    def _describe(self, error: Exception) -> str:
        trace = "".join(traceback.format_exception(error)).rstrip()
        remedy = "\nUse more ranks, or fewer samples at a time." * isinstance(error, torch.OutOfMemoryError)
        return f"Rank {self._grid.rank} has failed, so all ranks stop.\n{trace}{remedy}"

    def _stop(self, error: Exception, message: str | None) -> NoReturn:
        """End at once. Unwinding through the command could wait for collectives that will never finish."""
        sys.stdout.flush()
        if message:
            self._announce(message)
        else:
            time.sleep(2)  # A launcher that sees this rank end would end the one that is reporting.
        watchdog.stop(error)
        os._exit(1)

    def _announce_unless_told(self, verdict: str) -> None:
        if not re.match(r"Rank \d+ raised", verdict):  # That rank has printed its error.
            self._announce(verdict)
