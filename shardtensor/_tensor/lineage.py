"""Each call of the user's is a step: it gets a hash of how its operands were made, and its plain values are noted.

The hash follows the data and counts nothing, so one rank may do local work alone, such as logging a reduced value.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardtensor import _torch
from shardtensor._base import context
from shardtensor._base.sites import user_frame
from shardtensor._base.trees import tensors_in
from shardtensor._collectives import checksums, ledger
from shardtensor._collectives.ledger import Operand, Step, running
from shardtensor._layout.block import active
from shardtensor._layout.grid import Grid
from shardtensor._tensor.shards import Shards
from shardtensor._torch.tracing import is_tracing

T = TypeVar("T")

_QUESTIONS = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__"}
_QUESTIONS |= {"requires_grad", "grad", "grad_fn", "is_leaf", "layout", "_version", "_base", "register_hook", "__get__"}
_STARTS_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_READS = {"item", "tolist", "numpy", "__array__", "equal", "allclose", "is_nonzero", "__contains__", "__format__"}
_READS |= {"__bool__", "__int__", "__index__", "__float__", "__complex__", "_local_scalar_dense", "cpu"}
_WRITES = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")}
#: These take only a shape, a dtype or a device from their other arguments. Devices differ by rank.
_TAKE_NO_VALUES = {"to", "cuda", "type", "is_same_size", "is_set_to", "record_stream", "_to_copy"}


class _Traits(NamedTuple):
    name: str
    code: int
    is_step: bool
    uses_values: bool
    writes: bool
    reads: bool


@functools.cache
def _code(thing: object) -> int:
    """A hash of a name or a dtype that, unlike Python's own, is equal in every process."""
    return zlib.crc32(str(thing).encode())


@functools.lru_cache(maxsize=4096)
def _traits(func: Any) -> _Traits:
    name = func if isinstance(func, str) else getattr(func, "__name__", "").partition(".")[0]
    if name == "__get__":
        name = getattr(func.__self__, "__name__", name)
    is_collective = "c10d" in f"{getattr(func, '__module__', '')} {getattr(func, 'namespace', '')}"
    uses_values = not (is_collective or name in _TAKE_NO_VALUES or name.endswith(("_as", "_type")))
    uses_values &= not name.startswith("_fused_sgd")  # Its momentum starts uninitialised.
    writes = name == "__setitem__" or name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    is_step = name not in _QUESTIONS and func not in _STARTS_BACKWARD
    return _Traits(name, _code(name), is_step, uses_values, writes and not is_collective, name in _READS)


def lineage_of(shards: Shards) -> int:
    return hash((shards.lineage, shards.base.lineage)) if shards.base else shards.lineage


def _collect(values: Iterable[Any], facts: list[int], sharded: list[Shards], plain: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind is int or kind is bool:
            facts.append(2 * value)  # Python gives -1 the hash of -2.
        elif kind is Tensor or kind is nn.Parameter or kind is float:
            plain.append(value)
        elif kind is list or kind is tuple or kind is torch.Size:
            _collect(value, facts, sharded, plain)
        elif kind is slice:
            _collect((value.start, value.stop, value.step), facts, sharded, plain)
        elif value is None or kind is torch.dtype:
            facts.append(_code(value))
        elif isinstance(value, float):
            plain.append(float(value))
        elif (shards := getattr(value, "_shards", None)) is not None:
            sharded.append(shards)


def _shards_in(value: Any) -> list[Shards]:
    if isinstance(value, list | tuple):
        return [shards for item in value for shards in _shards_in(item)]
    return [] if (shards := getattr(value, "_shards", None)) is None else [shards]


def note_plain(grid: Grid, op: str, values: Iterable[Any], is_gradient: bool = False) -> None:
    """Enter plain tensors and floats in the mesh's ledger. A gradient may have passed through half precision."""
    if grid.size == 1 or is_tracing():
        return
    frame = user_frame()
    site = op, frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    is_coarse = is_gradient or _torch.is_autocasting() or _torch.allows_tf32()
    note, device = grid.ledger.note, grid.device
    with _torch.unobserved():
        for value in values:
            if type(value) is float:
                note(Operand(value, checksums.ROUNDING, (*site, None)), device)
            elif _has_values(value := torch.func.debug_unwrap(value)):
                rounding = checksums.rounding_of(value.dtype, is_coarse)
                note(Operand(checksums.checksum(value), rounding, (*site, value.shape)), device)


def _has_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and not tensor.is_meta and tensor.numel() > 0


def as_step(func: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[..., T], *passed: Any) -> T:
    """``run(*passed)``, which is the call of ``func``. Calls that it makes in turn belong to the same step."""
    if running.step is not None or not (traits := _traits(func)).is_step or is_tracing():
        return run(*passed)
    facts: list[int] = []
    sharded: list[Shards] = []
    plain: list[Any] = []
    _collect(args, facts, sharded, plain)
    if kwargs:
        _collect([kwargs[name] for name in sorted(kwargs) if name != "device"], facts, sharded, plain)
    grid = sharded[0].spec.grid if sharded else active[-1].grid if active else None
    if grid is None or grid.size == 1:
        return run(*passed)
    written = kwargs.get("out", args[0] if traits.writes and args else None)
    is_unchecked = False
    if not traits.uses_values or context.thread.working_locally or context.defers_sums():
        facts.clear()
    elif sharded and not sharded[0].strides and not _has_dims(sharded, plain):
        # One rank may work on reduced values alone. The result is checked if it meets a larger tensor.
        is_unchecked = bool(plain) or any(shards.is_unchecked for shards in sharded)
    else:
        if plain and (kwargs or written is not None):
            # A target, or the first term of a product with beta=0, may be uninitialised.
            unused = args[0] if isinstance(beta := kwargs.get("beta"), int | float) and not beta else written
            skipped = set(map(id, tensors_in(unused)))
            plain = [value for value in plain if id(value) not in skipped]
        for shards in sharded:
            if shards.is_unchecked and not shards.strides:
                plain.append(shards.stored)
        if plain and sharded and sharded[0].spec.window:
            plain = [value for value in plain if type(value) is not nn.Parameter or grid.ledger.is_new_in_loop(value)]
        if plain:
            note_plain(grid, traits.name, plain)
    lineage = hash((traits.code, *facts, *map(lineage_of, sharded)))
    running.step = Step(lineage)
    try:
        result = run(*passed)
    finally:
        running.step = None
    single = getattr(result, "_shards", None)
    for number, shards in enumerate(_shards_in(result)) if single is None else ((0, single),):
        if not shards.lineage and shards not in sharded:
            shards.lineage, shards.is_unchecked = hash((lineage, number)), is_unchecked
    if written is not None:
        for number, shards in enumerate(_shards_in(written)):
            shards.root.lineage = hash((lineage, number))
            shards.is_unchecked |= is_unchecked
    # A plain copy can be read unseen. The end of a block or of backward comes soon enough for those made there.
    if ledger.unread and (traits.reads or (func == "full_tensor" and not active and not _torch.in_backward())):
        ledger.read_summaries()
    return result


def _has_dims(sharded: list[Shards], plain: list[Any]) -> bool:
    return any(shards.strides for shards in sharded) or any(type(value) is not float and value.ndim for value in plain)
