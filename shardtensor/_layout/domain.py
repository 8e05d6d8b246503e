"""A domain: the lengths of the dims that grow with a sample (tokens, atoms, pixels), and how they are cut."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from shardtensor._layout.cuts import Cut

#: Two neighbouring dims of one length mark a pair tensor from this length on, even if no sample has it.
_SQUARE = 256
#: The same where no length is known for sure, so that equal dims are the only sign of a pair.
_SQUARE_WHEN_UNSURE = 32


class Domain:
    """Immutable, and equal on all ranks. Equal domains are one object, so a domain is a cheap cache key."""

    _existing: ClassVar[weakref.WeakValueDictionary[Any, Domain]] = weakref.WeakValueDictionary()

    def __init__(self, samples: tuple[frozenset[Cut], ...], is_guess: bool) -> None:
        #: For each sample, the cuts of its sharded dims. Several meet where inputs were scattered one by one.
        self._samples = samples
        self._lengths = [frozenset(sum(cut.lengths) for cut in sample) for sample in samples]
        in_order = (cut for sample in samples for cut in sorted(sample, key=lambda cut: cut.parts))
        self._cuts: dict[tuple[Any, ...], Cut] = {}
        for cut in in_order:
            self._cuts.setdefault((sum(cut.lengths), cut.axes, cut.sides), cut)
        #: Whether it stands in for the domain of a block that has not used a sharded tensor yet.
        self.is_guess = is_guess

    @classmethod
    def _of_samples(cls, samples: Iterable[frozenset[Cut]], is_guess: bool = False) -> Domain:
        key = tuple(dict.fromkeys(filter(None, samples))), is_guess
        known = cls._existing.get(key)
        return cls._existing.setdefault(key, cls(*key)) if known is None else known

    @classmethod
    def of(cls, cuts: Iterable[Cut | None]) -> Domain:
        """The domain of one sample whose dims have these cuts."""
        usable = (cut for cut in cuts if cut and sum(cut.lengths) > 1)
        return cls._of_samples([frozenset(map(_reusable, usable))])

    def __bool__(self) -> bool:
        return bool(self._samples)

    def __or__(self, other: Domain) -> Domain:
        return self._of_samples(self._samples + other._samples)

    def __contains__(self, length: int) -> bool:
        return any(length in lengths for lengths in self._lengths)

    def as_guess(self) -> Domain:
        return self._of_samples(self._samples, is_guess=True)

    def of_shape(self, shape: Sequence[int]) -> Domain:
        """The samples that have one of these lengths."""
        pairs = zip(self._samples, self._lengths, strict=True)
        return self._of_samples(sample for sample, lengths in pairs if not lengths.isdisjoint(shape))

    def cut(self, sides: Mapping[int, int], length: int) -> Cut:
        """The cut that the sample has for this length on these mesh axes, or else a balanced one."""
        return self._cuts.get((length, tuple(sides), tuple(sides.values()))) or Cut.balanced(sides, length)

    def dims(self, shape: Sequence[int]) -> list[int]:
        """The dims of a shape that look like tokens, atoms or pixels, as opposed to batch or channels."""
        fits = ([dim for dim, length in enumerate(shape) if length in lengths] for lengths in self._lengths)
        return max([*fits, self._square_dims(shape)], key=len)

    def dims_with_spare(self, shape: Sequence[int]) -> list[int]:
        """The dims that are one longer than a domain's, as where a pool over tokens has a slot for the padding."""
        return [dim for dim, length in enumerate(shape[:-1]) if length - 1 in self]

    def _square_dims(self, shape: Sequence[int]) -> list[int]:
        shortest = _SQUARE if self and not self.is_guess else _SQUARE_WHEN_UNSURE
        dims = [dim for dim, length in enumerate(shape) if length > 1]
        for first, second in itertools.pairwise(dims):
            if shape[first] == shape[second] >= shortest:
                return [first, second]
        return []

    def unflattened(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """``(B, L, L)`` for a shape like ``[B * L * L, C]`` with ``B <= L``, or ``(B, L)`` for ``[B * L, C]``."""
        if len(shape) != 2 or shape[0] in self or not shape[1] < shape[0]:
            return None
        rows, lengths = shape[0], [length for sample in self._lengths for length in sorted(sample, reverse=True)]
        pairs = [(rows // n**2, n, n) for n in lengths if rows % n**2 == 0 and rows <= n**3]
        lists = [(rows // n, n) for n in lengths if rows % n == 0 and n >= _SQUARE_WHEN_UNSURE]
        return next(iter([*pairs, *lists]), None)


def _reusable(cut: Cut) -> Cut:
    """A cut that a new tensor can take: consecutive pieces, and no record of a slice."""
    return Cut.from_lengths(cut.extents, cut.lengths)


NO_DOMAIN = Domain.of(())


class _Current:
    #: The domain of the innermost ``domain_parallel`` block. Only ``block.py`` sets it.
    domain = NO_DOMAIN


current = _Current()
