"""Where the user's code is, and which op it has asked for."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from types import FrameType
from typing import NamedTuple

import torch

from shardtensor._torch import groups

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = tuple(os.path.join(folder, "") for folder in (_PACKAGE, os.path.join(os.path.dirname(_PACKAGE), "shard_utils")))
_PASSED_THROUGH = (os.path.join(os.path.dirname(torch.__file__), ""), contextlib.__file__)
#: The files that torch.compile writes, whose names differ between ranks.
_GENERATED = re.compile(r"^<eval_with_key|/c[a-z2-7]{51}\.py$")
_HANDLERS = ("__torch_function__", "__torch_dispatch__")


class Site(NamedTuple):
    op: str
    file: str
    line: int
    function: str
    #: Whether it is a call such as ``scatter_sample``, which ranks may well make from different lines.
    is_explicit: bool = False

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    @property
    def short_place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def signature(self) -> str:
        """The op and its line, without the folder, which may differ between nodes."""
        return self.op if self.is_explicit else f"{self.op} at {self.short_place}"

    def __str__(self) -> str:
        return f"{self.op} at {self.place}"


@functools.cache
def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith(_OURS + _PASSED_THROUGH) and not _GENERATED.search(file)


def user_frame(frame: FrameType | None = None) -> FrameType:
    """The innermost frame that belongs to neither torch nor this library."""
    frame = frame or sys._getframe(1)
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def main_thread_frame() -> FrameType:
    return user_frame(sys._current_frames().get(threading.main_thread().ident or 0))


def current_site() -> Site:
    """The user's line, and the outermost op or library function that it led to."""
    frame, handler, entry = sys._getframe(1), None, ""
    while caller := frame.f_back:
        if is_ours((code := frame.f_code).co_filename):
            entry = code.co_name
            if entry in _HANDLERS:
                handler = frame
        elif is_users(code.co_filename):
            break
        frame = caller
    op = getattr(handler.f_locals.get("func"), "__name__", entry).partition(".")[0] if handler else entry
    node = groups.current_node()
    if node and (not handler or handler.f_code.co_name == "__torch_dispatch__" or op in ("backward", "grad")):
        op = node.name().rpartition("::")[2]
        # On an accelerator backward has threads of its own, and the user's line is on the thread that waits for them.
        frame = frame if is_users(frame.f_code.co_filename) else main_thread_frame()
    return Site(op, frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, not handler and not node)
