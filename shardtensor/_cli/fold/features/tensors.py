"""ESMFold2's inputs for a complex, in memory that is linear in its length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardtensor._cli.fold.features.assembly import Assembly, Chain, Residue
from shardtensor._cli.fold.features.components import Atom, atomic_numbers
from shardtensor._cli.fold.features.pairing import NO_ROW, pair_rows
from shardtensor._cli.fold.inputs.description import Alignment

TOKEN_FEATURES = (
    *("token_index", "residue_index", "asym_id", "sym_id", "entity_id", "mol_type", "res_type", "input_ids"),
    *("distogram_atom_idx", "attention_mask", "deletion_mean"),
)
ATOM_FEATURES = (
    *("ref_pos", "ref_charge", "ref_element", "ref_atom_name_chars", "ref_space_uid", "atom_to_token"),
    "atom_attention_mask",
)
ALIGNMENT_FEATURES = ("msa", "msa_attention_mask", "has_deletion", "deletion_value")

# The model's vocabularies.
MOLECULE_TYPES = {"protein": 0, "dna": 1, "rna": 2, "ligand": 3}
_GAP_TYPE, _UNKNOWN_TYPE = 1, 22
_NUCLEOTIDE_TYPES = dict(zip(("A", "G", "C", "U", "N", "DA", "DG", "DC", "DT", "DN"), itertools.count(23)))
_NOT_AN_AMINO_ACID = 24  # for the language model
_ATOM_MULTIPLE = 32


def featurise(assembly: Assembly, alignments: Sequence[Alignment | None], rows: int, seed: int) -> dict[str, Tensor]:
    """Every input of ``EsmFold2Model.fold``, but with ``bonded_tokens`` for ``token_bonds``: see :func:`bond_matrix`.

    ``alignments`` has an item for each chain. Of more than ``rows`` rows, the seed draws those that are kept.
    """
    features = _token_features(assembly) | _atom_features(assembly)
    features |= _alignment_features(assembly, alignments, features["res_type"], rows, seed)
    features["bonded_tokens"] = torch.tensor(sorted(set(_bonded_tokens(assembly))), dtype=torch.int64).view(-1, 2)
    return {name: value[None] for name, value in features.items()}


def bond_matrix(token_index: Tensor, bonded_tokens: Tensor) -> Tensor:
    """``token_bonds``. As an outer sum, it is born tiled when ``token_index`` is sharded."""
    zeros = torch.zeros_like(token_index, dtype=torch.float32)
    matrix = zeros[:, :, None] + zeros[:, None, :]
    if bonded_tokens.numel():
        pairs = bonded_tokens[0]
        matrix[:, pairs.flatten(), pairs.flip(1).flatten()] = torch.ones((), device=pairs.device)
    return matrix.unsqueeze(-1)


def _token_features(assembly: Assembly) -> dict[str, Tensor]:
    tokens = []
    for number, chain in enumerate(assembly.chains):
        identity = (number, chain.copy, chain.entity, MOLECULE_TYPES[chain.molecule.kind])
        for residue in chain.residues:
            for offset in [_central_atom(residue)] if residue.is_standard else range(residue.tokens):
                place = (residue.token_at(offset), residue.number - 1)
                tokens.append((*place, *identity, *_vocabulary_ids(chain, residue), residue.first_atom + offset))
    columns = torch.tensor(tokens).T.contiguous()
    features = dict(zip(TOKEN_FEATURES, columns, strict=False))
    return features | {"attention_mask": torch.ones(assembly.tokens, dtype=torch.bool)}


def _vocabulary_ids(chain: Chain, residue: Residue) -> tuple[int, int]:
    """A token's type for the folding model, and for the language model."""
    from transformers.models.esmfold2.protein_utils import ESM_PROTEIN_VOCAB, PROTEIN_RESIDUE_TO_RES_TYPE

    code = residue.component.code
    if not residue.is_standard or code == "UNK":
        return _UNKNOWN_TYPE, _NOT_AN_AMINO_ACID
    if chain.molecule.kind == "protein":
        return PROTEIN_RESIDUE_TO_RES_TYPE[code], ESM_PROTEIN_VOCAB[chain.molecule.sequence[residue.number - 1]]
    return _NUCLEOTIDE_TYPES[code], _NOT_AN_AMINO_ACID


def _central_atom(residue: Residue) -> int:
    """The atom that stands for a standard residue in distances."""
    is_purine = residue.component.code in ("A", "G", "DA", "DG")
    offsets = map(residue.offset_of, ("CB", "CA", "C4" if is_purine else "C2", "C1'"))
    return next((offset for offset in offsets if offset is not None), 0)


def _atom_features(assembly: Assembly) -> dict[str, Tensor]:
    atoms: list[Atom] = []
    groups: list[int] = []
    tokens: list[int] = []
    for group, (chain, residue) in enumerate(assembly.residues()):
        own = residue.component.atoms
        is_cap = chain.molecule.kind == "protein" and len(own) == 1  # such as NH2, which has no shape
        atoms += [own[0]._replace(position=(0.0, 0.0, 0.0))] if is_cap else own
        groups += [group] * len(own)
        tokens += map(residue.token_at, range(len(own)))
    names = "".join(atom.name.ljust(4)[:4] for atom in atoms).upper().encode("ascii", "replace")
    features = {
        "ref_pos": torch.tensor([atom.position for atom in atoms], dtype=torch.float32),
        "ref_charge": torch.tensor([atom.charge for atom in atoms]).to(torch.int8),
        "ref_element": torch.tensor([atomic_numbers()[atom.element] for atom in atoms]),
        "ref_atom_name_chars": (torch.tensor(list(names)).view(-1, 4) - 32).clamp(0, 63),
        "ref_space_uid": torch.tensor(groups),
        "atom_to_token": torch.tensor(tokens),
        "atom_attention_mask": torch.ones(len(atoms), dtype=torch.bool),
    }
    padding = -len(atoms) % _ATOM_MULTIPLE
    return {name: torch.cat([value, value.new_zeros(padding, *value.shape[1:])]) for name, value in features.items()}


def _bonded_tokens(assembly: Assembly) -> Iterator[tuple[int, int]]:
    pairs = [(a.residue.token_at(a.offset), b.residue.token_at(b.offset)) for a, b in assembly.bonds]
    for _, residue in assembly.residues():
        if not residue.is_standard:
            tokens = {atom.name: residue.token_at(offset) for offset, atom in enumerate(residue.component.atoms)}
            pairs += [(tokens[a], tokens[b]) for a, b, _ in residue.component.bonds if a in tokens and b in tokens]
    # Of a backbone's bonds, the model is told only the peptide bonds beside a modified or unknown residue.
    for chain in assembly.chains:
        for before, after in itertools.pairwise(chain.residues if chain.molecule.kind == "protein" else ()):
            if any(not each.is_standard or each.component.code == "UNK" for each in (before, after)):
                pairs.append((before.token_at(before.offset_of("C") or 0), after.token_at(after.offset_of("N") or 0)))
    return ((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])


def _alignment_features(
    assembly: Assembly, alignments: Sequence[Alignment | None], res_type: Tensor, rows: int, seed: int
) -> dict[str, Tensor]:
    table = pair_rows([alignment.keys if alignment else [None] for alignment in alignments])
    drawn = np.random.default_rng(seed).permutation(len(table) - 1)[: rows - 1] + 1
    kept = np.concatenate([[0], np.sort(drawn)])
    types = np.full((len(kept), assembly.tokens), _GAP_TYPE, dtype=np.uint8)
    types[0] = res_type.numpy()
    values = np.zeros(types.shape, dtype=np.float32)
    means = np.zeros(assembly.tokens, dtype=np.float32)
    letter_types = _letter_types()
    for chain, alignment, picks in zip(assembly.chains, alignments, table.T, strict=True):
        if chain.molecule.kind != "protein":
            continue
        columns = np.repeat(np.arange(len(chain.residues)), [residue.tokens for residue in chain.residues])
        span = slice(chain.residues[0].first_token, chain.residues[0].first_token + len(columns))
        if alignment is None:
            types[0, span] = letter_types[np.frombuffer(chain.molecule.sequence.encode(), np.uint8)][columns]
            continue
        places = np.flatnonzero(picks[kept] != NO_ROW)
        types[places, span] = letter_types[alignment.letters[picks[kept][places]]][:, columns]
        values[places, span] = _squashed(alignment.deletions[picks[kept][places]])[:, columns]
        # Over all rows, not only those that are kept.
        totals = _squashed(alignment.deletions[picks[picks != NO_ROW]]).sum(axis=0, dtype=np.float64)
        means[span] = totals[columns] / len(table)
    return {
        "msa": torch.from_numpy(types).long(),
        "msa_attention_mask": torch.ones(types.shape, dtype=torch.bool),
        "has_deletion": torch.from_numpy(values > 0),
        "deletion_value": torch.from_numpy(values),
        "deletion_mean": torch.from_numpy(means),
    }


def _squashed(deletions: np.ndarray) -> np.ndarray:
    """Biohub's builder multiplies by pi / 2, where AlphaFold divides."""
    return np.asarray(math.pi / 2 * np.arctan(deletions.astype(np.float32) / 3))


def _letter_types() -> np.ndarray:
    """The residue type for each ASCII code in an alignment."""
    from transformers.models.esmfold2.protein_utils import PROTEIN_1TO3, PROTEIN_RESIDUE_TO_RES_TYPE

    types = np.full(256, _UNKNOWN_TYPE, dtype=np.uint8)
    types[ord("-")] = _GAP_TYPE
    for letter, code in PROTEIN_1TO3.items():
        types[ord(letter)] = PROTEIN_RESIDUE_TO_RES_TYPE.get(code, _UNKNOWN_TYPE)
    return types
