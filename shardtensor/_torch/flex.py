"""The op behind ``flex_attention``, and the tuple in which it takes a block mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention

__all__ = ["flex_attention"]


class Blocks(NamedTuple):
    """What makes a ``BlockMask``."""

    #: The numbers and indices of partly masked blocks of keys, and of unmasked ones. Dims: batch, head, queries.
    tables: tuple[Tensor | None, ...]
    size: tuple[int, int]
    lengths: tuple[int, int]
    mask_mod: Callable[..., Tensor]

    @staticmethod
    def of(flat: tuple[Any, ...]) -> Blocks:
        return Blocks(flat[2:6], flat[-3:-1], flat[:2], flat[-1])

    def flat(self) -> tuple[Any, ...]:
        from torch.nn.attention.flex_attention import BlockMask  # It imports the compiler.

        tables: Any = self.tables
        mask = BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=self.size, mask_mod=self.mask_mod, seq_lengths=self.lengths)  # type: ignore[misc]
        return mask.as_tuple()
