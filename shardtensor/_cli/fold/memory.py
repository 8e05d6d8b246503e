"""Predicting a fold's memory from the model's configuration, with no weights and no GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardtensor._cli.fold.jobs import Job
from shardtensor._cli.fold.model import DTYPES, weightless_model, without_chunks
from shardtensor._cli.fold.placement import Placement
from shardtensor._cli.fold.run import fold_once, input_dims, model_inputs
from shardtensor._cli.fold.settings import Settings
from shardtensor._cli.forecast import USABLE, Forecast, forecast
from shardtensor._job.startup import _mesh_shape
from shardtensor._tools.plan import Plan, plan

#: A fold holds fewer than this many tensors of the size of the pair's and the alignment's representations.
_MOST_TENSORS = 24


def predict(model: Any, features: Mapping[str, Tensor], settings: Settings, placement: Placement, ranks: int) -> Plan:
    inputs, dims = model_inputs(model, features, torch.device("cpu")), input_dims(len(_mesh_shape(ranks)))
    # From the second on, every pass of the trunk and every step needs the same memory.
    step = partial(fold_once, settings=replace(settings, loops=min(settings.loops, 1), steps=min(settings.steps, 2)))
    found = plan(
        without_chunks(model), lambda _: inputs, dims, length=len(inputs["asym_id"][0]), ranks=ranks, step=step
    )
    spared = placement.bytes_spared(model, ranks)
    return replace(found, peak=found.peak - spared, weights=found.weights - spared)


def forecast_job(job: Job, placement: Placement, ranks: int, memory: float | None, searches_down: bool) -> Forecast:
    model = weightless_model(job.settings.weights, DTYPES[job.settings.dtype])
    return forecast(partial(predict, model, job.load()[1], job.settings, placement), ranks, memory, searches_down)


def surely_fits(job: Job, ranks: int, memory: float) -> bool:
    """By a generous bound, which spares small jobs the time of a plan."""
    dtype = DTYPES[job.settings.dtype]
    model = weightless_model(job.settings.weights, dtype)
    config = model.config
    each_token = job.tokens * config.pairwise_hidden_size + job.settings.alignment_rows * config.msa_encoder.hidden_size
    activations = _MOST_TENSORS * job.tokens * each_token * dtype.itemsize / ranks
    return bool(sum(weight.nbytes for weight in model.parameters()) + activations <= USABLE * memory)
