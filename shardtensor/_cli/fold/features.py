"""ESMFold2's inputs for a complex, in memory that is linear in its length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from shardtensor._cli.fold.fasta import Chain

#: The dim of each feature that runs over residues. The other features run over atoms.
TOKEN_DIMS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("token_index", "residue_index", "asym_id", "sym_id", "entity_id", "mol_type"), (1,)),
    **dict.fromkeys(("res_type", "input_ids", "attention_mask", "distogram_atom_idx", "deletion_mean"), (1,)),
    **dict.fromkeys(("msa", "msa_attention_mask", "has_deletion", "deletion_value"), (2,)),
}

_PIECE = 256  # residues featurised at once: transformers allocates a square of bonds for each call
_ATOM_MULTIPLE = 32  # transformers pads the atoms to this


def entity_ids(chains: Sequence[Chain]) -> dict[str, int]:
    """A number, from 1, for each distinct sequence."""
    return {sequence: number for number, sequence in enumerate(dict.fromkeys(c.sequence for c in chains), 1)}


def featurise(chains: Sequence[Chain]) -> dict[str, Tensor]:
    """Every input of ``EsmFold2Model.fold`` but ``token_bonds``, for which see :func:`no_bonds`."""
    from transformers.models.esmfold2.protein_utils import prepare_protein_features

    entities = entity_ids(chains)
    copies: Counter[str] = Counter()
    pieces = []
    tokens = atoms = 0
    for asym_id, chain in enumerate(chains):
        for start in range(0, len(chain.sequence), _PIECE):
            piece = prepare_protein_features(chain.sequence[start : start + _PIECE])
            del piece["token_bonds"]
            real_atoms = int(piece["atom_attention_mask"].sum())
            piece = {key: value if key in TOKEN_DIMS else value[:, :real_atoms] for key, value in piece.items()}
            piece["asym_id"].fill_(asym_id)
            piece["entity_id"].fill_(entities[chain.sequence])
            piece["sym_id"].fill_(copies[chain.sequence])
            piece["residue_index"] += start
            piece["distogram_atom_idx"] += atoms
            for key in ("token_index", "atom_to_token", "ref_space_uid"):
                piece[key] += tokens
            pieces.append(piece)
            tokens += piece["token_index"].shape[1]
            atoms += real_atoms
        copies[chain.sequence] += 1

    features = {}
    for key, first in pieces[0].items():
        values = [piece[key] for piece in pieces]
        if key not in TOKEN_DIMS:
            values.append(first.new_zeros(1, -atoms % _ATOM_MULTIPLE, *first.shape[2:]))
        features[key] = torch.cat(values, dim=TOKEN_DIMS.get(key, (1,))[0])
    return features


def no_bonds(token_index: Tensor) -> Tensor:
    """``token_bonds`` for plain chains. As an outer sum, it is born tiled when ``token_index`` is sharded."""
    zeros = torch.zeros_like(token_index, dtype=torch.float32)
    return (zeros[:, :, None] + zeros[:, None, :]).unsqueeze(-1)
