"""Progress bars, driven by forward hooks so that the model stays as it is."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def show_progress(model: Any) -> Iterator[None]:
    """One bar on standard error for each stage of ``model.fold``."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed rank would leak
    passes = max(1, model.config.num_loops + 1)
    stages = {
        "Language model": ([model.esmc], 1),
        "Trunk": (list(model.folding_trunk.layers), passes),
        "Diffusion": ([model.structure_head], _denoising_steps(model)),
        "Confidence": ([model.confidence_head], 1),
    }
    bars: dict[str, Any] = {}

    def begin(stage: str, total: int, *_: object) -> None:
        if stage not in bars:
            bars[stage] = tqdm(
                desc=f"{stage:<14}",
                total=total,
                bar_format="{desc} {percentage:3.0f}% |{bar:24}| {n}/{total} [{elapsed}<{remaining}]",
                mininterval=0.1 if sys.stderr.isatty() else 30,  # a job's log keeps every redraw
                maxinterval=60,
            )
            stack.callback(bars[stage].close)

    def advance(stage: str, *_: object) -> None:
        bars[stage].update()
        if bars[stage].n == bars[stage].total:
            bars[stage].close()

    with ExitStack() as stack:
        for stage, (modules, calls) in stages.items():
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(partial(begin, stage, len(modules) * calls)))
                stack.enter_context(module.register_forward_hook(partial(advance, stage)))
        yield


def _denoising_steps(model: Any) -> int:
    """The sampler drops the noise levels above its cap, and starts from the cap instead."""
    levels = model.inference_noise_schedule()
    cap = model.config.structure_head.inference_sigma_cap
    return len(levels) - 1 if cap is None else int((levels <= cap).sum())
