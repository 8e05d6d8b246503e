"""The options that decide what a fold gives."""

from __future__ import annotations

from dataclasses import dataclass

#: Biohub's own defaults. Those in the released configuration are far weaker.
LOOPS, STEPS, ALIGNMENT_ROWS = 20, 200, 1024
DEMO_LOOPS, DEMO_STEPS = 1, 8


@dataclass(frozen=True)
class Settings:
    weights: str | None = None  # None for the demo model
    dtype: str = "fp32"
    #: The trunk runs once for each seed, and ``samples`` structures are drawn from each run.
    seeds: tuple[int, ...] = ()
    samples: int = 1
    loops: int = DEMO_LOOPS
    steps: int = DEMO_STEPS
    alignment_rows: int = ALIGNMENT_ROWS
