"""One call on plain blocks, and running a list of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardtensor._lazy.nodes import Box, Node, Op, narrowed


class Step(NamedTuple):
    #: None for a stored value, of which the box is read.
    kernel: Callable[..., Any] | None
    node: Node
    box: Box
    #: The places of earlier steps.
    inputs: Sequence[int]
    #: The bytes of its result.
    size: int
    #: Whether the kernel is pure, and its ``repr`` says all that it does.
    is_fusable: bool = False
    is_view: bool = False

    @staticmethod
    def freed_by_each(steps: Sequence[Step], results: Sequence[int]) -> list[list[int]]:
        """For each step, the blocks that it is the last to use."""
        last_uses = {source: place for place, step in enumerate(steps) for source in step.inputs}
        freed: list[list[int]] = [[] for _ in steps]
        for source, place in last_uses.items():
            if source not in results:
                freed[place].append(source)
        return freed


def undivided(kernel: Any) -> Any:
    """The kernel itself, if this one calls it in pieces where its operands are very large."""
    return getattr(kernel, "undivided", kernel)


def run_steps(
    steps: Sequence[Step], freed: Sequence[Sequence[int]], results: Sequence[int], values: Mapping[Node, Tensor]
) -> list[Any]:
    blocks: list[Any] = []
    try:
        for (kernel, node, box, inputs, _, _, _), spent in zip(steps, freed, strict=True):
            blocks.append(kernel(*[blocks[source] for source in inputs]) if kernel else narrowed(values[node], box))
            for source in spent:
                blocks[source] = None
    except Exception as error:
        if isinstance(failed := steps[len(blocks)].node, Op):
            error.add_note(
                f"This rose while computing a lazy value that was made at {failed.place}. "
                "Under shardtensor.streaming(False), it rises at that line."
            )
        raise
    return [blocks[place] for place in results]
