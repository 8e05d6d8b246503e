"""``run_openfold predict``. Its confidence scores are computed with the structure, while the logits are sharded."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from shardtensor._cli.run.integrations import lightning
from shardtensor._cli.run.integrations.interface import Call, Integration, Runner, blanked
from shardtensor._cli.run.messages import notice
from shardtensor._domain.lengths import dims_like

_KERNELS = ("use_triton_triangle_kernels", "use_cueq_triangle_kernels", "use_deepspeed_evo_attention", "use_lma")
_OFFLOADS = ("template_module", "msa_module", "confidence_heads")


def _forward(runner: Runner, _: object, module: Any, batch: dict[str, Any]) -> Any:
    memory = module.model.settings.memory.eval
    for settings, names, prefix in ((memory, _KERNELS, ""), (memory.offload_inference, _OFFLOADS, "offload of ")):
        for name in filter(settings.get, names):
            notice(f"Switching off OpenFold3's {prefix}{name}, which is made for whole tensors.")
            settings[name] = False
    writer = next(each for each in module.trainer.callbacks if hasattr(each, "write_latent_outputs"))
    step = partial(_step, writer.write_features, writer.write_latent_outputs, writer.write_full_confidence_scores)
    return runner(Call(module, batch, dims_like("token_mask", "atom_mask"), step))


def _step(writes_features: bool, writes_latents: bool, writes_matrices: bool, module: Any, batch: Any) -> Any:
    batch, outputs = module.forward(batch)
    scores = module._compute_confidence_scores(batch, outputs)
    if not writes_features:
        batch = {name: value for name, value in batch.items() if not isinstance(value, Tensor)}
    if not writes_latents:
        outputs = {"atom_positions_predicted": outputs["atom_positions_predicted"]}
        scores = scores if writes_matrices else blanked(scores, ("pae", "pde"))
    return batch, outputs | {"confidence_scores": scores}


def _scores(_: Runner, original: object, module: object, batch: object, outputs: dict[str, Any]) -> Any:
    return outputs["confidence_scores"]


_MODULE = "openfold3.projects.of3_all_atom.runner.OpenFold3AllAtom"

OPENFOLD3 = Integration(
    package="openfold3",
    tested_version="0.5.0",
    script="run_openfold",
    subcommand="predict",
    hooks={f"{_MODULE}.forward": _forward, f"{_MODULE}._compute_confidence_scores": _scores, **lightning.HOOKS},
)
