import torch
from transformers.models.esmfold2.protein_utils import prepare_protein_features

from shardtensor._cli.fold.fasta import Chain
from shardtensor._cli.fold.features import TOKEN_DIMS, featurise, no_bonds

ALL_RESIDUES = "ACDEFGHIKLMNPQRSTVWYX"


def chains(*sequences):
    return [Chain("A", "", sequence) for sequence in sequences]


def test_a_long_chain_built_in_pieces_matches_transformers():
    sequence = ALL_RESIDUES * 30
    features = featurise(chains(sequence))
    features["token_bonds"] = no_bonds(features["token_index"])
    torch.testing.assert_close(features, prepare_protein_features(sequence), rtol=0, atol=0)


def test_a_complex_is_its_chains_end_to_end_and_copies_share_an_entity():
    features = featurise(chains("MK", "GSW", "MK"))
    identities = {
        "asym_id": [0, 0, 1, 1, 1, 2, 2],
        "entity_id": [1, 1, 2, 2, 2, 1, 1],
        "sym_id": [0, 0, 0, 0, 0, 1, 1],
        "residue_index": [0, 1, 0, 1, 2, 0, 1],
    }
    expected = prepare_protein_features("MKGSWMK") | {key: torch.tensor([ids]) for key, ids in identities.items()}
    del expected["token_bonds"]
    torch.testing.assert_close(features, expected, rtol=0, atol=0)


def test_token_dims_names_exactly_the_dims_that_run_over_residues():
    found = {
        key: tuple(dim for dim, size in enumerate(value.shape) if size == len(ALL_RESIDUES))
        for key, value in featurise(chains(ALL_RESIDUES)).items()
    }
    assert {key: dims for key, dims in found.items() if dims} == TOKEN_DIMS
