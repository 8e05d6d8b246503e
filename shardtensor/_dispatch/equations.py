"""The einsum-like strings in which rules say how the dims of an op's tensors correspond.

Dims with the same letter are cut alike. ``_`` is a dim that must be whole, ``*`` a tensor that must
be, and ``...`` any number of dims that broadcast. A letter that an output lacks is summed over in it.
The last term on each side stands for all the tensors that follow it.
"""

from __future__ import annotations

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardtensor._base.errors import ShardingError

#: A name for each dim, or None for a dim that must be whole.
Labels = tuple[str | None, ...]


@dataclass(frozen=True)
class Equation:
    inputs: list[Labels]
    outputs: list[Labels]
    lengths: dict[str, int]
    #: For each input, the dims that the op needs whole, as opposed to those that it broadcasts.
    whole: list[list[int]]


def term(ndim: int, whole: Iterable[int] = (), dropped: Iterable[int] = ()) -> str:
    """An equation's term: a letter for each dim, ``_`` for the dims ``whole``, and nothing for those ``dropped``."""
    if not ndim:
        return ""
    whole, dropped = {dim % ndim for dim in whole}, {dim % ndim for dim in dropped}
    return "".join("_" if dim in whole else string.ascii_letters[dim] for dim in range(ndim) if dim not in dropped)


def _labels(text: str, shape: Sequence[int], equation: str) -> list[str | None]:
    if text == "*":
        return [None] * len(shape)
    before, ellipsis, after = text.partition("...")
    spare = len(shape) - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise ShardingError(
            f'The term "{text}" of the rule "{equation}" does not fit a tensor of shape {tuple(shape)}.'
        )
    return [None if label == "_" else label for label in (*before, *(f".{n}" for n in range(spare, 0, -1)), *after)]


def _side(equation: str, side: int, shapes: Sequence[Sequence[int] | None]) -> list[list[tuple[str | None, int]]]:
    if equation.count("->") != 1:
        raise ShardingError(f'The rule "{equation}" needs one "->" between its inputs and its outputs.')
    terms = equation.replace(" ", "").split("->")[side].split(",")
    return [
        [] if shape is None else list(zip(_labels(terms[min(i, len(terms) - 1)], shape, equation), shape, strict=True))
        for i, shape in enumerate(shapes)
    ]


def output_labels(equation: str, shapes: Sequence[Sequence[int]]) -> list[Labels]:
    return [tuple(label for label, _ in dims) for dims in _side(equation, 1, shapes)]


def parse(equation: str, inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int] | None]) -> Equation:
    """Match an equation with the shapes of a call's tensors. An output that the op skips has no shape."""
    operands, results = _side(equation, 0, inputs), _side(equation, 1, outputs)
    lengths: dict[str, int] = {}
    for label, length in (dim for dims in operands + results for dim in dims):
        if label and lengths.get(label, 1) == 1:
            lengths[label] = length
    for tensors, may_broadcast in ((operands, True), (results, False)):
        for label, length in (dim for dims in tensors for dim in dims):
            if label and length != lengths[label] and not (may_broadcast and length == 1):
                raise ShardingError(f'In the rule "{equation}", "{label}" has lengths {lengths[label]} and {length}.')
    labelled = [tuple(label if label and n == lengths[label] else None for label, n in dims) for dims in operands]
    # A rank can only compute its own part of a dim if it is given its own part of some input.
    given = {label for labels in labelled for label in labels}
    produced = [tuple(label if label in given else None for label, _ in dims) for dims in results]
    whole = [[dim for dim, (label, _) in enumerate(dims) if label is None] for dims in operands]
    return Equation(labelled, produced, lengths, whole)
