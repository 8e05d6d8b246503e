"""``run --dry-run``: the command featurises its input on the CPU, and its model is planned in place of being run."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardtensor._base.trees import named_tensors
from shardtensor._cli.forecast import Forecast, forecast
from shardtensor._cli.run import wrapped
from shardtensor._cli.run.integrations.interface import Call, Hook, Integration, Runner
from shardtensor._cli.run.messages import refuse, tell
from shardtensor._layout.grid import LARGE
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.plan import plan
from shardtensor._tools.recipes import UnknownValue

#: Further passes of the trunk and further diffusion steps need no more memory.
_PASSES, _STEPS = 2, 3
#: Of the ops that CUDA's autocast runs in float32 and the CPU's does not, those that see pair tensors.
_WIDENED = {F.layer_norm, torch.layer_norm, F.softmax, torch.softmax, Tensor.softmax}


def tokens_in(call: Call) -> int:
    """The shortest of the sharded dims."""
    tensors, dims = named_tensors(call.batch), call.dims(call.batch) if callable(call.dims) else call.dims
    return min((tensors[name].shape[dim] for name in tensors.keys() & dims.keys() for dim in dims[name]), default=1)


def forecast_call(
    call: Call, package: str, autocast: torch.dtype | None, ranks: int, memory: float | None, searches_down: bool
) -> Forecast:
    def step(model: Any, batch: Any) -> Any:
        _PACKAGES[package].shorten(model)
        with _autocast_as_on_cuda(autocast):
            return call.step(model, batch)

    predict = partial(plan, call.model, lambda _: call.batch, call.dims, length=tokens_in(call), step=step)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        return forecast(lambda count: predict(ranks=count), ranks, memory, searches_down)


@contextmanager
def _autocast_as_on_cuda(dtype: torch.dtype | None) -> Iterator[None]:
    """A plan's tensors claim to be on the CPU, and these models turn autocast on and off for CUDA by name."""
    start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled

    def start_for_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # It turns itself off for float32, as asked, and says so.
            start(self, "cpu", *args, **kwargs)

    with (
        mock.patch.object(torch.autocast, "__init__", start_for_cpu),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu")),
        torch.autocast("cpu", dtype, enabled=dtype is not None),
        _AsOnCuda(),
    ):
        yield


class _AsOnCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        moved = args[0] if func is Tensor.cpu else None
        if isinstance(moved, ShardTensor) and moved.is_floating_point() and moved.nbytes >= LARGE:
            moved.to_local()  # It is computed on the device, and then takes no more memory there.
            return torch.empty_like(moved)
        if func in _WIDENED and args and torch.is_autocast_enabled("cpu"):
            args = [each.float() if isinstance(each, Tensor) else each for each in args]
        return func(*args, **(kwargs or {}))


def _trainer_on_cpu(_: Runner, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs | {"accelerator": "cpu", "devices": 1})


def _predict_with_autocast(_: Runner, original: Callable[..., Any], runner: Any, *args: Any) -> Any:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(runner.configs.dtype)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return original(runner, *args)


def _shorten_boltz(model: Any) -> None:
    forward = model.forward

    def shortened(feats: Any, *, recycling_steps: int, num_sampling_steps: int, **options: Any) -> Any:
        counts = {
            "recycling_steps": min(recycling_steps, _PASSES - 1),
            "num_sampling_steps": min(num_sampling_steps, _STEPS),
        }
        return forward(feats, **counts, **options)

    model.forward = shortened


def _shorten_openfold3(module: Any) -> None:
    shared = module.model.shared
    shared.num_recycles = min(shared.num_recycles, _PASSES - 1)
    shared.diffusion.no_full_rollout_steps = min(shared.diffusion.no_full_rollout_steps, _STEPS)


def _shorten_protenix(model: Any) -> None:
    model.N_cycle = min(model.N_cycle, _PASSES)
    model.configs.sample_diffusion.N_step = min(model.configs.sample_diffusion.N_step, _STEPS)


class _Package(NamedTuple):
    #: What makes its command do without a GPU what it would do with one.
    hooks: Mapping[str, Hook]
    #: Cuts the loops of a plan's own copy of the model.
    shorten: Callable[[Any], None]


_LIGHTNING = {"pytorch_lightning.Trainer.__init__": _trainer_on_cpu}
_PACKAGES = {
    "boltz": _Package(_LIGHTNING, _shorten_boltz),
    "openfold3": _Package(_LIGHTNING, _shorten_openfold3),
    "protenix": _Package({"runner.inference.InferenceRunner.predict": _predict_with_autocast}, _shorten_protenix),
}


def dry_run(integration: Integration, words: Sequence[str], ranks: int, memory: float | None) -> int:
    """Return 0 if the command's first input fits."""
    found: list[Forecast] = []

    def predict(call: Call) -> NoReturn:
        tell(f"Predicting for the first input, of {tokens_in(call):,} tokens. Any others are left out.", "note")
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        try:
            found.append(forecast_call(call, integration.package, autocast, ranks, memory, searches_down=True))
        except UnknownValue as error:
            cause = " ".join(line.strip() for line in str(error).splitlines()[:2])  # The rest is about `assume`.
            refuse(f"The memory cannot be predicted. {cause}.")
        sys.exit(0)

    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        hooks = {**integration.hooks, **_PACKAGES[integration.package].hooks}
        status = wrapped.run_command(replace(integration, hooks=hooks), words, predict)
    if not found:
        tell("No input was predicted. The cause is above, or the command found all its results done.", "error")
        return status or 1
    print(found[0])
    return int(not found[0].fits)
