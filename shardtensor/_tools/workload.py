"""Running a user's model once, in the way that ``plan`` and ``verify`` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from shardtensor._base.trees import Path, map_leaves

Step = Callable[[Any, Any], Any]


def call_model(model: nn.Module, sample: Any) -> Any:
    """The default step."""
    if isinstance(sample, Mapping):
        return model(**sample)
    return model(*sample) if isinstance(sample, list | tuple) else model(sample)


def named_tensors(tree: Any) -> dict[str, Tensor]:
    """By dotted path."""
    found: dict[str, Tensor] = {}

    def note(path: Path, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            found[".".join(map(str, path))] = leaf

    map_leaves(note, tree, keep_open=True)
    return found


def differentiable_outputs(result: Any) -> list[Tensor]:
    outputs = [output for output in named_tensors(result).values() if output.requires_grad]
    if not outputs:
        raise ValueError("No output requires a gradient. Return the loss, or pass backward=False.")
    return outputs
