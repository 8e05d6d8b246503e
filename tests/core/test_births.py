"""Pair tensors are born tiled, rows first, however they are made."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardtensor as st
from tests.meter import meter
from tests.samples import collectives, scattered

L = 61

FROM_TOKENS = {
    "sum": lambda s: s[:, :, None] + s[:, None],
    "sum, columns first": lambda s: s[:, None] + s[:, :, None, :1],
    "distances": lambda s: torch.cdist(s, s),
    "exact distances": lambda s: torch.cdist(s, s, compute_mode="donot_use_mm_for_euclid_dist"),
    "logits": lambda s: s @ s.mT,
    "einsum": lambda s: torch.einsum("bic,bjc->bij", s, s),
    "repeat": lambda s: s[:, :, None].repeat(1, 1, L, 1),
    "expand": lambda s: s[:, :, None].expand(-1, -1, L, -1).contiguous(),
    "new_zeros": lambda s: s.new_zeros(1, L, L, 8),
    "after a gather": lambda s: (lambda t: t[:, :, None] - t[:, None])(s[s.isfinite()].view(1, L, -1)),
}
FROM_NOTHING = {
    "zeros": lambda: torch.zeros(1, L, L, 8),
    "full": lambda: torch.full((1, L, L), 3),
    "eye": lambda: torch.eye(L)[None],
    "random": lambda: torch.randn(1, L, L, 8),
    "random integers": lambda: torch.randint(3, 9, (1, L, L)),
    "relative positions": lambda: torch.arange(L)[None, :, None] - torch.arange(L),
    "product": lambda: torch.ones(1, L, 4) @ torch.ones(1, 4, L),
    "method of a plain tensor": lambda: torch.ones(2).new_ones(1, L, L),
    "long but unknown length": lambda: torch.ones(1, 600, 600),
}


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
@pytest.mark.parametrize("name", FROM_TOKENS)
def test_from_sharded_tokens(ranks, shape, name):
    def body(mesh):
        s = scattered(mesh, 1, L, 4, dims=(1,), dtype=torch.float64)
        with meter() as reading:
            z = FROM_TOKENS[name](s)
        assert z.placements == (Shard(1), Shard(2))[: mesh.ndim]
        assert reading.largest < 1.2 * z.nbytes / mesh.size()
        assert_close(z.full_tensor(), FROM_TOKENS[name](s.full_tensor()), atol=1e-6, rtol=0)

    ranks.run(body, shape)


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize("name", FROM_NOTHING)
def test_from_no_sharded_input(ranks, name, mode):
    def body(mesh):
        scattered(mesh, 1, L, dims=(1,))
        torch.manual_seed(0)
        expected = FROM_NOTHING[name]()
        torch.manual_seed(0)
        with st.domain_parallel(mesh, serial_rng=True), getattr(torch, mode)():
            z = FROM_NOTHING[name]()
        assert z.placements == (Shard(1), Shard(2))
        assert_close(z.full_tensor(), expected)

    ranks.run(body, (2, 2))


def test_an_earlier_sample_as_long_as_a_layer_is_wide_does_not_get_channels_sharded(ranks):
    def body(mesh):
        scattered(mesh, 1, 128, dims=(1,))
        s = scattered(mesh, 1, L, 128, dims=(1,))
        with st.domain_parallel(mesh):
            assert type(torch.zeros(1, L, 128)) is torch.Tensor
            assert (
                (s[:, :, None] + s[:, None]).placements == torch.zeros(1, L, L, 128).placements == (Shard(1), Shard(2))
            )

    ranks.run(body, (2, 2))


def test_a_small_summary_is_replicated_even_if_a_sample_was_as_short(ranks):
    def body(mesh):
        scattered(mesh, 1, 3, dims=(1,))
        points = scattered(mesh, 1, L, 3, dims=(1,))
        return (points.mT @ points).spec.describe()

    assert set(ranks.run(body, (2, 2))) == {"replicated"}


def test_small_and_linear_tensors_stay_plain(ranks):
    def body(mesh):
        scattered(mesh, 1, L, dims=(1,))
        with st.domain_parallel(mesh):
            made = torch.zeros(3, 3), torch.zeros(1, L, 8), F.linear(torch.ones(L, 8), torch.ones(32, 8))
        return {type(tensor) for tensor in (*made, torch.zeros(L, L))}

    assert ranks.run(body, (2,)) == [{torch.Tensor}] * 2


def test_a_pair_born_from_parameters_gives_them_plain_gradients(ranks):
    def body(mesh):
        scattered(mesh, 1, L, dims=(1,))
        position = torch.linspace(0, 1, L, requires_grad=True)
        (expected,) = torch.autograd.grad((position[:, None] * position.cos()).sin().sum(), position)
        with st.domain_parallel(mesh):
            z = position[:, None] * position.cos()
            z.sin().sum().backward()
        assert isinstance(z, st.ShardTensor) and type(position.grad) is torch.Tensor
        assert_close(position.grad, expected)

    ranks.run(body, (2, 2))


def test_a_product_of_unequal_dims_follows_the_one_that_is_already_cut(ranks):
    def body(mesh):
        scattered(mesh, 1, L, 2, dims=(1,))
        windows, tokens = scattered(mesh, 1, 9, 8, dims=(1,)), torch.ones(1, L, 1)
        with collectives() as sent:
            product = tokens[:, :, None] * windows[:, None]
        assert product.placements == (Shard(2),) and not sent

    ranks.run(body, (3,))


def test_a_buffer_for_half_of_the_columns_is_tiled(ranks):
    def body(mesh):
        z = scattered(mesh, 1, L, L, 8)
        assert z.new_zeros(1, L, L // 2, 8).placements == (Shard(1), Shard(2))

    ranks.run(body, (2, 3))


def pooled_with_a_slot_for_padding(atoms, owners):
    return torch.zeros(1, L + 1, 4400).scatter_add_(1, owners[..., None].expand(atoms.shape), atoms)


def written_into_flattened_samples(atoms, owners):
    rows = owners[:, :, None].expand(40, -1, 64).reshape(-1, 64).float()
    buffer = torch.empty(rows.shape)
    buffer[:] = rows
    return buffer


@pytest.mark.parametrize("fill", [pooled_with_a_slot_for_padding, written_into_flattened_samples])
def test_a_large_buffer_for_tokens_or_atoms_can_be_written_to(ranks, fill):
    sample = {"tokens": torch.zeros(1, L), "atoms": torch.randn(1, 131, 4400), "owners": torch.arange(131)[None] // 3}

    def body(mesh):
        ours = st.scatter_sample(sample, 0, mesh, dict.fromkeys(sample, 1))
        with st.domain_parallel(mesh, strict=True):
            result = fill(ours["atoms"], ours["owners"])
        assert any(result.spec.cuts)
        assert_close(result.full_tensor(), fill(sample["atoms"], sample["owners"]))

    ranks.run(body, (2, 2))


def pooled_into_a_small_buffer(atoms, owners):
    return torch.zeros(1, L, 64).scatter_add_(1, owners[..., None].expand(atoms.shape), atoms)


def averaged_with_a_slot_for_padding(atoms, owners):
    atoms, index = atoms[:, :128].repeat(1, 1, 100), owners[:, :128, None].expand(-1, -1, 6400)
    return atoms.new_zeros(1, L + 1, 6400).scatter_reduce_(1, index, atoms, "mean", include_self=False)


@pytest.mark.parametrize("pool", [pooled_into_a_small_buffer, averaged_with_a_slot_for_padding])
def test_pooling_atoms_into_tokens_gathers_no_atoms(ranks, pool):
    atoms = torch.randn(1, 9001, 64, dtype=torch.float32)
    sample = {"tokens": torch.zeros(1, L), "atoms": atoms, "owners": torch.arange(9001)[None] % L}

    def body(mesh):
        ours = st.scatter_sample(sample, 0, mesh, {"tokens": 1, "atoms": [Shard(1)] * 2, "owners": [Shard(1)] * 2})
        with st.domain_parallel(mesh, strict=True):
            result = pool(ours["atoms"], ours["owners"])
        assert_close(st.materialize(result), pool(atoms, sample["owners"]), atol=1e-4, rtol=1e-4)

    ranks.run(body, (2, 2))
