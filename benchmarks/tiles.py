"""Peak memory of folding models at their released widths, and the longest fold that this predicts for 80 GB GPUs."""

from __future__ import annotations

import functools
import math
import os

import torch

from shardtensor.testing import RankPool
from tests.models.released import WORKLOADS, Workload, esmfold2_fold

#: An 80 GB GPU, less a tenth for the allocator and the driver, and less ESMFold2's 13 GB of bfloat16 weights.
FREE_BYTES = 0.9 * 80e9 - 13e9


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    half = Workload(functools.partial(esmfold2_fold, dtype=torch.bfloat16), 193, 256)
    print("| | Plain PyTorch | 2 x 2 ranks |\n|---|--:|--:|")
    with RankPool(4, timeout=900) as pool:
        for name, workload in (WORKLOADS | {"Whole ESMFold2 fold in bfloat16": half}).items():
            (plain,) = pool.run(functools.partial(workload.tiles, is_plain=True), (1,))
            tiles = max(pool.run(workload.tiles, (2, 2)))
            print(f"| {name} | {plain:.1f} | {tiles:.1f} |", flush=True)
    for gpus in (1, 2, 4, 8):
        print(f"{gpus} GPUs: {math.sqrt(gpus * FREE_BYTES / (tiles * half.width * 4)) // 100 * 100:,.0f} tokens")


if __name__ == "__main__":
    main()
