"""Handing chains of steps to ``torch.compile``, which fuses norms, gates, masks and sums around the matrix products.

A block holds no collective, so each rank decides on its own.
"""

from __future__ import annotations

import collections
import operator
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._base.trees import tensors_in
from shardtensor._layout.block import domain_for
from shardtensor._layout.strides import order_of
from shardtensor._lazy.steps import Step, undivided
from shardtensor._torch.compiling import compiled_kernel, is_compiling, outside_dispatch
from shardtensor._torch.tracing import is_tracing

#: A chain is hot once its steps have written this many bytes, which takes about as long as compiling it.
HOT_BYTES = {"cpu": 2**34, "accelerator": 2**42}
_MOST_CHAINS = 1024
_CHOICES = ("never", "hot", "always")

#: The user's choice, if any.
_when: list[str | None] = [None]
#: The bytes written on this rank by all steps, and by each chain that is not compiled yet.
_written: collections.Counter[Hashable] = collections.Counter()
_compiled: dict[Hashable, _Fused] = {}
#: How the latest block's steps were grouped. The next block usually has the same.
_latest: list[Any] = []


class fused_blocks:
    """Choose when lazy chains go to ``torch.compile``: from this call on, or for a ``with`` block.

    ``"hot"`` compiles a chain once it has run for about as long as compiling takes, ``"always"`` at its first use,
    and ``"never"`` not at all. The default is ``SHARDTENSOR_FUSE``, or else ``"hot"`` on a CPU and ``"never"`` on
    other devices.
    """

    def __init__(self, when: str) -> None:
        self._before, _when[0] = _when[0], _checked(when, "The argument of fused_blocks")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _when[0] = self._before


def _checked(when: str, name: str) -> str:
    if when not in _CHOICES:
        raise ValueError(f'{name} must be "never", "hot" or "always", not {when!r}.')
    return when


if _from_environment := os.environ.get("SHARDTENSOR_FUSE"):
    _when[0] = _checked(_from_environment, "SHARDTENSOR_FUSE")


def _threshold(device: torch.device) -> int | None:
    when = _when[0] or ("hot" if device.type == "cpu" else "never")
    return {"hot": HOT_BYTES["cpu" if device.type == "cpu" else "accelerator"], "always": 0}.get(when)


def with_fused_chains(steps: Sequence[Step], results: Sequence[int]) -> tuple[list[Step], list[int]] | None:
    """The same work with one step for each hot chain, and the results' new places. None if no chain is hot."""
    root = steps[results[0]].node
    if (threshold := _threshold(root.device)) is None or is_tracing() or is_compiling():
        return None
    _written[None] += sum(step.size for step in steps)
    # Replicas must agree to the bit, and a rank may have compiled a chain that another has not.
    if _written[None] < threshold or len(root.spec.cut_axes) < sum(side > 1 for side in root.spec.grid.shape):
        return None
    outline = [(step.node.number, step.inputs) for step in steps], results
    if not _latest or _latest[0] != outline:
        groups = _in_groups(steps)
        chains = {group[0]: _Chain(steps, group, results) for group in groups if _is_worth_fusing(steps, group)}
        _latest[:] = outline, groups, chains
    _, groups, chains = _latest
    kernels = {first: kernel for first, chain in chains.items() if (kernel := chain.kernel(threshold))}
    if not kernels:
        return None
    fused: list[Step] = []
    places: dict[int, int] = {}
    for group in groups:
        if kernel := kernels.get(group[0]):
            chain, place = chains[group[0]], len(fused)
            fused.append(steps[group[-1]]._replace(kernel=kernel, inputs=[places[each] for each in chain.inputs]))
            for index, output in enumerate(chain.outputs):
                places[output] = len(fused)
                fused.append(steps[output]._replace(kernel=operator.itemgetter(index), inputs=[place]))
        else:
            for old in group:
                places[old] = len(fused)
                fused.append(steps[old]._replace(inputs=[places[each] for each in steps[old].inputs]))
    return fused, [places[each] for each in results]


def _in_groups(steps: Sequence[Step]) -> list[list[int]]:
    """The steps' places in an order that can be run, with connected fusable steps in one group.

    A step's level counts how often a path to it changes between other steps and fusable ones, which have odd levels.
    """
    levels: list[int] = []
    groups: list[list[int]] = []
    for place, step in enumerate(steps):
        level = max((levels[source] for source in step.inputs), default=0)
        # Rounding may change a comparison altogether, and a view of a stored value is as good as that value.
        is_fusable = step.is_fusable and step.node.dtype.is_floating_point and bool(level or not step.is_view)
        level += level % 2 != is_fusable
        joined = {
            id(groups[source]): groups[source] for source in step.inputs if is_fusable and levels[source] == level
        }
        group = [*sorted(member for each in joined.values() for member in each), place]
        levels.append(level)
        groups.append(group)
        for member in group:
            groups[member] = group
    distinct = {id(group): group for group in groups}.values()
    return sorted(distinct, key=lambda group: levels[group[0]])


def _is_worth_fusing(steps: Sequence[Step], group: Sequence[int]) -> bool:
    return sum(not steps[place].is_view for place in group) > 2


class _Chain:
    """Connected steps as a function. It is the same function in every layer, and at every length."""

    def __init__(self, steps: Sequence[Step], members: Sequence[int], results: Sequence[int]) -> None:
        inside = set(members)
        self.inputs = list(dict.fromkeys(s for place in members for s in steps[place].inputs if s not in inside))
        used = {*results, *(s for place, step in enumerate(steps) if place not in inside for s in step.inputs)}
        self.outputs = [place for place in members if place in used]
        numbers = {place: number for number, place in enumerate([*self.inputs, *members])}
        self._calls = [(steps[place].kernel, tuple(numbers[s] for s in steps[place].inputs)) for place in members]
        self._returned = tuple(numbers[place] for place in self.outputs)
        self._lengths = tuple(_length_dims(steps[place]) for place in self.inputs)
        self._size = sum(steps[place].size for place in members)
        self._key = repr((self._calls, self._returned, self._lengths))

    def kernel(self, threshold: int) -> _Fused | None:
        key = self._key
        if key not in _compiled and len(_compiled) < _MOST_CHAINS:
            if len(_written) > _MOST_CHAINS:  # A number that changes at every call makes a new chain each time.
                for cold, _ in _written.most_common()[_MOST_CHAINS // 2 :]:
                    del _written[cold]
            _written[key] += self._size
            if _written[key] >= threshold:
                traceable = [(undivided(kernel), sources) for kernel, sources in self._calls]
                functions = (_function_of(calls, self._returned) for calls in (self._calls, traceable))
                _compiled[key] = _Fused(*functions, lengths=self._lengths)
        fused = _compiled.get(key)
        return fused if fused and not fused.has_failed else None


def _length_dims(step: Step) -> tuple[int, ...]:
    """The dims of a step's block that change with the sample. The compiler may count on the others."""
    spec = step.node.spec
    domain = domain_for([spec]).dims(spec.shape) if spec.cut_axes else ()
    last = len(spec.shape) - 1
    return tuple(dim for dim, cut in enumerate(spec.cuts) if cut or (dim in domain if dim == last else spec.cut_axes))


def _function_of(calls: Sequence[tuple[Any, Sequence[int]]], returned: Sequence[int]) -> Callable[..., list[Any]]:
    def chain(*inputs: Any) -> list[Any]:
        blocks = list(inputs)
        for kernel, sources in calls:
            blocks.append(kernel(*[blocks[source] for source in sources]))
        return [blocks[place] for place in returned]

    return chain


class _Fused:
    """A compiled chain. It is compared with the plain one at its first use on each kind of input."""

    def __init__(self, *functions: Callable[..., list[Any]], lengths: Sequence[Sequence[int]]) -> None:
        (self._plain, self._traceable), self._lengths = functions, lengths
        self._variants: dict[Hashable, Callable[..., list[Any]]] = {}
        self.has_failed = False

    def __call__(self, *inputs: Any) -> list[Any]:
        if self.has_failed or not all(isinstance(each, Tensor) and each.numel() < 2**31 for each in inputs):
            return self._plain(*inputs)
        kind = tuple(map(_kind, inputs, self._lengths))
        wanted = None if kind in self._variants else self._plain(*inputs)
        try:
            with outside_dispatch():
                if wanted is not None:
                    self._variants[kind] = compiled_kernel(self._traceable, self._lengths)
                results = self._variants[kind](*inputs)
            for ours, theirs in zip(tensors_in(results), tensors_in(wanted), strict=False):
                _require_close(ours, theirs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.has_failed = True
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(f"A fused block failed, so its ops run one by one: {cause}", RuntimeWarning, stacklevel=1)
            return wanted or self._plain(*inputs)
        return results


def _kind(block: Tensor, lengths: Sequence[int]) -> Hashable:
    shape = tuple(min(length, 2) if dim in lengths else length for dim, length in enumerate(block.shape))
    return shape, order_of(block.stride()), block.dtype, block.device


def _require_close(ours: Tensor, theirs: Tensor) -> None:
    finite = theirs.nan_to_num(0, 0, 0).abs()
    tolerance = torch.finfo(theirs.dtype).eps ** 0.5
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * finite.mean().item(), equal_nan=True)
