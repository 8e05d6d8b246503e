"""Memory of a whole fold, and speed of the trunk, for the demo ESMFold2 beside plain PyTorch."""

from __future__ import annotations

import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import shardtensor as st
from shardtensor._cli.fold.model import demo_model
from shardtensor._tools.meter import meter
from shardtensor.testing import RankPool
from tests.models.test_esmfold2 import DIMS, features, fold

MEMORY_LENGTH, SPEED_LENGTH = 191, 383


def plain_peak(_: DeviceMesh) -> int:
    model, sample = demo_model(), features(MEMORY_LENGTH)
    with meter() as reading:
        fold(model, sample)
    return reading.peak


def sharded_peak(mesh: DeviceMesh) -> int:
    model, sample = demo_model(), st.scatter_sample(features(MEMORY_LENGTH), 0, mesh, DIMS)
    with meter() as reading, st.domain_parallel(mesh):
        fold(model, sample)
    return reading.peak


@torch.no_grad()
def speed_up(mesh: DeviceMesh) -> float:
    """One thread per rank against one plain thread, in turns. The first turn warms up."""
    trunk, pair = demo_model().folding_trunk, torch.randn(1, SPEED_LENGTH, SPEED_LENGTH, 64)
    tiles, ratios = st.scatter_sample({"pair": pair}, 0, mesh, {"pair": (1, 2)})["pair"], []
    for _ in range(4):
        start = time.perf_counter()
        if dist.get_rank() == 0:
            trunk(pair).sum().item()
        dist.barrier(mesh.get_group())
        middle = time.perf_counter()
        with st.domain_parallel(mesh):
            trunk(tiles).sum().item()
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return statistics.median(ratios[1:])


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with RankPool(9, timeout=600) as pool:
        (plain,) = pool.run(plain_peak, (1,))
        print(f"plain: peak {plain / 2**20:.1f} MiB")
        for shape in ((2, 2), (3, 3)):
            peaks = pool.run(sharded_peak, shape)
            print(f"{shape}: peak {max(peaks) / 2**20:.1f} MiB, share {max(peaks) * len(peaks) / plain:.2f}")
        print(f"speed-up of the trunk on 2 ranks: {pool.run(speed_up, (2,))[0]:.2f}")


if __name__ == "__main__":
    main()
