"""Run the model over a mesh, and bring back only what is written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import shardtensor as st
from shardtensor._cli.fold.fasta import Chain
from shardtensor._cli.fold.features import TOKEN_DIMS, featurise, no_bonds
from shardtensor._cli.fold.prediction import Prediction

MAX_PAE_SIDE = 1000  # more than the picture has pixels for


def fold_sharded(
    model: Any,
    chains: Sequence[Chain],
    mesh: DeviceMesh,
    seed: int,
    samples: int | None = None,
    *,
    serial_rng: bool = False,
) -> Prediction | None:
    """Fold on a mesh of all ranks, on which ``model`` is prepared. Only rank 0 gets the result."""
    features = _features_on(model.device, chains) if dist.get_rank() == 0 else None
    features = st.scatter_sample(features, 0, mesh, dims=TOKEN_DIMS)
    torch.manual_seed(seed)
    with st.domain_parallel(mesh, serial_rng=serial_rng):
        output = model.fold(**features, token_bonds=no_bonds(features["token_index"]), num_diffusion_samples=samples)
    best = int(st.materialize(_scores(output, chains)).argmax())
    kept = st.materialize(_select(output, best), dst=0)
    return _prediction(kept, features["atom_attention_mask"], chains) if dist.get_rank() == 0 else None


def fold_plain(model: Any, chains: Sequence[Chain], seed: int, samples: int | None = None) -> Prediction:
    """The same fold in plain PyTorch, with no part of this library in its path."""
    features = _features_on(model.device, chains)
    torch.manual_seed(seed)
    output = model.fold(**features, token_bonds=no_bonds(features["token_index"]), num_diffusion_samples=samples)
    kept = _select(output, int(_scores(output, chains).argmax()))
    return _prediction(kept, features["atom_attention_mask"], chains)


def _features_on(device: torch.device, chains: Sequence[Chain]) -> dict[str, Tensor]:
    return {key: value.to(device) for key, value in featurise(chains).items()}


def _scores(output: Any, chains: Sequence[Chain]) -> Tensor:
    """A complex is ranked mostly by its interfaces."""
    return output.ptm if len(chains) == 1 else 0.8 * output.iptm + 0.2 * output.ptm


def _pae_stride(length: int) -> int:
    return math.ceil(length / MAX_PAE_SIDE)


def _select(output: Any, sample: int) -> dict[str, Tensor]:
    """Cut down while still sharded: whole, the pair-sized outputs would not fit on one rank."""
    kept = {key: output[key][sample] for key in ("sample_atom_coords", "plddt_per_atom", "plddt", "ptm", "iptm")}
    stride = _pae_stride(output.pae.shape[-1])
    return {**kept, "pae": output.pae[sample, ::stride, ::stride]}


def _prediction(kept: dict[str, Tensor], atom_mask: Tensor, chains: Sequence[Chain]) -> Prediction:
    # Copies, since saving a view would save the whole tensor behind it.
    kept = {key: value.to("cpu", torch.float32, copy=True) for key, value in kept.items()}
    real = atom_mask[0].cpu()
    return Prediction(
        coordinates=kept["sample_atom_coords"][real],
        atom_plddt=100 * kept["plddt_per_atom"][real],
        residue_plddt=100 * kept["plddt"],
        pae=kept["pae"],
        pae_stride=_pae_stride(len(kept["plddt"])),
        ptm=float(kept["ptm"]),
        iptm=float(kept["iptm"]) if len(chains) > 1 else None,
    )
