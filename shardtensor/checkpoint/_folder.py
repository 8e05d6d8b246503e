"""A checkpoint on disk: a manifest, and the subfolder of ``torch.distributed.checkpoint`` that it names.

A save fills a new subfolder and then replaces the manifest, which is atomic. Until then, the old one is untouched.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from shardtensor._base.errors import ShardingError

MANIFEST, FORMAT, VERSION = "checkpoint.json", "shardtensor.checkpoint", 1
INDEX = ".metadata"
_SUBFOLDER = re.compile(r"save-[0-9a-f]{32}")


class CheckpointError(ShardingError):
    """A checkpoint is missing, damaged, or does not fit what it is loaded into. Every rank raises it."""


class Save(NamedTuple):
    """What a manifest says."""

    folder: Path
    #: Of the folder's index. Release 0.1.0 wrote none.
    checksum: int | None


def begin(path: Path) -> str:
    """The name of a new, empty subfolder."""
    replaced = _save_to_replace(path)
    if path.is_dir():  # What killed saves have left must not fill the disk.
        _remove_all_but(path, replaced and replaced.folder.name)
    (folder := path / f"save-{uuid.uuid4().hex}").mkdir(parents=True)
    return folder.name


def commit(path: Path, name: str) -> None:
    _save_to_replace(path)
    draft, checksum = path / name / MANIFEST, zlib.crc32((path / name / INDEX).read_bytes())
    with draft.open("w") as file:
        json.dump({"format": FORMAT, "version": VERSION, "folder": name, "index_crc32": checksum}, file)
        file.flush()
        os.fsync(file.fileno())
    _flush(path / name)
    draft.replace(path / MANIFEST)
    _flush(path)
    _remove_all_but(path, name)


def _save_to_replace(path: Path) -> Save | None:
    """A manifest that this version cannot read may be all that leads to someone's data, so it is never replaced."""
    try:
        return _read_manifest(path / MANIFEST) if os.path.lexists(path / MANIFEST) else None
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}\nNothing was saved, as that would overwrite it. Save to another folder, or move this one away."
        ) from None


def _flush(folder: Path) -> None:
    """Make its list of files outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_all_but(path: Path, name: str | None) -> None:
    for child in path.iterdir():
        if child.name != name and _SUBFOLDER.fullmatch(child.name):
            shutil.rmtree(child, ignore_errors=True)


def damaged(file: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {file} is damaged: {how}. Restore it, or load an earlier checkpoint.")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise damaged(file, f"{type(error).__name__}: {error}") from error


def latest_save(path: Path) -> Save:
    if (path / MANIFEST).exists():
        return _read_manifest(path / MANIFEST)
    if (path / INDEX).exists():  # torch.distributed.checkpoint has written it alone.
        return Save(path, None)
    raise CheckpointError(f"There is no finished checkpoint at {path}: it has no {MANIFEST}.")


def _read_manifest(manifest: Path) -> Save:
    with reading(manifest):
        fields = json.loads(manifest.read_bytes())
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise CheckpointError(f"{manifest} is another program's file: its format is not {FORMAT!r}.")
    if (version := fields.get("version")) != VERSION:
        raise CheckpointError(f"{manifest} has version {version}, and only {VERSION} is known. Upgrade shardtensor.")
    if not _SUBFOLDER.fullmatch(str(fields.get("folder"))):
        raise damaged(manifest, "it names no save")
    return Save(manifest.parent / fields["folder"], fields.get("index_crc32"))
