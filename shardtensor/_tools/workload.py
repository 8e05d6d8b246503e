"""Running a user's model once, in the way that ``plan`` and ``verify`` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from shardtensor._base.trees import named_tensors

Step = Callable[[Any, Any], Any]


def call_model(model: nn.Module, sample: Any) -> Any:
    """The default step: call the model with the sample as its arguments."""
    if isinstance(sample, Mapping):
        return model(**sample)
    return model(*sample) if isinstance(sample, list | tuple) else model(sample)


def differentiable_outputs(result: Any) -> list[Tensor]:
    outputs = [output for output in named_tensors(result).values() if output.requires_grad]
    if not outputs:
        raise ValueError("No output requires a gradient. Return the loss, or pass backward=False.")
    return outputs


def stages_of(model: nn.Module) -> dict[str, nn.Module]:
    """The parts of a model that can name a stage. One that holds nearly all of it, as under a trainer, cannot."""
    total = sum(1 for _ in model.modules())
    return {name: part for name, part in model.named_modules() if sum(1 for _ in part.modules()) < 0.9 * total}
