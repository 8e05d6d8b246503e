"""``protenix pred``."""

from __future__ import annotations

from functools import partial
from typing import Any

from shardtensor._cli.run.integrations.interface import Call, Integration, Runner, blanked, without
from shardtensor._cli.run.messages import notice
from shardtensor._domain.lengths import dims_like

#: It has an entry for each pair of atoms.
_ONLY_FOR_TRAINING = ("bond_mask",)
#: Guidance caches by these features' ``data_ptr()``, which a sharded tensor lacks. None of them is quadratic.
_KEYED_BY_ADDRESS = ("asym_id", "atom_to_token_idx", "ref_element", "interchain_bond_index", "pairwise_distance_")
_NEVER_WRITTEN = ("pae", "pde", "plddt", "resolved", "contact_probs")
_MATRICES = ("token_pair_pae", "token_pair_pde", "contact_probs")


def _forward(runner: Runner, _: object, model: Any, input_feature_dict: dict[str, Any], **options: Any) -> Any:
    for name in ("triangle_attention", "triangle_multiplicative"):
        if (kernel := model.configs[name]) != "torch":
            notice(f"Using shardtensor's {name} kernel in place of {kernel}'s, which needs whole tensors.")
            model.configs[name] = "torch"
    features = without(input_feature_dict, _ONLY_FOR_TRAINING)
    dims = dims_like("token_index", "atom_to_token_idx")(features)
    if model.configs.sample_diffusion.guidance.enable:
        dims = without(dims, [name for name in dims if name.startswith(_KEYED_BY_ADDRESS)])
    return runner(Call(model, features, dims, partial(_step, options)))


def _step(options: dict[str, Any], model: Any, features: dict[str, Any]) -> Any:
    prediction, labels, log = model.forward(features, **options)
    if not model.configs.need_atom_confidence:
        prediction["full_data"] = [blanked(sample, _MATRICES) for sample in prediction["full_data"]]
    return blanked(prediction, _NEVER_WRITTEN), labels, log


def _keep_on_host(_: Runner, original: object, data: Any, device: object) -> Any:
    return data


PROTENIX = Integration(
    package="protenix",
    tested_version="2.0.0",
    script="protenix",
    subcommand="pred",
    hooks={"protenix.model.protenix.Protenix.forward": _forward, "runner.inference.to_device": _keep_on_host},
    variables={"LAYERNORM_TYPE": "torch"},
)
