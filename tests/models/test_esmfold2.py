"""The unmodified ESMFold2 of transformers, small but with every stage."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardtensor as st
from shardtensor._cli.fold.model import demo_model
from shardtensor.testing import Sharded
from tests.meter import meter
from tests.samples import collectives, randn, scattered

UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"
PER_TOKEN = (
    "token_index residue_index asym_id sym_id entity_id mol_type res_type input_ids "
    "attention_mask distogram_atom_idx deletion_mean"
)
DIMS = {
    **dict.fromkeys(PER_TOKEN.split(), (1,)),
    **dict.fromkeys(("msa", "msa_attention_mask", "has_deletion", "deletion_value"), (2,)),
    "token_bonds": (1, 2),
}


def features(length, batch=1):
    """Two chains, a cross-link and a padded end."""
    from transformers.models.esmfold2.protein_utils import prepare_protein_features

    sample = prepare_protein_features((UBIQUITIN * 3)[:length])
    sample["asym_id"][:, length // 2 :] = 1
    sample["token_bonds"][:, 0, length // 2] = sample["token_bonds"][:, length // 2, 0] = 1
    sample["attention_mask"][:, -1] = sample["msa_attention_mask"][:, :, -1] = False
    sample["atom_attention_mask"] &= sample["atom_to_token"] < length - 1
    return {key: value.repeat_interleave(batch, 0) for key, value in sample.items()}


def fold(model, sample):
    torch.manual_seed(1)
    return dict(model.fold(**sample, num_sampling_steps=3))


@pytest.mark.parametrize(
    ("shape", "length", "batch"),
    [((1,), 13, 1), ((3,), 65, 1), pytest.param((2, 3), 67, 1, marks=pytest.mark.sweep), ((2, 2), 17, 2), ((5,), 4, 1)],
)
def test_fold_matches_serial_and_gathers_nothing(ranks, shape, length, batch):
    expected = fold(demo_model(), features(length, batch))

    def body(mesh):
        model = st.prepare(demo_model(), mesh)
        sample = st.scatter_sample(features(length, batch) if dist.get_rank() == 0 else None, 0, mesh, DIMS)
        with st.domain_parallel(mesh, strict=True, serial_rng=True):
            result = fold(model, sample)
        for name in ("distogram_logits", "pae_logits", "pde"):
            assert result[name].placements == (Shard(1), Shard(2))[: mesh.ndim], name
        assert_close(st.materialize(result), expected, rtol=1e-3, atol=2e-3)

    ranks.run(body, shape)


def test_a_rank_holds_its_share_of_the_memory(ranks):
    def body(mesh):
        model, sample = demo_model(), features(150)
        with meter() as serial:
            if dist.get_rank() == 0:
                fold(model, sample)
        sample = st.scatter_sample(sample, 0, mesh, DIMS)
        with meter() as sharded, st.domain_parallel(mesh), warnings.catch_warnings():
            warnings.simplefilter("error", st.GatherWarning)
            fold(model, sample)
        return serial.peak, sharded.peak

    serial, sharded = zip(*ranks.run(body, (2, 2)), strict=True)
    assert 4 * max(sharded) < 1.25 * serial[0]


@pytest.mark.parametrize("cuts", [[(1, [30, 0, 37])], [(1, [1, 66]), (2, [40, 27])]])
def test_trunk_gradients(ranks, cuts):
    trunk = demo_model().folding_trunk
    pair, mask = Sharded(randn(1, 67, 67, 64).float(), *cuts), Sharded(randn(1, 67, 67) > -1, *cuts)
    ranks.assert_matches_serial(trunk, pair, mask, strict=True, stays_sharded=True, rtol=1e-3, atol=5e-3)


def test_the_chunk_loops_cost_no_collectives(ranks):
    def body(mesh):
        trunk, z, costs = demo_model().folding_trunk, scattered(mesh, 1, 70, 70, 64).requires_grad_(), []
        for rows in (None, 8):
            for module in trunk.modules():
                module.chunk_size = rows
            with collectives() as sent:
                trunk(z).sum().backward()
            costs.append(sent)
        return costs

    for unchunked, chunked in ranks.run(body, (2, 2)):
        assert sorted(chunked) == sorted(unchunked)
