"""``boltz predict``. Its structure model and its affinity model are of one class."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from shardtensor._cli.run.integrations import lightning
from shardtensor._cli.run.integrations.interface import Call, Integration, Runner, blanked, without
from shardtensor._cli.run.messages import notice
from shardtensor._domain.lengths import dims_like

_ONLY_FOR_TRAINING = ("disto_target", "r_set_to_rep_atom", "token_to_center_atom")
_NEVER_WRITTEN = ("pdistogram", "pae_logits", "pde_logits")


def _forward(runner: Runner, _: object, model: Any, feats: dict[str, Any], **options: Any) -> Any:
    if model.use_kernels:
        notice("Using shardtensor's triangle kernels in place of cuEquivariance's, which need whole tensors.")
        model.use_kernels = False
    writes_embeddings = any(getattr(callback, "write_embeddings", False) for callback in model.trainer.callbacks)
    step = partial(_step, options, _NEVER_WRITTEN if writes_embeddings else (*_NEVER_WRITTEN, "s", "z"))
    return runner(Call(model, without(feats, _ONLY_FOR_TRAINING), dims_like("token_pad_mask", "atom_pad_mask"), step))


def _step(options: dict[str, Any], unwritten: Collection[str], model: Any, feats: dict[str, Any]) -> Any:
    return blanked(model.forward(feats, **options), unwritten)


BOLTZ = Integration(
    package="boltz",
    tested_version="2.2.1",
    script="boltz",
    subcommand="predict",
    hooks={
        "boltz.model.models.boltz1.Boltz1.forward": _forward,
        "boltz.model.models.boltz2.Boltz2.forward": _forward,
        **lightning.HOOKS,
    },
)
