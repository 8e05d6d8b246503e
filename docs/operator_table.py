"""Generates the list of sharded and gathered ops from the registry."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import torch

import shardtensor  # noqa: F401  (it fills the registry)
from shardtensor import _torch
from shardtensor._dispatch import registry
from shardtensor._dispatch.variants import functional_op

SHARDED, VIEW, GATHERED = "Sharded", "Views", "Gathered"
MEANINGS = {
    SHARDED: "These work on any cuts.",
    VIEW: "These never communicate when the view is made.",
    GATHERED: "These gather their operands. The result is right, and a large gather warns.",
}


def _kind(op: _torch.OpOverload) -> str:
    if op in registry.views:
        return VIEW
    if op in registry.rules or op in registry.handlers or op in registry.user_handlers:
        return SHARDED
    functional = functional_op(op) if _torch.schema(op).is_mutable else None
    return _kind(functional) if functional else GATHERED


def write_table(path: Path) -> None:
    kinds = defaultdict(set)
    for op in _torch.all_aten_ops():
        name, arguments = op.overloadpacket.__name__, _torch.schema(op).arguments
        takes_tensor = any("Tensor" in str(argument.type) and not argument.is_out for argument in arguments)
        is_listed = takes_tensor and not _torch.composite_kernel(op) and not any(arg.is_out for arg in arguments)
        if is_listed and torch.Tag.generated not in op.tags and (_kind(op) != GATHERED or not name.startswith("_")):
            kinds[name].add(_kind(op))
    lines = []
    for kind, meaning in MEANINGS.items():
        best = [name for name, found in kinds.items() if min(found, key=list(MEANINGS).index) == kind]
        names = [f"`{name}`" + "\\*" * (kind != GATHERED and GATHERED in kinds[name]) for name in best]
        lines += [f"## {kind}", "", meaning, "", ", ".join(names), ""]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines))
