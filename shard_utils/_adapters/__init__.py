"""Which helpers of other libraries are wrapped, and when. No such library is imported from here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

from shard_utils._adapters import chunking, cuequivariance, natten
from shard_utils._adapters.patching import Adapter, patch
from shardtensor._base.context import on_set_up

_OPENFOLD3 = "openfold3.core.utils.chunk_utils"
_ESMFOLD = "transformers.models.esm.openfold_utils.chunk_utils"
_CUEQUIVARIANCE = "cuequivariance_torch.primitives.triangle"


def _chunk_layer(module: str, version: str, fingerprint: str) -> Adapter:
    return Adapter(module, "chunk_layer", chunking.chunk_layer, version, fingerprint, chunking.watch_layer)


def _natten(name: str, fingerprint: str) -> Adapter:
    return Adapter("natten.functional", name, natten.neighborhood_attention, "0.21.7", fingerprint)


ADAPTERS = [
    _chunk_layer("boltz.model.layers.triangular_attention.utils", "2.2.1", "e3b5e0bd29ce"),
    _chunk_layer("protenix.model.utils", "2.0.0", "18824c63caa3"),
    _chunk_layer(_OPENFOLD3, "0.5.0", "52938ad8d3e9"),
    _chunk_layer(_ESMFOLD, "5.27.1", "5c68724b5b3b"),
    Adapter(_OPENFOLD3, "ChunkSizeTuner.tune_chunk_size", chunking.largest_chunk_size, "0.5.0", "7a777e6b55e3"),
    Adapter(_ESMFOLD, "ChunkSizeTuner.tune_chunk_size", chunking.smallest_chunk_size, "5.27.1", "d9d10a92d3be"),
    Adapter(_CUEQUIVARIANCE, "triangle_attention", cuequivariance.triangle_attention, "0.14.0", "f49feacc3a35"),
    Adapter(
        _CUEQUIVARIANCE,
        "triangle_multiplicative_update",
        cuequivariance.triangle_multiplicative_update,
        "0.14.0",
        "6798c0210e4d",
    ),
    _natten("na1d", "3754bcffe7f8"),
    _natten("na2d", "324354c200b6"),
    _natten("na3d", "0d5d0a9c1e05"),
    _natten("neighborhood_attention_generic", "79f5ea40b564"),
]

#: Adapters that are in place or waiting for their module; for those in place, the way back.
_installed: dict[Adapter, Callable[[], None] | None] = {}
#: Import hooks cannot be withdrawn, so each module gets one, which does nothing once the adapters are removed.
_awaited: set[str] = set()


def install_adapters() -> None:
    for adapter in ADAPTERS:
        if adapter in _installed:
            continue
        module = sys.modules.get(adapter.module)
        _installed[adapter] = patch(adapter, module) if module else None
        if not module and adapter.module not in _awaited:
            _awaited.add(adapter.module)
            wrapt.register_post_import_hook(_on_import, adapter.module)


def _on_import(module: ModuleType) -> None:
    _awaited.discard(module.__name__)
    for adapter, undo in list(_installed.items()):
        if adapter.module == module.__name__ and not undo:
            _installed[adapter] = patch(adapter, module)


def remove_adapters() -> None:
    """Give other libraries their own helpers back, until the next ``prepare`` or ``domain_parallel``."""
    while _installed:
        if undo := _installed.popitem()[1]:
            undo()


on_set_up(install_adapters)
