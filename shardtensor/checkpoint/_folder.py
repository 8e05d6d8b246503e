"""A checkpoint on disk: a manifest, and the subfolder of ``torch.distributed.checkpoint`` that it names.

A save fills a new subfolder and then replaces the manifest, which is atomic. Until then, the old one is untouched.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, Metadata

from shardtensor._base.errors import ShardingError
from shardtensor._torch import checkpoints

MANIFEST, FORMAT, VERSION = "checkpoint.json", "shardtensor.checkpoint", 1
_INDEX = ".metadata"
_SUBFOLDER = re.compile(r"save-[0-9a-f]{32}")


class CheckpointError(ShardingError):
    """A checkpoint is missing, damaged, or does not fit what it is loaded into. Every rank raises it."""


def begin(path: Path) -> str:
    """The name of a new, empty subfolder."""
    if (path / MANIFEST).exists():
        with suppress(CheckpointError):  # What killed saves have left must not fill the disk.
            _remove_all_but(path, _current(path).name)
    (folder := path / f"save-{uuid.uuid4().hex}").mkdir(parents=True)
    return folder.name


def commit(path: Path, name: str) -> None:
    draft = path / name / MANIFEST
    with draft.open("w") as file:
        json.dump({"format": FORMAT, "version": VERSION, "folder": name}, file)
        file.flush()
        os.fsync(file.fileno())
    _flush(path / name)
    draft.replace(path / MANIFEST)
    _flush(path)
    _remove_all_but(path, name)


def _flush(folder: Path) -> None:
    """Make its list of files outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_all_but(path: Path, name: str) -> None:
    for child in path.iterdir():
        if child.name != name and _SUBFOLDER.fullmatch(child.name):
            shutil.rmtree(child, ignore_errors=True)


def _damaged(file: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {file} is damaged: {how}. Restore it, or load an earlier checkpoint.")


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _damaged(file, f"{type(error).__name__}: {error}") from error


def _current(path: Path) -> Path:
    manifest = path / MANIFEST
    if not manifest.exists():
        if (path / _INDEX).exists():  # torch.distributed.checkpoint has written it alone.
            return path
        raise CheckpointError(f"There is no finished checkpoint at {path}: it has no {MANIFEST}.")
    with _reading(manifest):
        fields = json.loads(manifest.read_text())
        kind = fields["format"], fields["version"]
        if kind == (FORMAT, VERSION):
            return path / fields["folder"]
    raise CheckpointError(
        f"{manifest} has the format {kind}, and only {FORMAT, VERSION} is known. Upgrade shardtensor."
    )


class Reader(FileSystemReader):
    """Checks the files' sizes before anything is loaded, and names a file that cannot be read."""

    def __init__(self, path: Path) -> None:
        self._folder = _current(path)
        super().__init__(self._folder)
        with _reading(self._folder / _INDEX):
            self.index: Metadata = super().read_metadata()
        for name, needed in checkpoints.file_sizes(self.index).items():
            file = self._folder / name
            if not file.exists():
                raise _damaged(file, "it is missing")
            if (size := file.stat().st_size) < needed:
                raise _damaged(file, f"it is truncated, to {size} of {needed} bytes")

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self.index

    def read_data(self, plan: Any, planner: Any) -> Any:
        for name, part in checkpoints.plans_by_file(plan, self.index).items():
            with _reading(self._folder / name):
                super().read_data(part, planner).wait()
        return super().read_data(type(plan)([]), planner)
