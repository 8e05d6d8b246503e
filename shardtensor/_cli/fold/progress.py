"""One progress bar for a whole fold, driven by forward hooks so that the model stays as it is."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from shardtensor._cli.fold.settings import Settings


class _Step(NamedTuple):
    stage: str
    module: Any
    calls: int
    #: The multiplications in one call, which stand for its time.
    work: int


@contextmanager
def show_progress(model: Any, settings: Settings, tokens: int, atoms: int) -> Iterator[None]:
    """A bar on standard error, with the stage and the time left."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed rank would leak
    steps = list(_steps(model, settings, tokens, atoms))
    bar = tqdm(
        total=sum(step.calls * step.work for step in steps),
        bar_format="{percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left{postfix}",
        mininterval=0.1 if sys.stderr.isatty() else 30,  # a job's log keeps every redraw
        maxinterval=60,
        miniters=1,
        smoothing=0,
    )

    def advance(step: _Step, *_: object) -> None:
        bar.set_postfix_str(step.stage, refresh=False)
        bar.update(step.work)

    with bar, ExitStack() as stack:
        for step in steps:
            stack.enter_context(step.module.register_forward_hook(partial(advance, step)))
        yield


def _steps(model: Any, settings: Settings, tokens: int, atoms: int) -> Iterator[_Step]:
    def weights(*modules: Any) -> int:
        return sum(parameter.numel() for module in modules for parameter in module.parameters())

    runs = len(settings.seeds)
    passes, samples = runs * (settings.loops + 1), runs * settings.samples
    yield _Step("language model", model.esmc, runs, tokens * weights(model.esmc))
    stacks = [
        *(("trunk", stack, passes) for stack in (model.lm_encoder, model.msa_encoder, model.folding_trunk)),
        ("trunk", model.parcae.output_stack, runs),
        ("confidence", model.confidence_head.folding_trunk, samples),
    ]
    triangles = 2 * tokens**3 * model.config.pairwise_hidden_size
    for stage, stack, calls in stacks:
        for layer in stack.layers if stack is not None else ():
            yield _Step(stage, layer, calls, tokens**2 * weights(layer) + triangles)

    head, sizes = model.structure_head, model.config.structure_head.diffusion_module
    token_attention = 2 * tokens**2 * sizes.hidden_size * sizes.num_hidden_layers
    atom_attention = 4 * atoms**2 * sizes.atom_encoder.hidden_size * sizes.atom_encoder.num_hidden_layers
    layers = tokens * weights(head.token_transformer) + atoms * weights(head.atom_encoder, head.atom_decoder)
    calls = samples * _denoising_steps(model, settings.steps)
    yield _Step("diffusion", head, calls, token_attention + atom_attention + layers)


def _denoising_steps(model: Any, steps: int) -> int:
    """The sampler drops the noise levels above its cap, and starts from the cap instead."""
    levels = model.inference_noise_schedule(steps)
    cap = model.config.structure_head.inference_sigma_cap
    return len(levels) - 1 if cap is None else int((levels <= cap).sum())
