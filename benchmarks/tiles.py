"""Peak memory of folding models at their released widths, in plain PyTorch and on 2 x 2 ranks."""

from __future__ import annotations

import functools
import os

from shardtensor.testing import RankPool
from tests.models.released import WORKLOADS


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    print("| | Plain PyTorch | 2 x 2 ranks |\n|---|--:|--:|")
    with RankPool(4, timeout=900) as pool:
        for name, workload in WORKLOADS.items():
            (plain,) = pool.run(functools.partial(workload.tiles, is_plain=True), (1,))
            tiles = max(pool.run(workload.tiles, (2, 2)))
            print(f"| {name} | {plain:.1f} | {tiles:.1f} |", flush=True)


if __name__ == "__main__":
    main()
