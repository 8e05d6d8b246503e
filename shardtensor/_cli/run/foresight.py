"""On GPUs: refusing an input that clearly cannot fit, and saying where memory ran out and how many GPUs would do."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor._base.trees import map_leaves
from shardtensor._cli import forecast
from shardtensor._cli.run import shipping
from shardtensor._cli.run.dry_run import forecast_call, tokens_in
from shardtensor._cli.run.integrations.interface import Call, Runner
from shardtensor._cli.run.messages import tell
from shardtensor._layout.grid import LARGE

#: These models need fewer bytes than this for each pair of tokens. The bound spares small inputs the time of a plan.
_MOST_BYTES_A_PAIR = 40_000


def with_foresight(runner: Runner, package: str, ranks: int, call: Call) -> Any:
    """``runner(call)``, on the first rank."""
    found = _foreseen(call, package, ranks)
    if found and found.is_hopeless:
        tell(f"This input cannot fit. {found.need} {found.remedy}", "error")
        raise torch.OutOfMemoryError("The input would run out of memory.")  # The commands know what to do then.
    if found and not found.fits:
        tell(f"This input may not fit. {found.need} {found.remedy}", "warning")
    advice = found.after_running_out() if found else None
    try:
        return runner(replace(call, step=partial(_explained, advice, call.step)))
    except Exception as error:
        if explanation := forecast.explanation_in(error):  # The command may catch the error and say less.
            tell(explanation, "error")
        raise


def _explained(advice: str | None, step: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
    with forecast.explaining_lack_of_memory(model, advice):
        return step(model, batch)


def _foreseen(call: Call, package: str, ranks: int) -> forecast.Forecast | None:
    memory, weights = forecast.gpu_memory(), sum(weight.nbytes for weight in call.model.parameters())
    if memory is None or weights + _MOST_BYTES_A_PAIR * tokens_in(call) ** 2 / ranks <= forecast.USABLE * memory:
        return None
    tell("Predicting the memory of this input.", "note")
    device = next(call.model.parameters()).device
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return forecast.apart(partial(_forecast_packed, _packed(call, device), package, autocast, ranks, memory))


def _packed(call: Call, device: torch.device) -> bytes:
    """The call without its weights, for a process that does not use the GPU."""
    packer = shipping._Packer(buffer := io.BytesIO(), device)
    packer.dump(replace(call, batch=None))
    return pickle.dumps((buffer.getvalue(), map_leaves(_off_device, packer.tensors), call.batch))


def _off_device(_: object, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach().to("meta"), tensor.requires_grad)
    return tensor.detach().to("cpu" if tensor.nbytes < LARGE else "meta")


def _forecast_packed(packed: bytes, package: str, autocast: Any, ranks: int, memory: float) -> forecast.Forecast:
    pickled, tensors, batch = pickle.loads(packed)
    call = replace(shipping._Unpacker(io.BytesIO(pickled), tensors).load(), batch=batch)
    return forecast_call(call, package, autocast, ranks, memory, searches_down=False)
