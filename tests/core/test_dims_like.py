"""Finding ``dims`` from a sample's counts."""

import numpy as np
import pytest
import torch

import shardtensor as st
from shardtensor.data import ScatterLoader

DIMS = st.dims_like("token_mask", "atom_mask")


def sample(tokens, atoms=11):
    shapes = {"token_mask": (1, tokens), "pair": (1, 4, tokens, tokens, 3), "owners": (1, atoms, tokens), "seed": (1,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"atoms": {"atom_mask": torch.ones(1, atoms)}}


def test_it_finds_the_dims_by_key_or_by_number():
    expected = {"token_mask": (1,), "pair": (2, 3), "owners": (1, 2), "atoms.atom_mask": (1,)}
    assert DIMS(sample(7)) == st.dims_like(7, 11)(sample(7)) == expected
    assert DIMS(sample(1)) == {"owners": (1,), "atoms.atom_mask": (1,)}


def test_bad_counts():
    for counts in [(), (0,), (2.0,), ([7, 11],)]:
        with pytest.raises(TypeError, match="takes lengths, or keys"):
            st.dims_like(*counts)
    with pytest.raises(st.ShardingError, match=r"'mask', but the sample has no such tensor.*token_mask"):
        st.dims_like("mask")(sample(7))


def test_one_dims_serves_samples_of_any_length_even_one_that_equals_a_width(ranks):
    samples = [sample(tokens) | {"names": np.arange(tokens)} for tokens in (7, 4, 3, 1)]

    def body(mesh):
        shares = []
        for batch, whole in zip(ScatterLoader(samples, mesh, DIMS), samples, strict=True):
            with st.domain_parallel(mesh):
                actual = (batch["pair"].softmax(1) * batch["token_mask"][..., None]).sum(-2)
            expected = (whole["pair"].softmax(1) * whole["token_mask"][..., None]).sum(-2)
            torch.testing.assert_close(st.materialize(actual), expected)
            assert isinstance(batch["names"], np.ndarray)
            shares.append(batch["pair"].to_local().numel() if isinstance(batch["pair"], st.ShardTensor) else None)
        return shares

    by_rank = ranks.run(body, (2, 2))
    assert [sum(shares[n] for shares in by_rank) for n in range(3)] == [each["pair"].numel() for each in samples[:3]]
