"""Random ops. Each value is a hash of its global index and of one key drawn from torch's generator.

So the result does not depend on the mesh, replicas agree, and rewinding the generator replays it.

Inside ``domain_parallel`` a tensor may or may not be born sharded, and its values must not show which. So there its
size alone decides: a small draw takes torch's own stream even if it is sharded, and a large one is keyed even if plain.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardtensor._base.context import local_work
from shardtensor._base.sites import user_frame
from shardtensor._base.trees import tensors_in
from shardtensor._collectives.checksums import ROUNDING
from shardtensor._collectives.ledger import Operand
from shardtensor._communication.dealing import deal
from shardtensor._communication.movement import from_first_rank
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.fallback import run_gathered
from shardtensor._dispatch.registry import handler, overloads
from shardtensor._layout.block import active, current_block
from shardtensor._layout.grid import LARGE, Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import dense_strides, order_of
from shardtensor._lazy.nodes import Node, Op, leaf
from shardtensor._tensor.compiling import check_values
from shardtensor._tensor.lineage import note_plain
from shardtensor._tensor.local import assemble, fetch, global_indices
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload
from shardtensor._torch.compiling import is_compiling, is_recording
from shardtensor._torch.tracing import cache_outside_tracing, is_tracing

aten = torch.ops.aten
Generator = torch.Generator | None
#: From 64 random bits for each element, the elements.
Values = Callable[[Tensor], Tensor]

#: For each op, how to draw its values from a key. It takes plain tensors too.
KEYED: dict[OpOverload, Callable[..., Any]] = {}

#: Functions ``(values, dtype, key, offsets)`` that may draw a block in one kernel, and else give None.
fused_draws: list[Callable[[Values, torch.dtype, Tensor, Sequence[Tensor]], Tensor | None]] = []

_DRAW = "a random draw"
#: Elements hashed at a time: the 64-bit scratch must stay small beside the shard.
_BLOCKS, _SMALLEST_CPU_BLOCK, _SMALLEST_ACCELERATOR_BLOCK = 32, 2**14, 2**22
# The constants of the SplitMix64 generator (Steele, Lea and Flood, 2014).
SPLIT_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_INCREMENT, _MIX_1, _MIX_2 = (n - 2**64 for n in SPLIT_MIX)


def _top_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (64 - count)).bitwise_and_(2**count - 1)


def _hash(index: Tensor, key: Tensor) -> Tensor:
    words = index.mul(_INCREMENT).add_(key)
    words = words.bitwise_xor_(_top_bits(words, 34)).mul_(_MIX_1)
    words = words.bitwise_xor_(_top_bits(words, 37)).mul_(_MIX_2)
    return words.bitwise_xor_(_top_bits(words, 33))


@dataclass(frozen=True)
class Unit:
    """Uniform in [0, 1), in steps of ``2**-bits``."""

    bits: int

    def __call__(self, words: Tensor) -> Tensor:
        return _unit(words, self.bits)


@dataclass(frozen=True)
class Below:
    """Whether a uniform number of 53 bits is below a threshold."""

    threshold: int
    bits: int = 53

    def __call__(self, words: Tensor) -> Tensor:
        return _top_bits(words, self.bits) < self.threshold


def values_at(values: Values, key: Tensor, offsets: Sequence[Tensor]) -> Tensor:
    """A block's values. The offsets broadcast, and add up to the flat global index of each element."""
    return values(_hash(sum(offsets, key.new_zeros(())), key))


def _fused(values: Values, dtype: torch.dtype, key: Tensor, offsets: Sequence[Tensor]) -> Tensor | None:
    return next((block for draw in fused_draws if (block := draw(values, dtype, key, offsets)) is not None), None)


def _blocks(local: Tensor, offsets: Sequence[Tensor], limit: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Views that cover the shard, each with its offsets."""
    if local.numel() <= limit:
        yield local, offsets
        return
    dim = local.shape.index(max(local.shape))
    for part, offset in zip(local.chunk(2, dim), offsets[dim].chunk(2, dim), strict=True):
        yield from _blocks(part, [*offsets[:dim], offset, *offsets[dim + 1 :]], limit)


@cache_outside_tracing
def _offsets(spec: ShardTensorSpec, device: torch.device) -> list[Tensor]:
    return [global_indices(spec, dim, device) * step for dim, step in enumerate(dense_strides(spec.shape))]


def _own_key(device: torch.device, generator: Generator) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), generator=generator, device=device)


def _draws_alike(grid: Grid, generator: Generator) -> bool:
    """Whether every rank is about to draw what the first does. Inside ``domain_parallel`` their generators agree."""
    block = current_block()
    if generator is not None or block is None or block.grid is not grid or is_compiling() or is_recording():
        return False
    block.share_generators()
    return True


@cache_outside_tracing
def _largest_key(device: torch.device) -> Tensor:
    return torch.full((), 2.0**63, dtype=torch.float32, device=device)


def random_key(grid: Grid, device: torch.device, generator: Generator = None) -> Tensor:
    """The next key from the first rank's generator."""
    if not _draws_alike(grid, generator):
        return from_first_rank(_own_key(device, generator), grid)
    key = _own_key(device, None)
    if grid.size > 1 and not is_tracing():  # It is its own checksum, in case a rank has drawn alone.
        frame = user_frame()
        site = _DRAW, frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        grid.ledger.note(Operand((key, _largest_key(device)), ROUNDING, (*site, ())), grid.device)
    return key


def uniform_at(index: Tensor, key: Tensor) -> Tensor:
    """A number in [0, 1) for each flat global index."""
    return _unit(_hash(index, key))


def _fill(x: Tensor, generator: Generator, values: Values) -> Tensor:
    """Set each element to ``values`` of 64 random bits."""
    with local_work():
        if isinstance(x, ShardTensor):
            spec = x._shards.spec.summed
            key = random_key(spec.grid, x.device, generator)
        else:
            spec, key = ShardTensorSpec.whole(active[-1].grid, x.shape), _own_key(x.device, generator)
        offsets = _offsets(spec, x.device)
        if isinstance(x, ShardTensor) and x._shards.can_redefine and x.ndim and not x._shards.spec.partial:
            x._shards.redefine(_draws(spec, x.dtype, values, key, offsets))
            return x
        with x._shards.writing(spec) if isinstance(x, ShardTensor) else contextlib.nullcontext(x) as local:
            _draw_into(local, values, key, offsets, local.numel())
    return x


def _draw_into(local: Tensor, values: Values, key: Tensor, offsets: Sequence[Tensor], shard: int) -> Tensor:
    smallest = _SMALLEST_CPU_BLOCK if local.device.type == "cpu" else _SMALLEST_ACCELERATOR_BLOCK
    for block, own in _blocks(local, offsets, max(smallest, shard // _BLOCKS)):
        fused = _fused(values, local.dtype, key, own)
        block.copy_(values_at(values, key, own) if fused is None else fused)
    return local


def _draws(
    spec: ShardTensorSpec,
    dtype: torch.dtype,
    values: Values,
    key: Tensor,
    offsets: Sequence[Tensor],
) -> Node:
    """A node that draws any block again from the key, so that a dropout mask takes no memory."""

    def draw(key: Tensor, *offsets: Tensor) -> Tensor:
        if (fused := _fused(values, dtype, key, offsets)) is not None:
            return fused
        block = key.new_empty([offset.shape[dim] for dim, offset in enumerate(offsets)], dtype=dtype)
        return _draw_into(block, values, key, offsets, spec.largest_shard)

    dims = [tuple(dim if other == dim else None for other in range(len(offsets))) for dim in range(len(offsets))]
    lines = (spec.with_dims((1, None) if dim is None else spec.dims[dim] for dim in each) for each in dims)
    inputs = [leaf(key, spec.with_dims(())), *map(leaf, offsets, lines)]
    return Op(draw, inputs, [(), *dims], spec, dtype)


def _unit(words: Tensor, bits: int = 53) -> Tensor:
    """Uniform in [0, 1)."""
    return _top_bits(words, bits).double().mul_(2.0**-bits)


def _open_unit(words: Tensor) -> Tensor:
    return _unit(words, 52).add_(2.0**-53)


def is_large_draw(args: Sequence[Any]) -> bool:
    return any(tensor.nbytes >= LARGE for tensor in tensors_in(args))


def _from_stream(call: Call) -> Any:
    """The values that plain PyTorch draws. Every rank draws all of them, to keep the generators in step."""
    x, *others = call.args
    is_dropout = call.op is aten.native_dropout.default
    if call.op.overloadpacket in (aten.bernoulli, aten.normal) or len(call.tensors) > 1:  # They read their operands.
        return run_gathered(call, quietly=True)
    spec, order = x._shards.spec.summed, x._shards.order
    ones = torch.empty_strided(x.shape, dense_strides(spec.shape, order), dtype=x.dtype, device=x.device).fill_(1)

    is_alike = _draws_alike(spec.grid, call.kwargs.get("generator"))

    def shard(whole: Tensor) -> Tensor:
        if is_alike:
            note_plain(spec.grid, _DRAW, [whole])
        piece = (
            fetch(whole, spec).clone()
            if is_alike
            else deal(whole if spec.grid.rank == 0 else None, 0, spec, whole.dtype)
        )
        return assemble(piece.to(whole.device), spec, order_of(whole.stride()))

    drawn = call.op(ones, *others, **call.kwargs)
    if is_dropout:
        factors, kept = map(shard, drawn)
        return x * factors, kept
    return x.copy_(shard(drawn)) if call.written else shard(drawn)


def _keyed(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(draw: Callable[..., Any]) -> Callable[..., Any]:
        for op in overloads(*ops):

            def run(*args: Any, op: Any = op, **kwargs: Any) -> Any:
                if block := current_block():
                    block.pin_checkpoints()  # Outside the block this draw would have other values.
                    if block.serial_rng:
                        return run_gathered(Call(op, args, kwargs), quietly=True)
                    if not is_large_draw(args) and not is_tracing():
                        return _from_stream(Call(op, args, kwargs))
                return draw(*args, **kwargs)

            handler(op, always=True)(run)
            KEYED[op] = draw
        return draw

    return register


def _require(condition: bool, requirement: str) -> None:
    if not condition:
        raise RuntimeError(requirement)


def _require_all(holds: Callable[[Any], Any], values: float | Tensor, requirement: str) -> None:
    if isinstance(values, Tensor):
        check_values(lambda tensor: _require(bool(holds(tensor).all()), requirement), values)
    else:
        _require(holds(values), requirement)


def _real(x: Any) -> Any:
    return torch.view_as_real(x) if x.is_complex() else x


@_keyed(aten.uniform_.default)
def uniform_(x: ShardTensor, low: float = 0.0, high: float = 1.0, *, generator: Generator = None) -> Tensor:
    _require(low <= high, f"uniform_ needs from <= to, but got from={low} and to={high}")
    # With no more bits than the dtype holds, rounding cannot reach 1.
    bits = 1 - round(math.log2(torch.finfo(x.dtype).eps))
    unit = Unit(bits)
    _fill(_real(x), generator, unit if (low, high) == (0, 1) else lambda words: unit(words).mul_(high - low).add_(low))
    return x


@_keyed(aten.normal_.default)
def normal_(x: ShardTensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator = None) -> Tensor:
    _require(std >= 0, f"normal_ needs std >= 0, but got {std}")
    scale = std if x.is_complex() else std * math.sqrt(2)
    _fill(_real(x), generator, lambda words: _open_unit(words).mul_(2).sub_(1).erfinv_().mul_(scale).add_(mean))
    return x


@_keyed(aten.exponential_.default)
def exponential_(x: ShardTensor, lambd: float = 1.0, *, generator: Generator = None) -> Tensor:
    return _fill(x, generator, lambda words: _open_unit(words).log_().div_(-lambd))


@_keyed(getattr(aten.random_, "from"), aten.random_.to)
def random_(x: ShardTensor, *bounds: int | None, generator: Generator = None) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if low is None or high is None or high - low > 2**48:
        return NotImplemented
    _require(low < high, f"random_ needs from < to, but got from={low} and to={high}")
    return _fill(x, generator, lambda words: _top_bits(words, 63).remainder_(high - low).add_(low))


@_keyed(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: ShardTensor, p: float | Tensor = 0.5, *, generator: Generator = None) -> Tensor:
    _require_all(lambda p: (p >= 0) & (p <= 1), p, "bernoulli needs probabilities between 0 and 1")
    if isinstance(p, Tensor):
        return x.copy_(torch.empty_like(x, dtype=torch.float32).uniform_(generator=generator) < p)
    return _fill(x, generator, Below(math.ceil(p * 2**53)))


@_keyed(aten.bernoulli.default, aten.bernoulli.p)
def bernoulli(x: Tensor, p: float | None = None, *, generator: Generator = None) -> Tensor:
    return torch.empty_like(x).bernoulli_(x if p is None else p, generator=generator)


@_keyed(aten.rand_like)
def rand_like(x: Tensor, *, generator: Generator = None, **options: Any) -> Tensor:
    return torch.empty_like(x, **options).uniform_(generator=generator)


@_keyed(aten.randn_like)
def randn_like(x: Tensor, *, generator: Generator = None, **options: Any) -> Tensor:
    return torch.empty_like(x, **options).normal_(generator=generator)


@_keyed(aten.randint_like)
def randint_like(x: Tensor, *bounds: int, generator: Generator = None, **options: Any) -> Tensor:
    low, high = (0, *map(int, bounds))[-2:]
    return torch.empty_like(x, **options).random_(low, high, generator=generator)


@_keyed(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Any, std: Any = 1.0, *, generator: Generator = None) -> Tensor:
    _require_all(lambda std: std >= 0, std, "normal needs std >= 0")
    return (mean + std).normal_(generator=generator).mul_(std).add_(mean)


@_keyed(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    # Backward's op masks and scales in one kernel.
    return aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept
