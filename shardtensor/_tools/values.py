"""The values of a plan's tensors, for the lines that read them.

Every op whose operands have values gets a recipe for its whole, unsharded result. Weights have no values, so the
model's real work gets none, and what remains are its masks, indices and schedules.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.sites import current_site
from shardtensor._base.trees import map_tensors, tensors_in
from shardtensor._dispatch.call import is_strided
from shardtensor._dispatch.registry import function_handlers
from shardtensor._domain.block import DomainMode
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.recipes import NoValue, Recipe, UnknownValue, compute, given
from shardtensor._torch.fakes import FakeTensor
from shardtensor._torch.tracing import outside_tracing

aten = torch.ops.aten

#: The largest step that is computed for a flag or a float, which can also be guessed, and for anything else.
_FOR_A_GUESS, _FOR_A_SHAPE = 2**28, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 3

_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}
_UNINITIALISED |= {aten.new_empty, aten.new_empty_strided, aten.set_, aten.resize_, aten.resize_as_}
#: Ops that take only a shape and a dtype from their first operand.
_IGNORE_FIRST = {aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like, aten.randint_like}
_IGNORE_FIRST |= {aten.new_zeros, aten.new_ones, aten.new_full}
_OVERWRITES = {aten.fill_, aten.zero_, aten.copy_, aten.normal_, aten.uniform_, aten.random_}
#: Under ``inference_mode`` these arrive whole, and would hide the op inside them that needs values.
_READ_INSIDE = {aten.where, aten.argwhere, aten.nonzero_numpy, aten.repeat_interleave, aten.item, aten.is_nonzero}
_BROADCAST_THEIR_MASK = {aten.masked_select, aten.masked_scatter, aten.masked_scatter_, aten.masked_scatter_backward}
_READING_OPS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__}
_READS |= {Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__}

#: A view op, its other arguments, and which of its results is meant.
View = tuple[Any, Sequence[Any], dict[str, Any], int]


@dataclass
class _Memory:
    """What a tensor and its views hold at present."""

    recipe: Recipe | None


class _Place(NamedTuple):
    memory: _Memory
    views: tuple[View, ...] = ()


def _viewed(views: Sequence[View], tensor: Tensor) -> Tensor:
    for op, args, kwargs, index in views:
        tensor = tensors_in(op(tensor.detach(), *args, **kwargs))[index]
    return tensor


def _written(op: Any, views: Sequence[View], before: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    after = before.clone()
    op(_viewed(views, after), *args, **kwargs)
    return after


def _seeded(seed: int, op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return op(*args, **kwargs)


def _blank(tensor: Tensor) -> Recipe:
    return Recipe(lambda shape, dtype: torch.empty((), dtype=dtype).expand(shape), (tensor.shape, tensor.dtype), {}, 0)


def _is_alias(view: Tensor, tensor: Tensor) -> bool:
    if isinstance(view, ShardTensor) and isinstance(tensor, ShardTensor):
        return view._shards.root is tensor._shards.root
    return type(view) is not type(tensor) or _torch.shares_memory(view, tensor)


class Values:
    """The recipes of one run. ``is_assumed()`` tells whether the user has given the value for the present line."""

    def __init__(self, is_assumed: Callable[[], bool]) -> None:
        self._is_assumed = is_assumed
        self._places: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._draws = 0
        #: The ops that are running, outermost first.
        self._running: list[tuple[Any, Sequence[Any], dict[str, Any]]] = []
        #: All that has been computed for the model.
        self.reads: list[Recipe] = []
        #: Line -> the value that was made up for it.
        self.guesses: dict[str, Any] = {}
        #: Takes the place of ``DomainMode``, so that it too is set aside while the library works on shards.
        self.mode = type("NotingMode", (_NotingMode,), {"values": self})

    @contextmanager
    def noting(self) -> Iterator[None]:
        with self.mode(), _ReadingMode(self):
            yield

    def _place(self, tensor: Tensor) -> _Place | None:
        place = self._places.get(tensor)
        if place is None and type(tensor) is Tensor and is_strided(tensor) and not tensor.is_meta:
            place = self._places[tensor] = _Place(_Memory(given(tensor)))
        return place

    def state(self, tensor: Tensor) -> Recipe | None:
        """The recipe for the memory behind a tensor, if it has values."""
        return place.memory.recipe if (place := self._place(tensor)) else None

    def _recipe(self, tensor: Tensor) -> Recipe:
        place = self._place(tensor)
        if place is None or place.memory.recipe is None:
            raise NoValue
        if not place.views:
            return place.memory.recipe
        return Recipe(functools.partial(_viewed, place.views), [place.memory.recipe], {}, 0)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], size: int) -> Recipe:
        named = {name: map_tensors(self._recipe, value) for name, value in kwargs.items()}
        return Recipe(function, map_tensors(self._recipe, args), named, size)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Note that ``target`` is a copy of ``source``, unless that is a weight."""
        if not isinstance(source, nn.Parameter) and source is not target:
            with suppress(NoValue):
                self._places[target] = _Place(_Memory(self._call(Tensor.contiguous, [source], {}, 0)))

    def note_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        outputs, kind = tensors_in(result), op.overloadpacket
        if torch.Tag.inplace_view in op.tags and kind not in _UNINITIALISED:
            self._note_views(op, args, kwargs, outputs)
        elif op._schema.is_mutable:
            self._note_write(op, args, kwargs)
        elif any(output in self._places for output in outputs) or kind in _UNINITIALISED:
            return
        elif op.is_view and outputs and _is_alias(outputs[0], args[0]):
            self._note_views(op, args, kwargs, outputs)
        else:
            self.note_call(
                self._replayable(op), [_blank(args[0]), *args[1:]] if kind in _IGNORE_FIRST else args, kwargs, outputs
            )

    def _replayable(self, op: Any) -> Callable[..., Any]:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op
        self._draws += 1
        return functools.partial(_seeded, self._draws, op)

    def note_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        if any(output in self._places or not is_strided(output) for output in outputs):
            return
        with suppress(NoValue):
            results = self._call(function, args, kwargs, sum(output.nbytes for output in outputs))
            for index, output in enumerate(outputs):
                pick = functools.partial(_picked, index, output.dtype)
                self._places[output] = _Place(_Memory(Recipe(pick, [results], {}, output.nbytes)))

    def _note_views(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        if place := self._place(args[0]):
            for index, output in enumerate(outputs):
                # As in `view_as`, any other tensor gives only its shape.
                others = map_tensors(_shape_only, args[1:])
                self._places[output] = _Place(place.memory, (*place.views, (op, others, kwargs, index)))

    def _note_write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        targets = tensors_in([given.get(each.name) for each in op._schema.arguments if each.is_write])
        if len(targets) == 1 and args and targets[0] is args[0] and op.overloadpacket not in _UNINITIALISED:
            with suppress(NoValue):
                return self._note_write_to_first(op, args, kwargs)
        for target in targets:
            if place := self._place(target):
                place.memory.recipe = None
        return None

    def _note_write_to_first(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        target, overwrites = args[0], op.overloadpacket in _OVERWRITES
        place = self._place(target)
        if place is None and overwrites and type(target) is not nn.Parameter and not target.requires_grad:
            place = _Place(_Memory(None))
        if place is None:
            raise NoValue
        before = _blank(target) if overwrites and not place.views else place.memory.recipe
        if before is None:
            raise NoValue
        write = functools.partial(_written, self._replayable(op), place.views)
        place.memory.recipe = self._call(write, [before, *args[1:]], kwargs, max(before.size, target.nbytes))
        self._places[target] = place

    def read(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], can_guess: bool = False) -> Any:
        """What a function gives for the real values of its arguments. It raises ``NoValue`` if there are none."""
        if self._is_assumed():
            raise NoValue
        with _torch.no_function_handlers():
            recipe = self._call(function, args, kwargs, 0)
        result = compute(recipe, _FOR_A_GUESS if can_guess else _FOR_A_SHAPE)
        self.reads.append(recipe)
        return result

    def running_mask(self) -> tuple[Tensor, Sequence[int]] | None:
        """If the running op selects by a mask: that, and the shape that it is broadcast to."""
        for op, args, _ in self._running[-1:]:
            if op.overloadpacket in _BROADCAST_THEIR_MASK:
                return args[1], torch.broadcast_shapes(args[0].shape, args[1].shape)
            masks = (each for each in tensors_in(args[1:2]) if each.dtype in (torch.bool, torch.uint8))
            if (mask := args[0] if op.overloadpacket is aten.nonzero else next(masks, None)) is not None:
                return mask, mask.shape
        return None

    def length(self) -> int:
        """For the running op, whose result has a length that depends on values, that length."""
        if selection := self.running_mask():
            return self.read(lambda mask, shape: int(mask.expand(shape).count_nonzero()), selection, {})
        if not self._running:
            raise NoValue
        op, args, kwargs = self._running[-1]
        kind = op.overloadpacket
        position = {aten.unique_dim: 1, aten.unique_dim_consecutive: 1, aten.unique_consecutive: 3}.get(kind, len(args))
        dim = args[position] or 0 if position < len(args) else 0
        return self.read(lambda *real, **named: tensors_in(op(*real, **named))[0].shape[dim], args, kwargs)

    def run_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if op in _READING_OPS:
            with suppress(NoValue):
                return self.read(op, args, kwargs, op is not _READING_OPS[0] or _can_guess(args[0]))
        self._running.append((op, args, kwargs))
        try:
            result = run()
        finally:
            self._running.pop()
        with _torch.no_function_handlers():
            self.note_op(op, args, kwargs, result)
        return result


def _picked(index: int, dtype: torch.dtype, results: Any) -> Tensor:
    return tensors_in(results)[index].to(dtype)  # Autocast may have chosen the dtype.


def _shape_only(tensor: Tensor) -> Tensor:
    with outside_tracing():
        return torch.empty((), dtype=tensor.dtype).expand(tensor.shape)


def _made_up_array(tensor: Tensor) -> Any:
    """Floats lie as far apart as atoms do, since code that looks for neighbours would take for ever on zeros."""
    shape, dtype = tensor.shape, tensor.dtype
    with outside_tracing():
        draws = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return (draws * (2 * shape.numel() ** (1 / 3) if dtype.is_floating_point else 1)).to(dtype).numpy()


def _can_guess(tensor: Tensor) -> bool:
    return tensor.ndim == 0 and (tensor.dtype == torch.bool or tensor.dtype.is_floating_point)


class _GuessedCount(float):
    """Zero, for a count that the model only compares or reports. As a float, it cannot become a shape unnoticed."""

    _complaint: str

    def __new__(cls, complaint: str) -> _GuessedCount:
        count = super().__new__(cls)
        count._complaint = complaint
        return count

    def __index__(self) -> int:
        raise UnknownValue(self._complaint)

    __int__ = __index__


class _NotingMode(DomainMode):
    values: Values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Fake tensors stand for plain ones here, whose results may be born sharded.
        subclasses = tuple(kind for kind in types if kind is not FakeTensor)
        run = functools.partial(super().__torch_dispatch__, func, subclasses, args, kwargs)
        if _context.thread.working_locally or not isinstance(func, _torch.OpOverload) or func.namespace == "prim":
            return run()
        if func.overloadpacket in _READ_INSIDE and (composite := _torch.composite_kernel(func)):
            with self:
                return composite(*args, **kwargs)
        return self.values.run_op(func, args, kwargs, run)


class _ReadingMode(TorchFunctionMode):
    """Sees what never reaches dispatch: reads from Python, and the calls that the library runs itself."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _context.thread.working_locally:
            return func(*args, **kwargs)
        if func in _READS:
            with suppress(NoValue):
                return self._values.read(func, args, kwargs, _can_guess(args[0]))
        if func in (Tensor.numpy, Tensor.__array__):
            self._values.guesses[current_site().place] = "random numbers"
            return _made_up_array(args[0])
        if func is Tensor.__deepcopy__ and type(args[0]) is FakeTensor:  # Torch would copy the storage, unseen.
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
            args = map_tensors(self._number, args[0]), *args[1:]  # They would read the memory of a tensor in a list.
        try:
            result = func(*args, **kwargs)
        except UnknownValue as error:
            if func is not Tensor.item:
                raise
            self._values.guesses[current_site().place] = 0
            return _GuessedCount(str(error))
        if ShardTensor in types and func in function_handlers:
            with _torch.no_function_handlers():
                self._values.note_call(func, args, kwargs, tensors_in(result))
        return result

    def _number(self, tensor: Tensor) -> Any:
        with self:
            return tensor.item()
