"""A test and a timing of each collective, on the default process group."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_REPEATS = 5


class Trial(NamedTuple):
    run: Callable[[], object]
    #: Where ``run`` leaves its result, and what that must be after the first call.
    result: Tensor
    expected: Tensor
    #: The bytes that must cross one rank's links, by which collectives can be compared (the "bus bandwidth").
    traffic: float


def _pattern(rank: int, count: int, device: torch.device) -> Tensor:
    """Test data of small whole numbers, so that sums are exact in any order."""
    return (torch.arange(count, device=device) * (rank + 1) % 251).float()


def _all_to_all(rank: int, size: int, each: int, device: torch.device) -> Trial:
    """An uneven all-to-all with an empty piece, like those of the library."""
    sent = [0 if peer == rank else each + peer for peer in range(size)]
    received = [0 if peer == rank else each + rank for peer in range(size)]
    ours = torch.cat([_pattern(rank * size + peer, count, device) for peer, count in enumerate(sent)])
    expected = torch.cat([_pattern(peer * size + rank, count, device) for peer, count in enumerate(received)])
    result = torch.empty_like(expected)
    return Trial(lambda: dist.all_to_all_single(result, ours, received, sent), result, expected, ours.nbytes)


def _total(size: int, count: int, device: torch.device) -> Tensor:
    return sum((_pattern(peer, count, device) for peer in range(1, size)), _pattern(0, count, device))


def _all_reduce(rank: int, size: int, each: int, device: torch.device) -> Trial:
    ours = _pattern(rank, each * size, device)
    return Trial(lambda: dist.all_reduce(ours), ours, _total(size, each * size, device), 8 * each * (size - 1))


def _all_gather(rank: int, size: int, each: int, device: torch.device) -> Trial:
    expected = torch.stack([_pattern(peer, each, device) for peer in range(size)])
    result = torch.empty_like(expected)
    return Trial(lambda: dist.all_gather(list(result), expected[rank]), result, expected, 4 * each * (size - 1))


def _reduce_scatter(rank: int, size: int, each: int, device: torch.device) -> Trial:
    pieces = list(_pattern(rank, each * size, device).view(size, each))
    expected = _total(size, each * size, device).view(size, each)[rank]
    result = torch.empty_like(expected)
    return Trial(lambda: dist.reduce_scatter(result, pieces), result, expected, 4 * each * (size - 1))


def _broadcast(rank: int, size: int, each: int, device: torch.device) -> Trial:
    ours = _pattern(rank, each * size, device)
    return Trial(lambda: dist.broadcast(ours, 0), ours, _pattern(0, each * size, device), ours.nbytes * (size > 1))


TRIALS = {
    "all_to_all": _all_to_all,
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
}


def try_collective(name: str, nbytes: int, device: torch.device) -> tuple[int, float]:
    """How many values arrived wrong on this rank, and the median bytes per second."""
    size = dist.get_world_size()
    trial = TRIALS[name](dist.get_rank(), size, max(1, nbytes // 4 // size), device)
    trial.run()
    wrong, seconds = int((trial.result != trial.expected).sum()), []
    for _ in range(_REPEATS):
        dist.barrier()
        start = time.perf_counter()
        trial.run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return wrong, trial.traffic / statistics.median(seconds)
