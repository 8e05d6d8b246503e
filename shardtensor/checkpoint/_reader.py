"""Reading a checkpoint's files, and finding damage in them before any of it is loaded."""

from __future__ import annotations

import io
import math
import pickle
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    LoadPlan,
    Metadata,
    ReadItem,
    TensorStorageMetadata,
)

from shardtensor._base.trees import _OpenTensorDict
from shardtensor._torch import checkpoints
from shardtensor.checkpoint._folder import INDEX, damaged, latest_save, reading

#: The library's private classes that checkpoints hold. A pickle names the module that they were in when it was made.
_OWN_CLASSES = {"_OpenTensorDict": _OpenTensorDict}


class Reader(FileSystemReader):
    """Reads the latest save in a folder. It checks each item before loading it, and names a damaged file."""

    def __init__(self, path: Path) -> None:
        self._folder, checksum = latest_save(path)
        super().__init__(self._folder)
        self._intact: set[Any] = set()
        with reading(index := self._folder / INDEX):
            if checksum not in (None, zlib.crc32(index.read_bytes())):
                raise ValueError("its CRC-32 is not the one in the manifest")
            self.index: Metadata = super().read_metadata()
            _check_tiles(self.index)
        for name, needed in checkpoints.file_sizes(self.index).items():
            file = self._folder / name
            if not file.exists():
                raise damaged(file, "it is missing")
            if (size := file.stat().st_size) < needed:
                raise damaged(file, f"it is truncated, to {size} of {needed} bytes")

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self.index

    def check(self, plan: LoadPlan) -> None:
        """Compare the checksums of the items that a plan reads."""
        for name, part in checkpoints.plans_by_file(plan, self.index).items():
            with reading(self._folder / name), (self._folder / name).open("rb") as file:
                for item in part.items:
                    place = self.index.storage_data[item.storage_index]
                    if item.storage_index not in self._intact and not place.transform_descriptors:
                        file.seek(place.offset)
                        _check_archive(file.read(place.length), item.storage_index.fqn)
                        self._intact.add(item.storage_index)

    def read_data(self, plan: Any, planner: Any) -> Any:
        self.check(plan)
        for name, part in checkpoints.plans_by_file(plan, self.index).items():
            with reading(self._folder / name):
                super().read_data(part, planner).wait()
        return super().read_data(LoadPlan([]), planner)


def _check_tiles(index: Metadata) -> None:
    """Older manifests have no checksum of the index. A tile that it has lost would be left uninitialised."""
    for name, item in index.state_dict_metadata.items():
        if not isinstance(item, TensorStorageMetadata):
            continue
        if sum(math.prod(tile.sizes) for tile in item.chunks) != math.prod(item.size):
            raise ValueError(f"the tiles of {name} do not make up its shape")


def _check_archive(data: bytes, name: str) -> None:
    """Each item is a zip archive of ``torch.save``, which writes a CRC-32 that ``torch.load`` never looks at."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        # Torch reads nothing from a member that has the attribute of a folder, and returns uninitialised memory.
        is_marked = any(member.external_attr for member in members)
        has_checksums = any(member.CRC for member in members)  # torch.serialization.set_crc32_options turns them off.
        if is_marked or (has_checksums and archive.testzip()):
            raise ValueError(f"the data of {name} does not match its CRC-32")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("shardtensor.") and name in _OWN_CLASSES:
            return _OWN_CLASSES[name]
        return super().find_class(module, name)


class Planner(DefaultLoadPlanner):
    """Loads a flat dict of items, wherever the classes in their pickles have moved since."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, pickle_module=module, weights_only=False)
