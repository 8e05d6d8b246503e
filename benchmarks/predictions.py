"""The longest fold by the released ESMFold2 that `shardtensor fold --dry-run` predicts for GPUs of 80 GB."""

from __future__ import annotations

import functools
import math
import tempfile
from pathlib import Path

import torch
from transformers import EsmFold2Config

import shardtensor as st
from shardtensor._cli.fold import memory, settings
from shardtensor._cli.fold.model import weightless_model
from shardtensor._cli.fold.placement import Placement
from shardtensor._cli.forecast import USABLE
from tests.fold.samples import LONG, features_of, read

LIMIT, STEP = USABLE * 80e9, 100
DEFAULTS = settings.Settings(dtype="bf16", loops=settings.LOOPS, steps=settings.STEPS)


@functools.cache
def predict(length: int, ranks: int, offload_lm: bool = False) -> st.Plan:
    """For one protein chain with a full alignment. The configuration's defaults are the released sizes."""
    chain = (LONG * length)[:length]
    rows = (f">{row}\n{chain[row:]}{chain[:row]}\n" for row in range(settings.ALIGNMENT_ROWS))
    with tempfile.TemporaryDirectory() as folder:
        EsmFold2Config().save_pretrained(folder)
        _, features = features_of(read(Path(folder), "chain.a3m", "".join(rows)))
        model = weightless_model(folder, torch.bfloat16)
    return memory.predict(model, features, DEFAULTS, Placement(offload_lm), ranks)


def longest(ranks: int, offload_lm: bool) -> int:
    """The peak grows nearly with the square of the length, so one plan gives a close guess."""
    first = predict(int(4_000 * ranks**0.5), ranks, offload_lm)
    length = int(first.length * math.sqrt((LIMIT - first.weights) / (first.peak - first.weights))) // STEP * STEP
    while predict(length, ranks, offload_lm).peak > LIMIT:
        length -= STEP
    return length


def main() -> None:
    print("| GPUs | Tokens | With `--offload-lm` |\n|--:|--:|--:|")
    for ranks in (1, 2, 4, 8):
        print(f"| {ranks} | {longest(ranks, False):,} | {longest(ranks, True):,} |", flush=True)


if __name__ == "__main__":
    main()
