"""A copy of every value and gradient of one run, under names that a sharded and an unsharded run share."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import unserializable_hook

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.sites import is_ours, is_users, user_frame
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch.call import is_strided
from shardtensor._tensor.local import whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import groups


class Place(NamedTuple):
    #: ``blocks.3.attention (Attention)``
    module: str
    op: str
    line: str


class Name(NamedTuple):
    """One result of one call."""

    place: Place
    call: int
    position: int


#: A result, or a parameter or input in words.
Source = Name | str


def copy_of(tensor: Tensor) -> Tensor:
    """A copy of the whole tensor, on the CPU. Every rank must call it."""
    with _context.local_work(), _torch.no_function_handlers(), torch.no_grad():
        return whole(tensor).detach().to("cpu", copy=True)


class Recording(TorchFunctionMode):
    """A function mode that records the calls as the user wrote them, before the library reroutes any."""

    def __init__(self, model: nn.Module, leaves: dict[str, Tensor]) -> None:
        super().__init__()
        self.calls: Counter[Place] = Counter()
        self.values: dict[Name, Tensor] = {}
        self.gradients: dict[Source, Tensor] = {}
        #: The ops that read each tensor that has a gradient, in the order of first reads.
        self.readers: dict[Source, list[Place]] = {}
        #: Places under an adapter, which may hand the model's code other shapes than the helper that it replaces.
        self.adapted: set[Place] = set()
        self._model, self._modules = model, ["the step"]
        # The tensors are kept, so that their ids stay their own.
        self._sources: dict[int, tuple[Source, Tensor]] = {id(leaf): (name, leaf) for name, leaf in leaves.items()}

    @contextmanager
    def running(self) -> Iterator[None]:
        def enter(label: str, *_: Any) -> None:
            self._modules.append(label)

        def leave(*_: Any) -> None:
            self._modules.pop()

        with ExitStack() as hooks, self:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    label = f"{name or 'the model'} ({type(module).__name__})"
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, label), prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        op = getattr(func, "__name__", str(func))
        outputs = tensors_in(args[0] if op == "__setitem__" else result)
        if outputs and not _context.thread.working_locally and not _torch.in_backward() and not _is_librarys_call():
            frame = user_frame()
            place = Place(self._modules[-1], op, f"{frame.f_code.co_filename}:{frame.f_lineno}")
            if _is_adapted(frame):
                self.adapted.add(place)
            with _torch.no_function_handlers():
                self._note(place, tensors_in([*args, *kwargs.values()]), outputs)
        return result

    def _note(self, place: Place, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for tensor in inputs:
            if tensor.requires_grad and id(tensor) in self._sources:
                readers = self.readers.setdefault(self._sources[id(tensor)][0], [])
                readers += [place] * (place not in readers)
        self.calls[place] += 1
        for position, output in enumerate(outputs):
            name = Name(place, self.calls[place], position)
            if "empty" in place.op and not output.requires_grad:
                output.zero_()  # Its values would differ by chance.
            if output.is_leaf and id(output) in self._sources:
                continue
            self._sources[id(output)] = name, output
            # Reading a deferred product, or watching its gradient, would undo the very fusion that is to be checked.
            is_deferred = isinstance(output, ShardTensor) and output._shards.is_deferred
            if not is_deferred and is_strided(output) and not output.is_meta and not groups.is_batched(output):
                self.values[name] = copy_of(output)
                if output.requires_grad:
                    output.register_hook(unserializable_hook(functools.partial(self._note_gradient, name)))

    def _note_gradient(self, name: Name, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients[name] = copy_of(gradient)


def _is_librarys_call() -> bool:
    """Whether the library made this call, as an adapter does. The unsharded run has no such call."""
    frame = sys._getframe(2)
    while frame.f_back and not is_ours(frame.f_code.co_filename) and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "forward":  # One of torch's own layers, whoever called it.
            return False
        frame = frame.f_back
    return is_ours(frame.f_code.co_filename)


def _is_adapted(frame: FrameType) -> bool:
    return any(caller.f_globals.get("__name__", "").startswith("shard_utils.") for caller, _ in walk_stack(frame))
