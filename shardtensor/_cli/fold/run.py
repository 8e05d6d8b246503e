"""Run the model over a mesh, one sample at a time, and bring back only what is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import shardtensor as st
from shardtensor._cli.fold.features.tensors import ALIGNMENT_FEATURES, ATOM_FEATURES, TOKEN_FEATURES, bond_matrix
from shardtensor._cli.fold.interfaces import interface_scores, tm_sums_by_chain
from shardtensor._cli.fold.language_model import language_inputs, states_on_demand
from shardtensor._cli.fold.prediction import Prediction
from shardtensor._cli.fold.settings import Settings

#: The PAE matrix goes to the host in blocks of at most this many values.
_PAE_BLOCK = 2**24

#: A prediction and its PAE matrix, in angstroms.
Sample = tuple[Prediction, np.ndarray]


@torch.no_grad()
def fold_sharded(
    model: Any, features: Mapping[str, Tensor] | None, mesh: DeviceMesh, settings: Settings, *, serial_rng: bool = False
) -> Iterator[Sample | None]:
    """Fold on a mesh of all ranks, on which ``model`` is prepared. Only rank 0 gives features and gets samples."""
    whole = None if features is None else model_inputs(model, features, model.device)
    inputs = st.scatter_sample(whole, 0, mesh, input_dims(mesh.ndim))
    del whole
    block = partial(st.domain_parallel, mesh, serial_rng=serial_rng)
    for seed in settings.seeds:
        torch.manual_seed(seed)
        with block():
            trunk = _run_trunk(model, inputs, settings.loops)
        for number in range(1, settings.samples + 1):
            yield _sample(model, trunk, inputs, features, block, settings.steps, (seed, number))
        del trunk


def fold_plain(model: Any, features: Mapping[str, Tensor], settings: Settings) -> Sample:
    """The first sample by the model's own ``fold``, with no part of this library in its path."""
    inputs = {name: value.to(model.device) for name, value in features.items()}
    inputs["token_bonds"] = bond_matrix(inputs["token_index"], inputs.pop("bonded_tokens"))
    torch.manual_seed(settings.seeds[0])
    output = model.fold(**inputs, num_loops=settings.loops, num_sampling_steps=settings.steps, num_diffusion_samples=1)
    real, by_pair = features["atom_attention_mask"][0].numpy(), _on_host(output.pair_chains_iptm[0])
    coordinates, plddt = _on_host(output.sample_atom_coords[0])[real], 100 * _on_host(output.plddt_per_atom[0])[real]
    iptm = float(output.iptm) if len(by_pair) > 1 else None
    prediction = Prediction(settings.seeds[0], 1, coordinates, plddt, float(output.ptm), iptm, by_pair)
    return prediction, _on_host(output.pae[0])


def model_inputs(model: Any, features: Mapping[str, Tensor], device: torch.device) -> dict[str, Any]:
    tensors = {**features, **language_inputs(features, model.config.esmc_config)}
    on_device = {name: value.to(device) for name, value in tensors.items()}
    return {**on_device, "chain_count": int(features["asym_id"].max()) + 1}


def input_dims(mesh_axes: int) -> dict[str, Any]:
    """Tokens follow the rows of the pair tensor. Alignments, atoms and the language model use all ranks."""
    return {
        **dict.fromkeys(TOKEN_FEATURES, (1,)),
        **dict.fromkeys(ALIGNMENT_FEATURES, [Shard(2)] * mesh_axes),
        **dict.fromkeys((*ATOM_FEATURES, "words", "chains", "places"), [Shard(1)] * mesh_axes),
    }


def fold_once(model: Any, inputs: Mapping[str, Any], settings: Settings) -> dict[str, Tensor]:
    """All that the devices do for one sample. Later samples and seeds need no more memory."""
    return _draw_and_score(model, _run_trunk(model, inputs, settings.loops), inputs, settings.steps)


def _run_trunk(model: Any, inputs: Mapping[str, Any], loops: int) -> dict[str, Any]:
    from transformers.models.esmfold2.modeling_esmfold2 import EsmFold2AtomInputs

    named = [name for name in (*TOKEN_FEATURES, *ALIGNMENT_FEATURES) if name not in ("distogram_atom_idx", "input_ids")]
    with states_on_demand(model, inputs, inputs["mol_type"]) as states:
        trunk = model(
            **{name: inputs[name] for name in named},
            atom_inputs=EsmFold2AtomInputs(**{name: inputs[name] for name in ATOM_FEATURES}),
            token_bonds=bond_matrix(inputs["token_index"], inputs["bonded_tokens"]),
            lm_hidden_states=states,
            num_loops=loops,
        )
    return {name: value for name, value in trunk.items() if name != "distogram_logits"}


def _sample(
    model: Any,
    trunk: Mapping[str, Any],
    inputs: Mapping[str, Any],
    features: Mapping[str, Tensor] | None,
    block: Callable[[], AbstractContextManager[None]],
    steps: int,
    identity: tuple[int, int],
) -> Sample | None:
    with block():
        outputs = _draw_and_score(model, trunk, inputs, steps)
    pae = _collect_rows(outputs.pop("pae"))
    whole = st.materialize(outputs, dst=0)
    if features is None:
        return None
    real = features["atom_attention_mask"][0].numpy()
    coordinates, plddt = _on_host(whole["coordinates"])[real], 100 * _on_host(whole["plddt"])[real]
    iptm, by_pair = interface_scores(_on_host(whole["tm_sums"]), features["asym_id"][0].numpy())
    return Prediction(*identity, coordinates, plddt, float(whole["ptm"]), iptm, by_pair), pae


def _draw_and_score(model: Any, trunk: Mapping[str, Any], inputs: Mapping[str, Any], steps: int) -> dict[str, Tensor]:
    """What ``model.fold`` does after the trunk, for one sample: it would hold a pair tensor for each."""
    shared = {
        "single_inputs": trunk["single_inputs"],
        "relative_position_encoding": trunk["relative_position_encoding"],
        "attention_mask": inputs["attention_mask"],
    }
    atoms = trunk["atom_inputs"]
    coordinates = model._sample_structure(
        **shared, pair_trunk=trunk["pair_states"], atom_inputs=atoms, num_sampling_steps=steps
    )
    scores = model.confidence_head(
        **shared,
        pair_states=trunk["pair_states"],
        token_bonds_encoding=trunk["token_bonds_encoding"],
        predicted_coords=coordinates,
        distogram_atom_idx=inputs["distogram_atom_idx"],
        atom_to_token=atoms.atom_to_token,
        atom_attention_mask=atoms.atom_attention_mask,
        mol_type=inputs["mol_type"],
        # Chains enter only its interface scores, which it would work out one pair of chains at a time.
        asym_id=torch.zeros_like(inputs["asym_id"]),
    )
    return {
        "coordinates": coordinates[0],
        "plddt": scores["plddt_per_atom"][0],
        "ptm": scores["ptm"][0],
        "pae": scores["pae"][0],
        "tm_sums": tm_sums_by_chain(scores["pae_logits"], inputs["asym_id"], inputs["chain_count"]),
    }


def _collect_rows(matrix: Tensor) -> np.ndarray:
    """The matrix in rank 0's host memory, and an empty one elsewhere. Its device never holds more than a share."""
    side = len(matrix)
    step = max(1, min(math.ceil(side / dist.get_world_size()), _PAE_BLOCK // side))
    whole = np.empty((side if dist.get_rank() == 0 else 0, side), dtype=np.float32)
    for start in range(0, side, step):
        rows = st.materialize(matrix[start : start + step], dst=0)
        if len(whole):
            whole[start : start + step] = _on_host(rows)
    return whole


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32).numpy()
